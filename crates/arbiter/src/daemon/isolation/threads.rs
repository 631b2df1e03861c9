//! Keeps the threads that a client has not enrolled off the granted cores. They share a cgroup with
//! its enrolled threads, so this is done with affinity masks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use crate::daemon::process;
use crate::{CpuList, sys};

/// The enrolled threads, whose affinity only the event loop sets. The isolation thread locks this
/// while it changes one thread's mask, so that it cannot race with an enrolment, and the event loop
/// never waits for a whole scan.
#[derive(Clone, Default)]
pub(super) struct Enrolled(Arc<Mutex<BTreeSet<i32>>>);

impl Enrolled {
    pub(super) fn set(&self, thread: i32, is_enrolled: bool) {
        let mut threads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        _ = if is_enrolled { threads.insert(thread) } else { threads.remove(&thread) };
    }
}

/// The threads of one client process that are not enrolled.
pub(super) struct OtherThreads {
    pid: i32,
    pub(super) allowed: CpuList,
    /// By thread id: the mask that the thread chose, and the one that isolation left it with. If
    /// its actual mask differs from the second, it has chosen again.
    masks: BTreeMap<i32, (CpuList, CpuList)>,
    /// The mask last given to threads that have not chosen one.
    default_mask: CpuList,
}

impl OtherThreads {
    pub(super) fn new(pid: i32, allowed: CpuList, inherited: CpuList) -> OtherThreads {
        OtherThreads { pid, allowed, masks: BTreeMap::new(), default_mask: inherited }
    }

    /// Removes the `unshared` CPUs from each thread's mask. With an empty set, each thread gets
    /// back the mask that it chose.
    pub(super) fn keep_off(&mut self, unshared: CpuList, enrolled: &Enrolled) {
        let (earlier, fallback) =
            (std::mem::take(&mut self.masks), (self.allowed - unshared).or_else(self.allowed));
        for thread in process::threads(self.pid) {
            let enrolled = enrolled.0.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(actual) = sys::affinity(thread).ok().filter(|_| !enrolled.contains(&thread))
            else {
                continue;
            };
            let chosen = match earlier.get(&thread) {
                Some(&(chosen, given)) if given == actual => chosen,
                // A new thread inherits its parent's narrowed mask, which is not a choice.
                None if actual == self.default_mask => self.allowed,
                _ => actual,
            };
            let due = (chosen - unshared).or_else(fallback);
            if due != actual {
                let _ = process::move_thread(self.pid, thread, &due);
            }
            self.masks.insert(thread, (chosen, sys::affinity(thread).unwrap_or(due)));
        }
        self.default_mask = fallback;
    }
}
