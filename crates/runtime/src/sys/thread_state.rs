//! How the kernel is scheduling a thread of this process.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use nix::sys::prctl;
use nix::time::ClockId;

use super::affinity::Tid;
use super::clock::{self, MICROSECOND, MILLISECOND, Nanos};

pub(crate) struct ThreadState {
    /// It is on a CPU, or is waiting for one.
    pub(crate) is_runnable: bool,
    blocked_signals: u64,
}

impl ThreadState {
    /// It takes about 10 µs, and fails without `/proc` or a free descriptor.
    pub(crate) fn of(Tid(thread): Tid) -> Option<ThreadState> {
        /// In proc_pid_stat(5), the state is the third field, and the blocked signals the 32nd.
        const BETWEEN_THEM: usize = 28;
        let mut line = [0; 1024];
        let length =
            File::open(format!("/proc/self/task/{thread}/stat")).ok()?.read(&mut line).ok()?;
        // The thread's name comes before the last bracket, and may contain anything.
        let after_name = line[..length].rsplit(|&byte| byte == b')').next()?;
        let mut fields = str::from_utf8(after_name).ok()?.split_whitespace();
        let is_runnable = fields.next()? == "R";
        Some(ThreadState { is_runnable, blocked_signals: fields.nth(BETWEEN_THEM)?.parse().ok()? })
    }

    /// Whether `signal` would be handled at once, and interrupt no system call that is waiting.
    pub(crate) fn may_take(&self, signal: libc::c_int) -> bool {
        self.is_runnable && self.blocked_signals >> (signal - 1) & 1 == 0
    }
}

pub(crate) fn cpu_time(Tid(thread): Tid) -> Nanos {
    // This is how the kernel numbers the clock of a thread's CPU time.
    let clock = ClockId::from_raw(!thread << 3 | 6);
    clock.now().map_or(0, |time| clock::span(Duration::from(time)))
}

/// How readily a thread gets and keeps its CPU. None of these changes its share, and none needs
/// privileges.
#[derive(Clone, Copy)]
pub(crate) enum Urgency {
    Usual,
    /// Its slice is so long that the kernel hardly ever lets it finish that before a more urgent thread.
    Spare,
    /// Since Linux 6.12, it preempts others when it wakes, because its time slice is shorter.
    High,
    /// It never preempts others when it wakes, and they preempt it.
    Low,
}

/// It leaves alone a thread that the program has given another policy, or a raised priority, which new
/// threads would otherwise no longer inherit. They never inherit the urgency. Returns whether it was set.
pub(crate) fn set_urgency(Tid(thread): Tid, urgency: Urgency) -> bool {
    const LONGEST_SLICE: Nanos = 100 * MILLISECOND;
    let (policy, slice) = match urgency {
        Urgency::Usual => (libc::SCHED_OTHER, 0),
        Urgency::Spare => (libc::SCHED_OTHER, 8 * MILLISECOND),
        Urgency::High => (libc::SCHED_OTHER, 200 * MICROSECOND),
        Urgency::Low => (libc::SCHED_BATCH, LONGEST_SLICE),
    };
    // SAFETY: K1; all zeros is a valid `sched_attr`.
    unsafe {
        let mut old: libc::sched_attr = std::mem::zeroed();
        libc::syscall(libc::SYS_sched_getattr, thread, &raw mut old, size_of_val(&old), 0);
        let is_ours =
            old.sched_policy == libc::SCHED_OTHER as u32 || old.sched_runtime == LONGEST_SLICE;
        let sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
        let new = libc::sched_attr {
            sched_policy: policy as u32,
            sched_runtime: slice,
            sched_flags,
            ..old
        };
        (old.size > 0 && is_ours && old.sched_nice >= 0)
            && libc::syscall(libc::SYS_sched_setattr, thread, &raw const new, 0) == 0
    }
}

/// Leaves the CPU to other threads for a few microseconds. `sched_yield` would give up a whole slice.
pub(crate) fn step_aside() {
    let Ok(slack) = prctl::get_timerslack() else { return };
    let _ = prctl::set_timerslack(1);
    std::thread::sleep(Duration::from_micros(10));
    let _ = prctl::set_timerslack(slack as _);
}
