//! Keeping a client's other threads off the granted cores, by affinity.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use crate::daemon::process;
use crate::{CpuList, sys};

/// The threads whose affinity the event loop sets. The lock is held for one thread at a time.
#[derive(Clone, Default)]
pub(super) struct Enrolled(Arc<Mutex<BTreeSet<i32>>>);

impl Enrolled {
    pub(super) fn set(&self, thread: i32, is_enrolled: bool) {
        let mut threads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        _ = if is_enrolled { threads.insert(thread) } else { threads.remove(&thread) };
    }
}

pub(super) struct OtherThreads {
    pid: i32,
    pub(super) allowed: CpuList,
    /// For each thread: the mask that it chose, and the one that it was left with.
    masks: BTreeMap<i32, (CpuList, CpuList)>,
    /// What a thread that has chosen nothing was last given.
    default_mask: CpuList,
}

impl OtherThreads {
    pub(super) fn new(pid: i32, allowed: CpuList, inherited: CpuList) -> OtherThreads {
        OtherThreads { pid, allowed, masks: BTreeMap::new(), default_mask: inherited }
    }

    /// An empty pool gives each thread back the mask that it chose.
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
                // A new thread has its parent's mask, which says nothing of what it wants.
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
