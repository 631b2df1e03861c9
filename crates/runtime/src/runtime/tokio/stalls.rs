//! What the monitor does when a task of tokio's blocks or computes.
//!
//! A parked worker may be asleep on a condition variable, with nobody polling the driver or stealing. So the first step is a probe,
//! which wakes one. If none is parked, spares are released: one for each worker that is asleep in the kernel. A spare adds no CPU,
//! so for workers that compute there is one only when a probe goes unanswered.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Tokio;
use super::probe::Probes;
use crate::sched::{HostedTokio, LONG_TURN, Scheduler, TokioBatches};
use crate::sys::affinity::Tid;
use crate::sys::clock::{MILLISECOND, NEVER, Nanos};
use crate::sys::thread_state::{cpu_time, is_runnable};

/// A look takes a worker's CPU for a moment, so they are rare until a task has been stuck. It is then soon noticed for a while.
const BETWEEN_LOOKS: Nanos = 2 * MILLISECOND;
/// Looks this frequent cost a saturated service some percent, so they follow only a stall.
const BETWEEN_ALERT_LOOKS: Nanos = MILLISECOND / 2;
const ALERT_FOR: Nanos = 100 * MILLISECOND;
/// A worker that is running short tasks looks at the shared queue before it has used this much CPU time.
const PROBE_OVERDUE_AFTER: Nanos = MILLISECOND / 2;
/// Not every worker's thread is known, so a probe is overdue after this long in any case.
const LONGEST_PROBE: Nanos = 20 * MILLISECOND;
/// After that, one more is released each time that no worker has shown progress for this long.
const BETWEEN_RELEASES: Nanos = 5 * MILLISECOND;
/// Shedding cannot measure the kernel's queue for the CPUs, so it is slower to add to that.
const BETWEEN_RELEASES_WHEN_SHEDDING: Nanos = 100 * MILLISECOND;
/// A spare is held again once none has been needed for this long.
const KEPT_FOR: Nanos = 50 * MILLISECOND;
/// A batch of polls that takes this long counts as a stall, even if it has held nothing up.
const LONG_BATCH: Nanos = 100 * MILLISECOND;

#[derive(Default)]
pub(super) struct Stalls {
    batches: TokioBatches,
    probes: Arc<Probes>,
    /// The threads that were awake for long at the last look.
    suspects: FxHashMap<Tid, Suspect>,
    looked_at: Nanos,
    progressed_at: Nanos,
    released_at: Nanos,
    needed_at: Nanos,
    alert_until: Nanos,
    /// How many workers were stuck at the last look.
    stuck: usize,
}

#[derive(Clone, Copy)]
struct Suspect {
    cpu_time: Nanos,
    /// At how many looks in a row it has been asleep in the kernel, without running in between.
    looks_asleep: u32,
    /// How much of that it has used while the present probe waited. The kernel may have kept it waiting, and that is no stall.
    used_since_probe: Nanos,
}

impl Stalls {
    /// Returns when to call it again.
    pub(super) fn attend(&mut self, tokio: &Tokio, scheduler: &Scheduler, now: Nanos) -> Nanos {
        let (threshold, held) = (scheduler.takeover.threshold(), tokio.spares.held());
        if self.batches.update(tokio.workers(), now) {
            self.progressed_at = now;
        }
        self.look_at_threads(&tokio.threads(), threshold, now);
        let threads = tokio.threads();
        let (asleep, is_in_doubt) = self.asleep_in_tasks(&threads, now);
        // A thread that has given its worker away in `block_in_place` seems to be a worker that is asleep.
        let awake = threads.iter().filter(|(_, since)| *since != NEVER).count();
        let blocked =
            asleep.saturating_sub((awake + held).saturating_sub(self.batches.older_than(0, now)));
        let (in_use, parked) = (tokio.spare_count - held, self.batches.parked());
        let used = self.suspects.values().map(|it| it.used_since_probe).max().unwrap_or(0);
        let is_overdue = parked == 0
            && (used >= PROBE_OVERDUE_AFTER.max(threshold)
                || self.probes.delay(now) >= LONGEST_PROBE.max(threshold));
        if self.probes.is_idle()
            && self.batches.older_than(if self.suspects.is_empty() { threshold } else { 0 }, now)
                > held
        {
            self.probes.send(&tokio.handle, now, false);
        }

        let patience = match scheduler.settings.shed_above {
            Some(_) => BETWEEN_RELEASES_WHEN_SHEDDING,
            None if in_use <= blocked => 0,
            None => BETWEEN_RELEASES,
        };
        let wanted = if parked > 0 {
            0
        } else if blocked >= tokio.core_count + in_use {
            // The tasks that wait may well block too, so the number doubles.
            blocked
        } else {
            let is_starved =
                is_overdue && now - self.progressed_at.max(self.released_at) >= patience;
            blocked.saturating_sub(in_use).max(is_starved.into())
        };
        let has_released = tokio.spares.release(wanted) > 0;
        if has_released {
            self.released_at = now;
        }
        if has_released || is_overdue {
            self.needed_at = now;
        } else if in_use > blocked && parked > 0 && now - self.needed_at >= KEPT_FOR {
            tokio.spares.hold_one(&tokio.handle);
        }

        let long = self.batches.older_than(LONG_BATCH.max(threshold), now).saturating_sub(held);
        let stuck = blocked.max(long).max(has_released.into());
        let new = stuck.saturating_sub(mem::replace(&mut self.stuck, stuck));
        tokio.stall_count.fetch_add(new as u64, Relaxed);
        if new > 0 {
            self.alert_until = now + ALERT_FOR;
        }
        now + match now < self.alert_until {
            _ if has_released || is_in_doubt => LONG_TURN,
            true => BETWEEN_ALERT_LOOKS,
            false => BETWEEN_LOOKS,
        }
    }

    /// How many tasks are blocked, and whether a second look may find another. `threads` is from after the look at
    /// `now`, which cannot tell a worker that has just parked.
    ///
    /// On full CPUs, healthy workers often wait briefly for a lock such as the allocator's. So unless there has just
    /// been a stall, a sleep must last from one look to the next.
    fn asleep_in_tasks(&self, threads: &[(Tid, Nanos)], now: Nanos) -> (usize, bool) {
        let needed = if now < self.alert_until { 1 } else { 2 };
        let unparked = threads.iter().filter(|&&(_, since)| since <= now);
        let looks =
            unparked.filter_map(|(thread, _)| Some(self.suspects.get(thread)?.looks_asleep));
        (
            looks.clone().filter(|&it| it >= needed).count(),
            looks.clone().any(|it| (1..needed).contains(&it)),
        )
    }

    /// Finds out what the threads that have been awake for `threshold` are doing.
    fn look_at_threads(&mut self, threads: &[(Tid, Nanos)], threshold: Nanos, now: Nanos) {
        let (before, elapsed) =
            (mem::take(&mut self.suspects), now - mem::replace(&mut self.looked_at, now));
        for &(thread, _) in
            threads.iter().filter(|&&(_, since)| now.saturating_sub(since) >= threshold)
        {
            let cpu_time = cpu_time(thread);
            let earlier = before.get(&thread).map(|it| (cpu_time.saturating_sub(it.cpu_time), it));
            let used_since_probe = earlier
                .filter(|_| !self.probes.is_idle())
                .map_or(0, |(gained, it)| it.used_since_probe + gained);
            // Its CPU time often tells, and is far cheaper to read than `/proc`.
            let looks_asleep = match earlier {
                Some((0, it)) if it.looks_asleep > 0 => it.looks_asleep.saturating_add(1),
                Some((gained, _)) if 2 * gained > elapsed => 0,
                _ => is_runnable(thread).map_or(matches!(earlier, Some((0, _))), |it| !it).into(),
            };
            self.suspects.insert(thread, Suspect { cpu_time, looks_asleep, used_since_probe });
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_sleep_in_a_task_is_a_stall() {
        const NOW: Nanos = 100;
        let judge = |looks_asleep, awake_since, alert_until| {
            let mut stalls = Stalls { alert_until, ..Stalls::default() };
            stalls
                .suspects
                .insert(Tid(1), Suspect { cpu_time: 0, looks_asleep, used_since_probe: 0 });
            stalls.asleep_in_tasks(&[(Tid(1), awake_since)], NOW)
        };
        assert_eq!(judge(2, 0, 0), (1, false));
        assert_eq!(judge(1, 0, 0), (0, true), "it may be waiting for a lock");
        assert_eq!(judge(1, 0, NEVER), (1, false), "there has just been a stall");
        assert_eq!(judge(0, 0, NEVER), (0, false), "it is running");
        assert_eq!(judge(1, NEVER, NEVER), (0, false), "it has parked");
        assert_eq!(judge(1, NOW + 1, NEVER), (0, false), "it has parked and woken");
    }
}
