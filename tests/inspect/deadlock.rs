//! Something for a debugger to find. It prints its own dump and an empty line, and then stays as it
//! is until its input ends. With `--independent`, a spare has taken over from the hog, which computes, and
//! the threads after the first have threadless donors. With `--preempting`, there are only hogs, which take turns.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use arachne::inspect::{State, dump};
use arachne::sync::{Barrier, Mutex};
use arachne::{Builder, task};
use support::{cores, hold_until};

static LOCKS: [Mutex<()>; 2] = [const { Mutex::new(()) }; 2];
static BOTH_HOLD_ONE: Barrier = Barrier::new(2);
static IS_HOGGING: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn take_both(first: usize) {
    let _first = LOCKS[first].lock();
    BOTH_HOLD_ONE.wait();
    drop(black_box(LOCKS[1 - first].lock()));
}

#[inline(never)]
fn lock_forwards() {
    take_both(0);
}

#[inline(never)]
fn lock_backwards() {
    take_both(1);
}

#[inline(never)]
fn be_polite() {
    loop {
        arachne::yield_now();
    }
}

#[inline(never)]
fn hog_the_core() {
    IS_HOGGING.store(true, SeqCst);
    let computes = is_independent();
    loop {
        if !computes {
            std::thread::park();
        }
    }
}

fn is_independent() -> bool {
    std::env::args().any(|argument| argument == "--independent" || argument == "--preempting")
}

fn main() {
    // SAFETY: it only lets a debugger that is not this process's parent attach.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
    if std::env::args().any(|argument| argument == "--preempting") {
        let runtime = cores(1, 1).preempt_after(Duration::from_millis(5)).build().unwrap();
        (0..3).for_each(|_| drop(runtime.spawn(hog_the_core)));
        hold_until("each has been preempted", || runtime.metrics().preemptions() >= 3);
        return wait_for_debugger();
    }
    let runtime =
        support::light(cores(1, 1)).independent_threads(is_independent()).stack_size(64 << 10);
    let runtime = runtime.build().unwrap();
    let start = |name, f: fn()| Builder::new().name(name).spawn_on(&runtime.handle(), f).unwrap();
    start("forwards", lock_forwards);
    let _crowd = is_independent().then(|| support::crowd::Crowd::on_every_live_donor(&runtime));
    start("backwards", lock_backwards);
    start("polite", be_polite);
    runtime.run(|| drop(task::spawn(std::future::pending::<()>())));
    hold_until("the threads have deadlocked", || {
        let waits = |state| matches!(state, State::Blocked(it) if !["barrier", "semaphore"].iter().any(|other| it.to_string().contains(other)));
        dump().entries().iter().filter(|it| waits(it.state())).count() == 3
    });
    start("hog", hog_the_core);
    hold_until("the core is taken", || IS_HOGGING.load(SeqCst));
    runtime.spawn(|| ());
    wait_for_debugger();
}

fn wait_for_debugger() {
    println!("{}", dump());
    std::io::stdin().lines().count();
    std::process::exit(0);
}
