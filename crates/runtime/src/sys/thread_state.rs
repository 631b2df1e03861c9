//! How the kernel is scheduling a thread of this process.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::time::ClockId;

use super::affinity::Tid;
use super::clock::{self, Nanos};

/// Whether the thread is on a CPU or is waiting for one. It takes about 10 µs, and fails without `/proc` or a
/// free descriptor.
pub(crate) fn is_runnable(thread: Tid) -> Option<bool> {
    StatFile::of(thread)?.is_runnable()
}

/// For asking that of one thread often, in a third of the time.
pub(crate) struct StatFile(File);

impl StatFile {
    pub(crate) fn of(Tid(thread): Tid) -> Option<StatFile> {
        File::open(format!("/proc/self/task/{thread}/stat")).ok().map(StatFile)
    }

    pub(crate) fn is_runnable(&self) -> Option<bool> {
        let mut line = [0; 64];
        let length = self.0.read_at(&mut line, 0).ok()?;
        // The state follows the thread's name, which is in brackets and may contain anything.
        let after_name = line[..length].rsplit(|&byte| byte == b')').next()?;
        Some(*after_name.get(1)? == b'R')
    }
}

/// An id of zero stands for the caller.
pub(crate) fn cpu_time(Tid(thread): Tid) -> Nanos {
    // This is how the kernel numbers the clock of a thread's CPU time.
    let clock = ClockId::from_raw(!thread << 3 | 6);
    clock.now().map_or(0, |time| clock::span(Duration::from(time)))
}

/// Gives the caller the shortest time slice, with which it preempts others when it wakes (since Linux 6.12). Its
/// share of the CPU stays the same, and the threads that it starts have the usual slice.
///
/// It does nothing under a seccomp filter, which may kill for the call, or if the program has given the caller
/// another policy or a raised priority, which new threads would then no longer inherit.
pub(crate) fn shorten_own_slice() {
    const SHORTEST_SLICE: Nanos = 100 * clock::MICROSECOND;
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    if !status.contains("Seccomp:\t0") {
        return;
    }
    // SAFETY: K1; all zeros is a valid `sched_attr`.
    unsafe {
        let mut old: libc::sched_attr = std::mem::zeroed();
        libc::syscall(libc::SYS_sched_getattr, 0, &raw mut old, size_of_val(&old), 0);
        if old.size > 0 && old.sched_policy == libc::SCHED_OTHER as u32 && old.sched_nice >= 0 {
            let sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            let new = libc::sched_attr { sched_runtime: SHORTEST_SLICE, sched_flags, ..old };
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const new, 0);
        }
    }
}
