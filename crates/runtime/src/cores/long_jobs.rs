//! Sharing the CPUs between short work and the jobs that go on computing after a takeover.
//!
//! The kernel would give each an equal share, in slices of milliseconds. So under the full form, short
//! work goes first, and the CPUs that are left go to the oldest jobs. The others are parked. Each
//! park ends by itself, and the job then has a share of time in which it is not parked again.

use std::sync::Arc;

use super::long_turn::{Doing, LongTurn};
use crate::sched::{Assignment, Layout, WorkerShared};
use crate::sys::clock::{self, Nanos};
use crate::sys::parking::LONGEST_PARK;

/// Parked jobs together get this fraction of a CPU, as 1 in so many.
const SHARE: u64 = 4;

#[derive(Default)]
pub(super) struct LongJobs {
    /// For each worker that took short work at the last tick, its count of sleeps if it was awake.
    awake: Vec<Option<Option<u64>>>,
    /// The workers that have been told of a job to give way to.
    told: Vec<Arc<WorkerShared>>,
}

impl LongJobs {
    /// Whether jobs were competing for a CPU at the last tick.
    pub(super) fn are_competing(&self) -> bool {
        !self.told.is_empty()
    }

    /// `turns` has an entry for each worker.
    pub(super) fn share_cpus(
        &mut self,
        layout: &Layout,
        turns: &mut [Option<LongTurn>],
        may_park: bool,
        now: Nanos,
    ) {
        let has_taken_over = |(it, turn): (&Assignment, &Option<LongTurn>)| {
            turn.is_some() && (it.stand_in.is_some() || it.is_spare)
        };
        let mut told = Vec::new();
        if layout.assignments.iter().zip(&*turns).any(has_taken_over) {
            let short = self.short_workers(layout, turns);
            let mut jobs = computing_jobs(layout, turns, now);
            // A pinned worker competes only with those on its own CPU.
            for jobs in jobs.chunk_by_mut(|a, b| a.0 == b.0) {
                let cpu = jobs[0].0;
                let short: Vec<_> = short.iter().filter(|(it, _)| it.pinned_to == cpu).collect();
                let cpus = if cpu.is_some() { 1 } else { layout.shared_cpus() };
                let running =
                    cpus.saturating_sub(short.iter().filter(|(_, is_busy)| *is_busy).count());
                let count = jobs.len();
                for (age, (_, job)) in jobs.iter_mut().enumerate().filter(|_| may_park) {
                    if age < running { resume(job) } else { park(job, count, now) }
                }
                if count + short.len() > cpus {
                    let next = jobs[running.min(count - 1)].1.worker.id();
                    let rivals = short
                        .iter()
                        .map(|(it, _)| &it.worker)
                        .chain(jobs.iter().map(|(_, job)| &job.worker));
                    told.extend(rivals.inspect(|worker| worker.set_long_job(Some(next))).cloned());
                }
            }
        } else {
            self.awake.clear();
            turns.iter_mut().flatten().for_each(resume);
        }
        self.told.iter().filter(|it| !told.contains(it)).for_each(|it| it.set_long_job(None));
        self.told = told;
    }

    /// The workers that take new work and are not stuck, and whether each has been awake ever since the
    /// last tick. One that has slept meanwhile is getting the CPU that it needs.
    fn short_workers<'a>(
        &mut self,
        layout: &'a Layout,
        turns: &[Option<LongTurn>],
    ) -> Vec<(&'a Assignment, bool)> {
        self.awake.resize(turns.len(), None);
        let mut short = Vec::new();
        for ((it, turn), before) in layout.assignments.iter().zip(turns).zip(&mut self.awake) {
            let is_short = turn.is_none() && !it.serves.is_empty();
            let is_awake = is_short && !it.worker.mailbox.sleep.is_asleep();
            let sleeps = is_awake.then(|| it.worker.counters.sleeps.get());
            let last = std::mem::replace(before, is_short.then_some(sleeps));
            let has_stayed_awake = is_awake && last.is_none_or(|before| before == sleeps);
            short.extend(is_short.then_some((it, has_stayed_awake)));
        }
        short
    }
}

/// Each with the CPU that it is pinned to. They are ordered by that, and then oldest first.
fn computing_jobs<'a>(
    layout: &Layout,
    turns: &'a mut [Option<LongTurn>],
    now: Nanos,
) -> Vec<(Option<usize>, &'a mut LongTurn)> {
    let (mut jobs, mut has_just_blocked) = (Vec::new(), false);
    for (assignment, turn) in layout.assignments.iter().zip(turns) {
        let Some(turn) = turn else { continue };
        match (turn.last_seen(), turn.look(now)) {
            (_, Doing::Computing) => jobs.push((assignment.pinned_to, turn)),
            (before, Doing::Blocked) => has_just_blocked |= before != Some(Doing::Blocked),
        }
    }
    // It may be waiting for a lock that a parked job holds.
    jobs.iter_mut().filter(|_| has_just_blocked).for_each(|(_, job)| job.parking().resume());
    jobs.sort_by_key(|(cpu, job)| (*cpu, job.since));
    jobs
}

fn resume(job: &mut LongTurn) {
    job.was_parked = false;
    job.parking().resume();
}

/// `rivals` is the number of jobs that compete, this one included.
fn park(job: &mut LongTurn, rivals: usize, now: Nanos) {
    if job.parking().is_parked() {
        return;
    } else if std::mem::take(&mut job.was_parked) {
        job.runs_until = now + clock::span(LONGEST_PARK) / (SHARE * rivals as u64);
    }
    if now > job.runs_until {
        job.park();
    }
}
