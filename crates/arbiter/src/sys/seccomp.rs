//! Finds out whether a seccomp filter lets a call through, without dying of it.
//!
//! A filter cannot be read, and may kill the process. So a disposable copy of the caller makes the calls first, with
//! arguments for which they do nothing.

use std::fs;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_long;
use nix::errno::Errno;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

struct Calls {
    numbers: &'static [c_long],
    /// The number of filters at the last trial, and in the lowest bit, whether they passed it.
    verdict: AtomicU32,
}

/// Whether the caller may change a thread's affinity and class.
pub fn may_schedule() -> bool {
    use libc::{
        SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_setaffinity, SYS_sched_setscheduler,
    };
    static CALLS: Calls = Calls::new(&[
        SYS_sched_setaffinity,
        SYS_sched_getscheduler,
        SYS_sched_getparam,
        SYS_sched_setscheduler,
    ]);
    CALLS.are_allowed()
}

/// Whether the caller may make the calls that a client needs only once a daemon has answered.
pub(crate) fn may_join() -> bool {
    use libc::{
        SYS_fcntl, SYS_getsockopt, SYS_ppoll, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_shutdown,
    };
    static CALLS: Calls = Calls::new(&[
        SYS_getsockopt,
        SYS_sendmsg,
        SYS_recvmsg,
        SYS_recvfrom,
        SYS_fcntl,
        SYS_ppoll,
        SYS_shutdown,
    ]);
    CALLS.are_allowed()
}

impl Calls {
    const fn new(numbers: &'static [c_long]) -> Calls {
        Calls { numbers, verdict: AtomicU32::new(1) }
    }

    fn are_allowed(&self) -> bool {
        let (filters, last) = (count_filters(), self.verdict.load(Relaxed));
        if filters == 0 || filters == last >> 1 {
            return filters == 0 || last & 1 != 0;
        }
        let has_passed = self.try_in_a_copy();
        has_passed
            .inspect(|&it| self.verdict.store(filters << 1 | u32::from(it), Relaxed))
            .unwrap_or(false)
    }

    /// `None` if no process can be started now.
    fn try_in_a_copy(&self) -> Option<bool> {
        // SAFETY: A3. No descriptor, thread or address is -1, so each call fails before it does anything.
        let copy = unsafe {
            let copy = super::fork_unseen().ok()?;
            if copy == 0 {
                // Its death must run no handler, and leave no core file.
                libc::signal(libc::SIGSYS, libc::SIG_DFL);
                libc::syscall(libc::SYS_prctl, libc::PR_SET_DUMPABLE, 0);
                let is_refused = |&call: &c_long| {
                    libc::syscall(call, -1isize, 1usize, -1isize, 0usize, 0usize, 0usize) >= 0
                        || !matches!(
                            Errno::last(),
                            Errno::EBADF | Errno::EFAULT | Errno::EINVAL | Errno::ESRCH
                        )
                };
                libc::_exit(self.numbers.iter().any(is_refused).into());
            }
            copy
        };
        loop {
            match waitpid(Pid::from_raw(copy), Some(WaitPidFlag::__WCLONE)) {
                Err(Errno::EINTR) => {}
                status => return Some(matches!(status.ok()?, WaitStatus::Exited(_, 0))),
            }
        }
    }
}

/// Before Linux 5.9, it is at most 1.
fn count_filters() -> u32 {
    let status = fs::read("/proc/thread-self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let field =
        |name| status.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u32>().ok());
    field("Seccomp_filters:").or_else(|| Some(field("Seccomp:")?.min(1))).unwrap_or(0)
}
