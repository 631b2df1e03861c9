//! The threads of a program and its descendants: how much they run, and where.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::demand::Sample;
use crate::daemon::process;
use crate::sys::scheduling;
use crate::{CpuList, sys};

/// A thread that is runnable for less of a sample than this is not counted as taking part.
const IDLE_THREAD_BELOW: f64 = 0.005;

/// A program sizes its pools by its affinity as it starts, so it is left alone for the first of these. While it stays
/// busy it may still be starting, and is left alone for the second.
const START_UP: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3)];
/// The unit of a process's times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Tree {
    /// Each process that has been seen, and its start time. It stays the program's if it becomes an orphan.
    processes: BTreeMap<i32, u64>,
    /// The process that started the program.
    launcher: i32,
    /// The other children of the process that adopts orphans.
    strangers: BTreeSet<i32>,
    /// `None` once its start-up is over.
    started_at: Option<Instant>,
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
    pub(super) fn new(program: i32) -> Tree {
        let processes =
            process::start_time(program).map(|time| (program, time)).into_iter().collect();
        Tree {
            processes,
            launcher: nix::unistd::getppid().as_raw(),
            started_at: Some(Instant::now()),
            ..Tree::default()
        }
    }

    /// Returns each process with its threads, and their CPU time, with that of the children that they have reaped.
    fn search(&mut self) -> (Vec<(i32, Vec<i32>)>, Duration) {
        let stat_of = |(&pid, &time): (&i32, &u64)| {
            Some((pid, process::stat(pid).filter(|it| it.starttime == time)?))
        };
        let mut stats: BTreeMap<_, _> = self.processes.iter().filter_map(stat_of).collect();
        // An orphan that was never seen is known by a group or session that one of the program's processes began.
        let (reaper, earlier) =
            (nix::unistd::getppid().as_raw(), std::mem::take(&mut self.strangers));
        // A shell that adopts orphans also puts the rest of a pipeline in the program's group.
        let is_known = |id| self.processes.contains_key(&id);
        let is_ours = |pid| {
            process::stat(pid).is_some_and(|it| {
                is_known(it.session) || (reaper != self.launcher && is_known(it.pgrp))
            })
        };
        let orphans: BTreeSet<i32>;
        (self.strangers, orphans) = process::children(reaper, reaper)
            .into_iter()
            .partition(|pid| earlier.contains(pid) || !is_ours(*pid));
        let mut found = process::trees(stats.keys().copied().chain(orphans));
        found.retain(|&(pid, _)| pid != std::process::id() as i32);
        for &(pid, _) in &found {
            stats.extend(
                (!stats.contains_key(&pid)).then(|| Some((pid, process::stat(pid)?))).flatten(),
            );
        }
        self.processes = stats.iter().map(|(&pid, it)| (pid, it.starttime)).collect();
        let ticks: u64 =
            stats.values().map(|it| it.utime + it.stime + (it.cutime + it.cstime) as u64).sum();
        (found, TICK.mul_f64(ticks as f64))
    }

    /// What the program has done since the last sample.
    pub(super) fn sample(&mut self, now: Instant) -> Sample {
        let (processes, cpu_time) = self.search();
        let read = |(pid, thread)| {
            Some(((pid, thread), process::run_and_wait_times(pid, thread)?.iter().sum()))
        };
        let threads = threads_of(&processes).filter_map(read).collect();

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
        let runnable = of_processes.max(runnable);
        self.started_at.take_if(|at| now - *at >= START_UP[usize::from(runnable > 0.5)]);
        Sample { runnable, threads: threads.max(of_processes.ceil() as usize) }
    }

    /// Keeps the threads on the `held` cores, or if there are none, on the `shared` CPUs.
    pub(super) fn follow(&mut self, held: CpuList, shared: CpuList, may_be_boosted: bool) {
        if self.started_at.is_some() {
            return;
        }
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

    fn move_all(&mut self, mask: CpuList, unboosts: bool) {
        // A thread that is started meanwhile may copy its parent's old mask.
        for _ in 0..3 {
            let (processes, _) = self.search();
            if self.move_strays(threads_of(&processes), mask, unboosts) == 0 {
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

fn threads_of(processes: &[(i32, Vec<i32>)]) -> impl Iterator<Item = (i32, i32)> {
    processes.iter().flat_map(|(pid, threads)| threads.iter().map(|&thread| (*pid, thread)))
}
