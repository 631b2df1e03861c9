//! The scheduling class of a *boosted* thread: the lowest real-time priority, which its new threads and
//! children do not inherit. Thread 0 is the caller.

use std::io;

use libc::{SCHED_OTHER, SCHED_RESET_ON_FORK, SCHED_RR, c_int};

const BOOSTED: c_int = SCHED_RR | SCHED_RESET_ON_FORK;
const BOOSTED_PRIORITY: c_int = 1;

fn policy(thread: i32) -> c_int {
    // SAFETY: A1.
    unsafe { libc::syscall(libc::SYS_sched_getscheduler, thread) as c_int }
}

fn priority(thread: i32) -> c_int {
    let mut priority: c_int = 0;
    // SAFETY: A1; the kernel's `sched_param` is one `int`.
    unsafe { libc::syscall(libc::SYS_sched_getparam, thread, &raw mut priority) };
    priority
}

fn set(thread: i32, policy: c_int, priority: c_int) -> io::Result<()> {
    // SAFETY: A1, as in `priority`.
    let result =
        unsafe { libc::syscall(libc::SYS_sched_setscheduler, thread, policy, &raw const priority) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Whether the thread has the usual class. One that its program has given another is never boosted.
#[cfg(feature = "daemon")]
pub(crate) fn is_ordinary(thread: i32) -> bool {
    policy(thread) & !SCHED_RESET_ON_FORK == SCHED_OTHER
}

#[cfg(feature = "daemon")]
pub(crate) fn boost(thread: i32) -> io::Result<()> {
    set(thread, BOOSTED, BOOSTED_PRIORITY)
}

/// It is 0 for a thread that has ended.
#[cfg(feature = "daemon")]
pub(crate) fn nice(thread: i32) -> i32 {
    // SAFETY: A1.
    match unsafe { libc::syscall(libc::SYS_getpriority, libc::PRIO_PROCESS, thread) } {
        ..0 => 0,
        biased => 20 - biased as i32,
    }
}

#[cfg(feature = "daemon")]
pub(crate) fn set_nice(thread: i32, nice: i32) {
    // SAFETY: A1.
    unsafe { libc::syscall(libc::SYS_setpriority, libc::PRIO_PROCESS, thread, nice) };
}

/// Lets the caller preempt boosted threads.
#[cfg(feature = "daemon")]
pub(crate) fn run_above_boosted() -> io::Result<()> {
    set(0, libc::SCHED_FIFO | SCHED_RESET_ON_FORK, BOOSTED_PRIORITY + 1)
}

/// Returns a thread to the usual class, if it is boosted. That needs no privilege.
pub fn unboost(thread: i32) {
    if policy(thread) == BOOSTED && priority(thread) == BOOSTED_PRIORITY {
        // Clearing the flag does need one.
        let _ = set(thread, SCHED_OTHER, 0)
            .or_else(|_| set(thread, SCHED_OTHER | SCHED_RESET_ON_FORK, 0));
    }
}
