//! Stall reports.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use arachne::inspect::{Kind, Stall};
use arachne::{Builder, Class, Runtime};
use support::{PATIENCE, cores, hold_until};

const LIMIT: Duration = Duration::from_millis(20);

fn watched(count: usize) -> (Runtime, Receiver<Stall>) {
    let (sender, stalls) = mpsc::channel();
    let builder = cores(count, count).stall_after(LIMIT).stall_backtraces(true);
    (builder.on_stall(move |stall| _ = sender.send(stall.clone())).build().unwrap(), stalls)
}

/// On a busy machine, any turn can be long enough to be reported.
fn first_of(stalls: &Receiver<Stall>, is_wanted: impl Fn(&Stall) -> bool) -> Stall {
    std::iter::repeat_with(|| stalls.recv_timeout(PATIENCE).unwrap()).find(is_wanted).unwrap()
}

#[test]
fn a_thread_that_waits_for_an_os_mutex_held_across_a_block_is_named_with_its_stack() {
    static OS_MUTEX: Mutex<()> = Mutex::new(());
    #[inline(never)]
    fn want_the_os_mutex() {
        drop(OS_MUTEX.lock());
    }
    let (runtime, stalls) = watched(1);
    runtime.spawn(|| {
        let _held = OS_MUTEX.lock();
        Builder::new().name("second").spawn(want_the_os_mutex).unwrap().join().unwrap();
    });
    let stall = first_of(&stalls, |stall| stall.culprit().name() == Some("second"));
    let report = stall.to_string();
    assert!(
        stall.duration() >= LIMIT && report.contains(concat!("spawned at ", file!())),
        "{report}"
    );
    let stack = stall.backtrace().unwrap();
    assert!(stack.contains("want_the_os_mutex") && !stack.contains("interrupt"), "{stack}");
    assert!(runtime.metrics().stalls() >= 1);
    runtime.shutdown_timeout(Duration::ZERO);
}

#[test]
fn each_long_turn_of_a_task_is_reported_once_and_an_exclusive_thread_never() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    static IS_SEEN: AtomicBool = AtomicBool::new(false);
    let (runtime, stalls) = watched(2);
    let exclusive = Builder::new().name("poller").class(Class::EXCLUSIVE);
    exclusive
        .spawn_on(&runtime.handle(), || hold_until("the end", || IS_OVER.load(SeqCst)))
        .unwrap();
    runtime.spawn_task(async {
        for _ in 0..2 {
            hold_until("it is reported", || IS_SEEN.swap(false, SeqCst));
            std::thread::sleep(5 * LIMIT);
            arachne::task::yield_now().await;
        }
        IS_OVER.store(true, SeqCst);
    });
    for _ in 0..2 {
        let stall = stalls.recv_timeout(PATIENCE).unwrap();
        assert_eq!(stall.culprit().kind(), Kind::Task, "{stall}");
        IS_SEEN.store(true, SeqCst);
    }
    hold_until("the end", || IS_OVER.load(SeqCst));
}

#[test]
fn a_backtrace_needs_no_room_on_the_culprits_stack() {
    static IS_SEEN: AtomicBool = AtomicBool::new(false);
    const STACK: usize = 64 << 10;
    #[inline(never)]
    fn spin_near(limit: usize) {
        let here = std::hint::black_box(0u8);
        if (&raw const here).addr() > limit {
            spin_near(limit);
        }
        while !IS_SEEN.load(SeqCst) {
            std::hint::spin_loop();
        }
    }
    let (runtime, stalls) = watched(1);
    let deep = Builder::new().name("deep").stack_size(STACK).spawn_on(&runtime.handle(), || {
        let near_the_top = std::hint::black_box(0u8);
        spin_near((&raw const near_the_top).addr() - (STACK - 4096));
    });
    let stall = first_of(&stalls, |stall| stall.culprit().name() == Some("deep"));
    IS_SEEN.store(true, SeqCst);
    assert!(stall.backtrace().unwrap().contains("spin_near"));
    deep.unwrap().join().unwrap();
}
