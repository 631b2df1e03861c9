//! What a program has asked of the kernel, and a boost would undo or turn against it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::daemon::process;
use crate::quota::Quota;
use crate::sys::scheduling;

const READ_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Limits {
    pid: i32,
    uid: u32,
    start_time: Option<u64>,
    /// The kernel does not hold a real-time thread to it.
    quota: Quota,
    /// What the client has said of itself.
    most_asked: usize,
    most_cores: usize,
    next_read: Instant,
    /// The threads that the program had at the last read, if its nice value is below zero.
    known: BTreeSet<i32>,
}

impl Limits {
    pub(super) fn of(pid: i32, uid: u32, most_asked: usize, now: Instant) -> Limits {
        let (quota, known) = (Quota::of(&pid.to_string(), "cpu"), BTreeSet::new());
        let mut limits = Limits {
            pid,
            uid,
            start_time: process::start_time(pid),
            quota,
            most_asked,
            most_cores: 0,
            next_read: now,
            known,
        };
        limits.refresh(now);
        limits
    }

    /// Whether the program may be boosted while it holds this many cores.
    pub(super) fn allow(&self, cores: usize) -> bool {
        cores <= self.most_cores
    }

    pub(super) fn most_asked(&self) -> usize {
        self.most_asked
    }

    pub(super) fn refresh(&mut self, now: Instant) {
        if now < self.next_read {
            return;
        }
        self.next_read = now + READ_PERIOD;
        let of_quota = self.quota.cores().map_or(usize::MAX, |cores| cores as usize);
        self.most_cores =
            if process::has_real_time_limit(self.pid) { 0 } else { of_quota.min(self.most_asked) };
        self.pass_nice_on();
    }

    /// The kernel gives what a boosted thread starts a nice value of 0, in place of the one that it would have inherited.
    fn pass_nice_on(&mut self) {
        let (nice, earlier) = (scheduling::nice(self.pid), std::mem::take(&mut self.known));
        let began = Instant::now();
        for (pid, threads) in process::trees(
            (nice < 0 && process::start_time(self.pid) == self.start_time).then_some(self.pid),
        ) {
            let is_new = |thread: &&i32| !earlier.is_empty() && !earlier.contains(thread);
            for &thread in threads.iter().filter(is_new) {
                if scheduling::nice(thread) == 0 && process::belongs_to(pid, thread, self.uid) {
                    scheduling::set_nice(thread, nice);
                }
            }
            self.known.extend(threads);
        }
        self.next_read += 100 * began.elapsed();
    }
}
