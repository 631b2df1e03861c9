//! The threads of the wrapper's descendants: how much they run, and where.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::demand::Sample;
use crate::daemon::process;
use crate::sys::scheduling;
use crate::{CpuList, sys};

/// A thread that is runnable for less of a sample than this is not counted as taking part.
const IDLE_THREAD_BELOW: f64 = 0.005;

#[derive(Default)]
pub(super) struct Tree {
    /// How long each thread had been runnable at the last sample, by its process and its own id.
    threads: BTreeMap<(i32, i32), Duration>,
    /// The CPU time of the whole tree then. Unlike the threads', it includes processes that have ended.
    cpu_time: Duration,
    sampled_at: Option<Instant>,
    /// Where the threads have been put. `None` while they are left alone.
    mask: Option<CpuList>,
    may_be_boosted: bool,
    /// A sample has been taken since, and may have found threads that are elsewhere.
    needs_check: bool,
}

impl Tree {
    /// What the program has done since the last sample.
    pub(super) fn sample(&mut self, now: Instant) -> Sample {
        let processes = descendants();
        let read = |(pid, thread)| {
            Some(((pid, thread), process::run_and_wait_times(pid, thread)?.iter().sum()))
        };
        let threads = threads_of(&processes).filter_map(read).collect();
        let of_living =
            processes.iter().filter_map(|&(pid, _)| process::cpu_time_with_children(pid));
        let cpu_time = usage(UsageWho::RUSAGE_CHILDREN) + of_living.sum();

        let before = std::mem::replace(&mut self.threads, threads);
        let used = cpu_time.saturating_sub(std::mem::replace(&mut self.cpu_time, cpu_time));
        self.needs_check = true;
        let Some(elapsed) = self.sampled_at.replace(now).map(|last| now - last) else {
            return Sample::default();
        };
        let share = |(id, total): (_, &Duration)| {
            total
                .saturating_sub(before.get(id).copied().unwrap_or_default())
                .div_duration_f64(elapsed)
                .min(1.0)
        };
        let (runnable, threads) = (self.threads.iter().map(share))
            .fold((0.0, 0), |(sum, count), share| {
                (sum + share, count + usize::from(share >= IDLE_THREAD_BELOW))
            });
        // That time comes in ticks, so allow for rounding.
        let of_processes = used.saturating_sub(Duration::from_millis(20)).div_duration_f64(elapsed);
        Sample {
            runnable: of_processes.max(runnable),
            threads: threads.max(of_processes.ceil() as usize),
        }
    }

    /// Keeps the threads on the `held` cores, or if there are none, on the `shared` CPUs.
    pub(super) fn follow(&mut self, held: CpuList, shared: CpuList, may_be_boosted: bool) {
        let mask = held.or_else(shared);
        self.may_be_boosted = may_be_boosted;
        if self.mask.replace(mask) != Some(mask) {
            self.move_all(mask, held.is_empty());
        } else if std::mem::take(&mut self.needs_check) {
            self.move_strays(self.threads.keys().copied(), mask, held.is_empty());
        }
    }

    /// Lets the threads use all the `allowed` CPUs, with no boost, and leaves them alone from then on.
    pub(super) fn release(&mut self, allowed: CpuList) {
        if self.mask.take().is_some() {
            self.move_all(allowed, true);
        }
        self.sampled_at = None;
    }

    fn move_all(&self, mask: CpuList, unboosts: bool) {
        // A thread that is started meanwhile may copy its parent's old mask.
        for _ in 0..3 {
            if self.move_strays(threads_of(&descendants()), mask, unboosts) == 0 {
                return;
            }
        }
    }

    /// Returns how many it moved.
    fn move_strays(
        &self,
        threads: impl Iterator<Item = (i32, i32)>,
        mask: CpuList,
        unboosts: bool,
    ) -> usize {
        let is_moved = |&(pid, thread): &(i32, i32)| {
            if unboosts && self.may_be_boosted && sys::is_thread_of(pid, thread) {
                scheduling::unboost(thread);
            }
            sys::affinity(thread).is_ok_and(|actual| actual != mask)
                && process::move_thread(pid, thread, &mask).is_ok()
        };
        threads.filter(is_moved).count()
    }
}

fn descendants() -> Vec<(i32, Vec<i32>)> {
    process::trees([std::process::id() as i32]).into_iter().skip(1).collect()
}

fn threads_of(processes: &[(i32, Vec<i32>)]) -> impl Iterator<Item = (i32, i32)> {
    processes.iter().flat_map(|(pid, threads)| threads.iter().map(|&thread| (*pid, thread)))
}

pub(super) fn usage(who: UsageWho) -> Duration {
    let total =
        getrusage(who).map_or(0, |it| (it.user_time() + it.system_time()).num_microseconds());
    Duration::from_micros(total as u64)
}
