//! Policies written outside the library, and the runtime's side of each operation.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use arachne::policy::{FixedPolicy, InvalidSetting, Plan, Policy, Sample, Tenant};
use arachne::{Builder, Class, Runtime, current_core};
use support::{cores, hold_until, serial, spin_for};

type Edit = Box<dyn FnOnce(&Sample, &mut Plan) + Send>;

/// Holds every core, seats tenants on the last, and otherwise makes the edits that it is sent.
struct Puppet(mpsc::Receiver<Edit>);

impl Policy for Puppet {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        plan.request(plan.max_cores());
        plan.dedicate(Class::EXCLUSIVE);
        Ok(())
    }

    fn sample(&mut self, sample: &Sample, plan: &mut Plan) {
        self.0.try_iter().for_each(|edit| edit(sample, plan));
    }

    fn tenant_arrived(&mut self, tenant: Tenant, plan: &mut Plan) {
        if let Some(&core) = plan.open_cores().last() {
            plan.seat(tenant, core);
        }
    }
}

struct Stage {
    runtime: Runtime,
    edits: mpsc::Sender<Edit>,
}

impl Stage {
    /// Workers never sleep. Samples come only while there is work.
    fn new(count: usize) -> Stage {
        let (edits, inbox) = mpsc::channel();
        let settings = cores(0, count).idle_spin(Duration::MAX).policy(Puppet(inbox));
        Stage { runtime: settings.build().unwrap(), edits }
    }

    /// Returns once the edit is in effect, which it is by the next sample.
    fn edit<T: Send + 'static>(
        &self,
        edit: impl FnOnce(&Sample, &mut Plan) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = mpsc::channel();
        self.ask(move |sample, plan| answer.send(edit(sample, plan)).unwrap());
        let sampled_at = Arc::new(Mutex::new(Vec::new()));
        while sampled_at.lock().unwrap().len() < 2 {
            let times = Arc::clone(&sampled_at);
            self.ask(move |sample, _| {
                let mut times = times.lock().unwrap();
                times.push(sample.now);
                times.dedup();
            });
        }
        answered.recv().unwrap()
    }

    /// Keeps the runtime busy until the policy has made this edit, or has panicked in it.
    fn ask(&self, edit: impl FnOnce(&Sample, &mut Plan) + Send + 'static) {
        let (pending, ended) = mpsc::channel::<()>();
        self.edits
            .send(Box::new(move |sample, plan| (edit(sample, plan), drop(pending)).0))
            .unwrap();
        hold_until("the policy is sampled", || {
            self.runtime.spawn_task(async {});
            ended.try_recv() == Err(mpsc::TryRecvError::Disconnected)
        });
    }

    fn cores_used_by(&self, class: Class) -> Vec<Option<usize>> {
        let spawn = move |_| Builder::new().class(class).spawn(current_core).unwrap();
        let threads: Vec<_> = self.runtime.run(|| (0..200).map(spawn).collect());
        let mut used: Vec<_> =
            threads.into_iter().map(|t| t.join().unwrap().map(|c| c.number())).collect();
        used.sort();
        used.dedup();
        used
    }
}

#[test]
fn a_class_of_the_policys_own_stays_on_its_cores() {
    const OWN: Class = Class::new(8);
    let stage = Stage::new(3);
    let [first, last] = stage.edit(|_, plan| {
        let [first, last] = [0, 2].map(|index| plan.cores()[index]);
        plan.share_on(OWN, [last]);
        plan.share_on(Class::NORMAL, [first]);
        [first, last]
    });
    assert_eq!(stage.cores_used_by(OWN), [Some(last.number())]);
    assert_eq!(stage.cores_used_by(Class::NORMAL), [Some(first.number())]);
}

#[test]
fn work_survives_its_class_becoming_dedicated() {
    const OWN: Class = Class::new(8);
    let stage = Stage::new(2);
    stage.edit(|_, plan| plan.share(OWN));
    // SAFETY: the thread holds nothing, and uses no thread-local.
    let movable = unsafe { Builder::new().class(OWN).light().movable() };
    let thread = movable.spawn_on(&stage.runtime.handle(), arachne::block).unwrap();
    stage.edit(|_, plan| plan.dedicate(OWN));
    thread.thread().signal();
    hold_until("it has run", || thread.is_finished());
}

#[test]
fn closing_keeps_started_threads_and_draining_evicts_them() {
    let stage = Stage::new(2);
    let (report, reports) = mpsc::channel();
    let reporter = move || while (arachne::block(), report.send(current_core())).1.is_ok() {};
    let resident = Builder::new().on_core(1).spawn_on(&stage.runtime.handle(), reporter).unwrap();
    let residents_core = || (resident.thread().signal(), reports.recv().unwrap()).1;
    let core = residents_core().unwrap();

    stage.edit(move |_, plan| plan.close(core));
    assert!(!stage.cores_used_by(Class::NORMAL).contains(&Some(core.number())));
    assert_eq!(residents_core(), Some(core));

    stage.edit(move |_, plan| plan.drain(core));
    // Its worker is now coreless, unless it has seemed busy enough to be given the other core.
    assert_ne!(residents_core(), Some(core));
    assert_eq!(stage.runtime.metrics().cores(), 2);
    assert!(stage.runtime.metrics().workers().iter().all(|worker| worker.core != Some(core)));

    stage.edit(move |_, plan| plan.reopen(core));
    assert!(residents_core().is_some());
    assert!(stage.runtime.metrics().workers().iter().any(|worker| worker.core == Some(core)));
    drop(reports);
    resident.thread().signal();
    resident.join().unwrap();
}

#[test]
fn a_core_is_released_while_its_worker_is_stuck_and_its_lane_is_full() {
    let (stage, ran) = (Stage::new(2), Arc::new(AtomicUsize::new(0)));
    let (release, released) = mpsc::channel::<()>();
    let (on, counter) = (|core| support::light_thread().on_core(core), Arc::clone(&ran));
    let fill = move || {
        on(1).spawn(move || released.recv()).unwrap();
        for ran in std::iter::repeat_n(counter, 500) {
            on(1).spawn(move || ran.fetch_add(1, SeqCst)).unwrap();
        }
    };
    on(0).spawn_on(&stage.runtime.handle(), fill).unwrap().join().unwrap();
    stage.edit(|_, plan| plan.request(1));
    assert_eq!((stage.runtime.metrics().cores(), ran.load(SeqCst)), (1, 0));
    drop(release);
    hold_until("all have run", || ran.load(SeqCst) == 500);
}

#[test]
fn exclusive_and_normal_threads_go_on_when_the_grant_shrinks() {
    let stage = Stage::new(2);
    let exclusive = || Builder::new().class(Class::EXCLUSIVE);
    let tenants =
        [(); 2].map(|()| exclusive().spawn_on(&stage.runtime.handle(), arachne::block).unwrap());
    stage.edit(|_, plan| plan.request(0));
    assert_eq!(stage.runtime.metrics().cores(), 0);
    assert!(exclusive().spawn_on(&stage.runtime.handle(), || ()).is_err());
    assert_eq!(stage.cores_used_by(Class::NORMAL), [None]);
    tenants.iter().for_each(|tenant| tenant.thread().signal());
    assert!(tenants.into_iter().all(|tenant| tenant.join().is_ok()));
}

#[test]
fn samples_show_utilization_backlog_and_delay() {
    let (stage, stop) = (Stage::new(1), Arc::new(AtomicBool::new(false)));
    for stop in std::iter::repeat_n(Arc::clone(&stop), 4) {
        stage.runtime.spawn(move || {
            while !stop.load(SeqCst) {
                spin_for(Duration::from_micros(100));
                arachne::yield_now();
            }
        });
    }
    hold_until("a sample shows the four threads", || {
        let load = stage.edit(|sample, _| sample.cores[0].1);
        let is_delayed = load.queue_delay >= Duration::from_micros(200);
        load.utilization > 0.9 && (3.5..12.0).contains(&load.runnable) && is_delayed
    });
    stop.store(true, SeqCst);
}

#[test]
fn background_work_waits_for_normal_work() {
    let order = Mutex::new(String::new());
    serial().run(|| {
        arachne::scope(|scope| {
            let log = |letter| {
                let order = &order;
                move || {
                    (0..3)
                        .for_each(|_| (order.lock().unwrap().push(letter), arachne::yield_now()).1)
                }
            };
            Builder::new().class(Class::BACKGROUND).spawn_scoped(scope, log('b')).unwrap();
            scope.spawn(log('n'));
        });
    });
    assert_eq!(*order.lock().unwrap(), "nnnbbb");
}

#[test]
fn the_fixed_policy_holds_the_maximum_at_idle() {
    let runtime = cores(0, 3).policy(FixedPolicy::new()).build().unwrap();
    std::thread::sleep(Duration::from_millis(40));
    assert_eq!((runtime.metrics().cores(), runtime.metrics().cores_released()), (3, 0));
}

#[test]
fn the_default_policy_takes_over_from_one_that_panics() {
    let stage = Stage::new(2);
    stage.ask(|_, _| panic!("in a policy"));
    hold_until("idle cores are returned", || stage.runtime.metrics().cores() == 0);
    stage.runtime.run(|| hold_until("work wins a core", || current_core().is_some()));
}
