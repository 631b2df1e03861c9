//! The queue that all of a runtime's workers share. Each entry has the time at which it came.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use crossbeam_queue::SegQueue;

use crate::context::Runnable;
use crate::sys::clock::Nanos;
use crate::sys::preemptible::NoPreemption;

#[derive(Default)]
pub(crate) struct SharedQueue {
    entries: SegQueue<(Runnable, Nanos)>,
    is_closed: AtomicBool,
}

impl SharedQueue {
    /// Returns the work that the caller must cancel. There is none unless the queue has been closed.
    pub(crate) fn push(&self, runnable: Runnable, now: Nanos) -> Vec<Runnable> {
        // A worker spins on an entry that is half written.
        let (mut refused, _no_preemption) = (Vec::new(), NoPreemption::begin());
        self.entries.push((runnable, now));
        // This pairs with the fence in `close`. Either we see that it is closed, or the closer sees our entry.
        fence(SeqCst);
        if self.is_closed.load(Relaxed) {
            self.close(&mut refused);
        }
        refused
    }

    pub(crate) fn pop(&self) -> Option<(Runnable, Nanos)> {
        self.entries.pop()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Refuses all later work, and appends what has come to `left`.
    pub(crate) fn close(&self, left: &mut Vec<Runnable>) {
        self.is_closed.store(true, Relaxed);
        fence(SeqCst);
        left.extend(std::iter::from_fn(|| Some(self.pop()?.0)));
    }
}
