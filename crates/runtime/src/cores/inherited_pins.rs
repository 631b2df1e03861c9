//! Unpins the threads and child processes that pinned workers have started.
//!
//! They inherit their worker's one CPU, and would keep it for good. A library starts them without
//! the runtime's knowledge, so the monitor looks for them in `/proc`.

use std::collections::{BTreeSet, HashSet};
use std::fs;

use crate::sched::Layout;
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::{MILLISECOND, Nanos};
use crate::sys::pin_mark;

const SWEEP_PERIOD: Nanos = 100 * MILLISECOND;

#[derive(Default)]
pub(super) struct InheritedPins {
    /// The CPUs that workers have been pinned to.
    pinned_cpus: BTreeSet<usize>,
    /// Each thread is judged once, so that it can pin itself afterwards.
    judged: HashSet<Tid>,
    /// A worker has held a core since the last sweep.
    may_have_new: bool,
    swept_at: Nanos,
}

impl InheritedPins {
    /// Call it on each tick of a runtime that pins its workers. It must sweep at once if the monitor
    /// `is_about_to_sleep`.
    pub(super) fn check(&mut self, layout: &Layout, now: Nanos, is_about_to_sleep: bool) {
        for core in layout.assignments.iter().filter_map(|assignment| assignment.core) {
            self.pinned_cpus.insert(core.number());
            self.may_have_new = true;
        }
        if self.may_have_new && (is_about_to_sleep || now >= self.swept_at + SWEEP_PERIOD) {
            (self.may_have_new, self.swept_at) = (false, now);
            self.sweep(layout);
        }
    }

    fn sweep(&mut self, layout: &Layout) {
        // The monitor is never pinned, so its own mask is the one to give.
        let Ok(shared) = CpuMask::of_thread(Tid::current()) else { return };
        let workers: HashSet<Tid> = layout.workers().map(|it| it.debug_info.tid()).collect();
        let mut unvisited = threads_of("self");
        let mut seen = HashSet::new();
        while let Some(thread) = unvisited.pop() {
            let is_worker = workers.contains(&thread);
            let has_inherited = seen.insert(thread)
                && !is_worker
                && !self.judged.contains(&thread)
                && self.has_inherited_pin(thread);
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

    fn has_inherited_pin(&self, thread: Tid) -> bool {
        let cpus = CpuMask::of_thread(thread).map(|mask| mask.cpus()).unwrap_or_default();
        matches!(cpus[..], [only] if self.pinned_cpus.contains(&only)) && pin_mark::is_on(thread)
    }
}

fn threads_of(process: &str) -> Vec<Tid> {
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Tid)).collect()
}
