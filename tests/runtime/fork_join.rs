//! `join`, and the memory that trees of threads take.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arachne::sync::channel;
use arachne::{Builder, join, scope, spawn, task, yield_now};
use support::{cores, fixed, hold_until, message, serial};

fn fib(n: u32) -> u64 {
    if n < 2 {
        return n.into();
    }
    let (a, b) = join(|| fib(n - 1), || fib(n - 2));
    a + b
}

#[test]
fn a_half_that_nobody_steals_is_no_thread() {
    let runtime = fixed(1);
    assert_eq!(runtime.run(|| fib(20)), 6765);
    assert_eq!(runtime.metrics().spawned(), 1);
}

#[test]
fn it_borrows_on_any_number_of_cores_and_from_any_kind_of_thread() {
    fn double(numbers: &mut [u32]) {
        match numbers.split_at_mut(numbers.len() / 2) {
            ([], [number]) => (*number *= 2, (*number % 64 == 0).then(yield_now)).0,
            (left, right) => join(|| double(left), || double(right)).0,
        }
    }
    for runtime in [1, 2, 5].map(fixed) {
        let mut numbers: Vec<u32> = (0..5000).collect();
        runtime.run(|| double(&mut numbers));
        runtime.handle().enter(|| double(&mut numbers));
        let independent = Builder::new().independent();
        runtime.run(|| scope(|s| drop(independent.spawn_scoped(s, || double(&mut numbers)))));
        assert!(numbers.into_iter().eq((0..40_000).step_by(8)));
    }
}

#[test]
fn another_core_steals_the_second_half() {
    let has_run = AtomicBool::new(false);
    let runtime = cores(2, 2).takeover_after(None).build().unwrap();
    let first = || hold_until("the other half has run", || has_run.load(SeqCst));
    runtime.run(|| join(first, || has_run.store(true, SeqCst)));
}

#[test]
fn each_half_may_block_on_the_other() {
    for runtime in [1, 2].map(fixed) {
        let ((ping, pinged), (pong, ponged)) = (channel::bounded(0), channel::bounded(0));
        let first = || pinged.recv().map(|number: u32| pong.send(number + 1).unwrap());
        let second = || ping.send(1).map(|()| ponged.recv().unwrap());
        assert_eq!(runtime.run(|| join(first, second)), (Ok(()), Ok(2)));
    }
}

#[test]
fn it_nests_deeper_than_a_worker_has_slots() {
    fn depth(left: usize) -> usize {
        let (below, here) = join(|| left.checked_sub(1).map_or(0, depth), || 1);
        below + here
    }
    let runtime = fixed(2);
    let deep = Builder::new().stack_size(8 << 20).spawn_on(&runtime.handle(), || depth(999));
    assert_eq!(deep.unwrap().join().unwrap(), 1000);
}

#[test]
fn a_panic_propagates_once_both_halves_have_ended() {
    fixed(2).run(|| {
        for (fails, blocks) in [[true, false], [false, true], [true, true]]
            .into_iter()
            .flat_map(|fails| [(fails, false), (fails, true)])
        {
            let ended = AtomicUsize::new(0);
            let half = |at: usize| {
                blocks.then(yield_now);
                ended.fetch_add(1, SeqCst);
                assert!(!fails[at], "half {at}");
            };
            let panic =
                catch_unwind(AssertUnwindSafe(|| join(|| half(0), || half(1)))).unwrap_err();
            assert_eq!(message(&*panic), if fails[0] { "half 0" } else { "half 1" });
            assert_eq!(ended.load(SeqCst), 2);
        }
    });
}

#[test]
fn it_is_refused_in_a_task() {
    let runtime = fixed(1);
    let panic = runtime.block_on(async { task::spawn(async { fib(2) }).await }).unwrap_err();
    assert!(message(&*panic.into_panic()).contains("`join` may block"));
}

#[derive(Default)]
struct Census {
    live: AtomicUsize,
    peak: AtomicUsize,
}

impl Census {
    fn count(&self, body: impl FnOnce()) {
        self.peak.fetch_max(self.live.fetch_add(1, SeqCst) + 1, SeqCst);
        body();
        self.live.fetch_sub(1, SeqCst);
    }
}

#[test]
fn a_tree_of_threads_needs_far_fewer_stacks_than_it_has_threads() {
    fn by_spawn(depth: u32, census: &'static Census) {
        let child = || spawn(move || by_spawn(depth - 1, census));
        census.count(|| _ = (depth > 0).then(|| [child(), child()].map(|it| it.join().unwrap())));
    }
    fn by_scope(depth: u32, census: &'static Census) {
        let child = || by_scope(depth - 1, census);
        census.count(|| _ = (depth > 0).then(|| scope(|s| drop((s.spawn(child), s.spawn(child))))));
    }
    for runtime in [1, 2].map(fixed) {
        for walk in [by_spawn, by_scope] {
            let census = Box::leak(Box::default());
            runtime.run(|| walk(15, census));
            assert!(census.peak.load(SeqCst) < 4000, "{:?} of 65,535", census.peak);
        }
    }
}

#[test]
fn a_thread_that_loops_on_joins_buries_no_other_half() {
    let has_run = AtomicBool::new(false);
    let looping = || {
        while !has_run.load(SeqCst) {
            join(yield_now, || ());
        }
    };
    // The inner join's half comes first, so that the loop is a turn ahead of the one that would end it.
    let buried = || join(|| join(looping, || ()), || has_run.store(true, SeqCst));
    serial().run(|| join(|| join(buried, || ()), || ()));
    assert!(has_run.into_inner());
}

#[test]
fn independent_requests_stay_in_order_beside_many_joiners() {
    let order = Mutex::new(Vec::new());
    serial().run(|| {
        let (release, released) = channel::unbounded::<()>();
        for released in vec![released; 100] {
            spawn(move || spawn(move || released.recv()).join());
        }
        (0..10).for_each(|_| yield_now());
        let order = &order;
        scope(|scope| {
            (0..200).for_each(|at| drop(scope.spawn(move || order.lock().unwrap().push(at))));
            yield_now();
        });
        drop(release);
    });
    assert!(order.into_inner().unwrap().into_iter().eq(0..200));
}

#[test]
fn the_second_half_still_starts_during_shutdown() {
    let runtime = serial();
    let (started, has_started) = channel::oneshot();
    let thread = runtime.spawn(|| {
        started.send(()).unwrap();
        while arachne::spawn(|| ()).join().is_ok() {}
        let (sender, receiver) = channel::bounded(0);
        join(|| receiver.recv(), || sender.send(7)).0
    });
    has_started.recv().unwrap();
    runtime.shutdown_timeout(support::PATIENCE);
    assert_eq!(thread.join().unwrap(), Ok(7));
}
