//! Unpins the threads and child processes that pinned workers have started.
//!
//! They inherit their worker's one CPU, and would keep it for good. A library starts them without
//! the runtime's knowledge, so the sampler looks for them in `/proc`.

use std::collections::{BTreeSet, HashSet};
use std::fs;

use crate::context::WorkerDebugInfo;
use crate::runner::Crews;
use crate::sched::Scheduler;
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::atomics::lock;
use crate::sys::clock::{MILLISECOND, Nanos};
use crate::sys::pin_mark;

const SWEEP_PERIOD: Nanos = 100 * MILLISECOND;

#[derive(Default)]
pub(super) struct InheritedPins {
    /// The sets of CPUs that workers have been pinned to. Only tokio's have more than one.
    pins: BTreeSet<Vec<usize>>,
    /// Each thread is judged once, so that it can pin itself afterwards.
    judged: HashSet<Tid>,
    /// A worker has held a core since the last sweep.
    may_have_new: bool,
    swept_at: Nanos,
}

impl InheritedPins {
    /// Records the CPUs that tokio's workers have been given.
    pub(super) fn note(&mut self, cpus: &CpuMask) {
        self.pins.insert(cpus.cpus());
        self.may_have_new = true;
    }

    /// Call it on each tick of a runtime that pins its workers. It must sweep at once if the sampler
    /// `is_about_to_sleep`.
    pub(super) fn check(
        &mut self,
        scheduler: &Scheduler,
        crews: &Crews,
        now: Nanos,
        is_about_to_sleep: bool,
    ) {
        for core in scheduler.layout().assignments.iter().filter_map(|assignment| assignment.core) {
            self.pins.insert(vec![core.number()]);
            self.may_have_new = true;
        }
        if self.may_have_new && (is_about_to_sleep || now >= self.swept_at + SWEEP_PERIOD) {
            (self.may_have_new, self.swept_at) = (false, now);
            self.sweep(scheduler, crews);
        }
    }

    fn sweep(&mut self, scheduler: &Scheduler, crews: &Crews) {
        // The sampler is never pinned, so its own mask is the one to give.
        let Ok(shared) = CpuMask::of_thread(Tid::current()) else { return };
        let runners = lock(crews).iter().flat_map(|crew| crew.runners()).collect::<Vec<_>>();
        let mut workers: HashSet<Tid> = runners.iter().map(|it| it.debug_info.tid()).collect();
        workers
            .extend(scheduler.tokio.get().iter().flat_map(|it| it.threads()).map(|(tid, _)| tid));
        let mut unvisited = threads_of("self");
        let mut seen = HashSet::new();
        while let Some(thread) = unvisited.pop() {
            let is_worker = workers.contains(&thread);
            let is_new = seen.insert(thread) && !is_worker && !self.judged.contains(&thread);
            let verdict = if is_new { self.has_inherited_pin(thread) } else { Some(false) };
            let Some(has_inherited) = verdict else {
                seen.remove(&thread);
                continue;
            };
            if has_inherited {
                let _ = shared.apply_to(thread);
            }
            if is_worker || has_inherited {
                let Tid(id) = thread;
                let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children"));
                unvisited
                    .extend(children.unwrap_or_default().split_whitespace().flat_map(threads_of));
            }
        }
        self.judged = seen;
    }

    /// Returns `None` if that cannot be told yet.
    fn has_inherited_pin(&self, thread: Tid) -> Option<bool> {
        let cpus = CpuMask::of_thread(thread).map(|mask| mask.cpus()).unwrap_or_default();
        Some(
            self.pins.contains(&cpus)
                && pin_mark::is_on(thread)?
                && !belongs_to_another_runtime(thread),
        )
    }
}

/// The workers of other runtimes have the mark too, and their pins are their own.
fn belongs_to_another_runtime(thread: Tid) -> bool {
    let Tid(id) = thread;
    if fs::exists(format!("/proc/self/task/{id}")).unwrap_or(true) {
        return WorkerDebugInfo::is_runner(thread);
    }
    // `exec` replaces the name that a child inherits, so only its own runtime can have given it this one.
    let name = fs::read_to_string(format!("/proc/{id}/comm")).unwrap_or_default();
    name.trim_end().strip_prefix("arachne-").is_some_and(|number| number.parse::<usize>().is_ok())
}

fn threads_of(process: &str) -> Vec<Tid> {
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Tid)).collect()
}
