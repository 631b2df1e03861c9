//! How the kernel is scheduling a thread of this process.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use nix::time::ClockId;

use super::affinity::Tid;
use super::clock::{self, MICROSECOND, Nanos};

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

    pub(crate) fn blocks(&self, signal: libc::c_int) -> bool {
        self.blocked_signals >> (signal - 1) & 1 != 0
    }
}

pub(crate) fn cpu_time(Tid(thread): Tid) -> Nanos {
    // This is how the kernel numbers the clock of a thread's CPU time.
    let clock = ClockId::from_raw(!thread << 3 | 6);
    clock.now().map_or(0, |time| clock::span(Duration::from(time)))
}

/// Has the calling thread preempt others sooner when it wakes, on Linux 6.12 and later. Its share of
/// the CPU stays the same, and the threads that it starts do not inherit the change.
pub(crate) fn shorten_time_slice() {
    const SHORTEST_SLICE: Nanos = 100 * MICROSECOND;
    let size = size_of::<libc::sched_attr>();
    // SAFETY: K1; all zeros is a valid `sched_attr`.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let read = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0);
        // The flag would also keep new threads from inheriting a raised priority.
        if read == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
            && attributes.sched_nice >= 0
        {
            attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            attributes.sched_runtime = SHORTEST_SLICE;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
