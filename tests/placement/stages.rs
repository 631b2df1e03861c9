//! Work runs on the cores of its stage.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arachne::policy::{CoreId, StagePolicy};
use arachne::stage::Stage;
use arachne::{Builder, Class, Error, Runtime, current_core, task, time, wait};
use support::{cores, hold_until, message, spin_for};

fn staged<const N: usize>(min: usize, max: usize) -> (Runtime, [Stage; N]) {
    let mut policy = StagePolicy::default();
    let stages = std::array::from_fn(|at| Stage::add(&mut policy, &format!("stage {at}")).unwrap());
    (cores(min, max).policy(policy).build().unwrap(), stages)
}

/// Keeps `count` tasks runnable in a stage until it is dropped.
struct Load(Arc<AtomicBool>);

impl Load {
    fn start(runtime: &Runtime, stage: Stage, count: usize) -> Load {
        let is_over = Arc::new(AtomicBool::new(false));
        for is_over in std::iter::repeat_n(Arc::clone(&is_over), count) {
            runtime.spawn_task(async move {
                let _inside = stage.enter_async().await;
                while !is_over.load(Relaxed) {
                    spin_for(Duration::from_micros(20));
                    task::yield_now().await;
                }
            });
        }
        Load(is_over)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn cores_of(runtime: &Runtime, stage: Stage) -> HashSet<CoreId> {
    runtime.run(|| (0..40).filter_map(|_| stage.run(current_core)).collect())
}

/// Whether no two of these cores are hypertwins.
fn are_apart(first: &HashSet<CoreId>, second: &HashSet<CoreId>) -> bool {
    let topology = arachne_arbiter::internal::Topology::of_this_machine(
        support::process::allowed_cpus().into_iter().collect(),
    );
    let is_near =
        |a: &CoreId, b: &CoreId| a == b || topology.twins_of(a.number()).contains(b.number());
    !first.is_empty()
        && !second.is_empty()
        && !first.iter().any(|a| second.iter().any(|b| is_near(a, b)))
}

#[test]
fn tasks_and_movable_threads_move_to_their_stage_also_after_a_wake_up() {
    let (runtime, stages @ [first, second]) = staged(4, 4);
    let _loads = stages.map(|stage| Load::start(&runtime, stage, 4));
    let in_task = async move |stage: Stage| {
        let _inside = stage.enter_async().await;
        let before = current_core();
        time::sleep(Duration::from_micros(50)).await;
        [before, current_core()]
    };
    let in_thread = |stage: Stage| {
        let _inside = stage.enter().unwrap();
        let before = current_core();
        arachne::sleep(Duration::from_micros(50));
        [before, current_core()]
    };
    // The division may change during a visit, but not during all of them.
    hold_until("both kinds of work keep to their stages", || {
        let [first, second] = [first, second].map(|stage| {
            // SAFETY: the thread holds only a guard, and uses no thread-local.
            let movable = || unsafe { Builder::new().light().movable() };
            let visits = (0..10).flat_map(|_| {
                let thread =
                    movable().spawn_on(&runtime.handle(), move || in_thread(stage)).unwrap();
                [thread.join().unwrap(), wait(runtime.spawn_task(in_task(stage))).unwrap()]
            });
            visits.flatten().flatten().collect::<HashSet<_>>()
        });
        are_apart(&first, &second)
    });
}

#[test]
fn guards_nest_and_a_borrowing_closure_runs_in_its_stage() {
    let (runtime, [outer, inner]) = staged(2, 2);
    let seen = runtime.spawn_task(async move {
        let guard = outer.enter_async().await;
        let nested = (inner.enter_async().await, Stage::current()).1;
        task::yield_now().await;
        [nested, Stage::current(), (drop(guard), Stage::current()).1]
    });
    assert_eq!(wait(seen).unwrap(), [Some(inner), Some(outer), None]);
    let mut seen = Vec::new();
    runtime.run(|| {
        outer.run(|| (seen.push(Stage::current()), inner.run(|| seen.push(Stage::current()))))
    });
    assert_eq!(seen, [Some(outer), Some(inner)]);
}

#[test]
fn cores_follow_the_load_from_one_stage_to_another() {
    let (runtime, stages @ [first, second]) = staged(6, 6);
    let runs_on_most = |stage| {
        let mut seen = HashSet::new();
        hold_until("the loaded stage has most cores", || {
            seen = if seen.len() > 5 { HashSet::new() } else { &seen | &cores_of(&runtime, stage) };
            seen.len() >= 4
        });
    };
    for (heavy, light) in [(first, second), (second, first)] {
        let _loads = [Load::start(&runtime, heavy, 24), Load::start(&runtime, light, 2)];
        hold_until("the light stage has few", || {
            (1..=2).contains(&cores_of(&runtime, light).len())
        });
        runs_on_most(heavy);
    }
    assert!(stages.iter().all(|&stage| !cores_of(&runtime, stage).is_empty()));
}

#[test]
fn more_stages_than_cores_and_empty_stages_work_while_the_grant_changes() {
    let (runtime, stages) = staged::<7>(0, 3);
    for _ in 0..3 {
        let tour = async move |()| {
            let mut visited = Vec::new();
            for stage in stages[..5].iter().cycle().take(100) {
                let _inside = stage.enter_async().await;
                spin_for(Duration::from_micros(30));
                visited.extend(Stage::current());
            }
            visited
        };
        for tour in [(); 20].map(|()| runtime.spawn_task(async move { tour(()).await })) {
            assert!(wait(tour).unwrap().iter().eq(stages[..5].iter().cycle().take(100)));
        }
        assert_eq!(runtime.run(|| stages[6].run(Stage::current)), Some(stages[6]));
        hold_until("the cores are back", || runtime.metrics().cores() == 0);
    }
    assert!(runtime.metrics().cores_gained() > 3);
}

#[test]
fn misuse_is_named_and_a_panic_passes_through() {
    let (runtime, [stage]) = staged(1, 1);
    runtime.run(|| {
        let light = support::light_thread().spawn(move || stage.enter().map(drop)).unwrap();
        assert!(matches!(light.join().unwrap(), Err(Error::NotMovable)));
        let panic = std::panic::catch_unwind(|| stage.run(|| panic!("frayed"))).unwrap_err();
        assert_eq!(message(&*panic), "frayed");
        let unknown = task::spawn(async { drop(Stage::from(Class::new(40)).enter_async().await) });
        assert!(wait(unknown).unwrap_err().to_string().contains("class = 40"));
    });
}
