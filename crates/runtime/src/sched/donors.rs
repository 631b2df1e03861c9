//! The donors that no independent thread is using.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};
use crate::sys::donor::Donor;

const KEEP_ALIVE: Nanos = 500 * MILLISECOND;
/// Each retirement wakes a thread, so the monitor makes only this many in one tick.
const BATCH: usize = 32;

/// Each has the time at which it should retire. The most recently used is at the back.
#[derive(Default)]
pub(crate) struct DonorPool(Mutex<VecDeque<(Donor, Nanos)>>);

impl DonorPool {
    pub(crate) fn take(&self) -> Option<Donor> {
        lock(&self.0).pop_back().map(|(donor, _)| donor)
    }

    pub(crate) fn put(&self, donor: Donor) {
        let expiry = clock::now() + KEEP_ALIVE;
        lock(&self.0).push_back((donor, expiry));
    }

    /// Retires donors that have long been unused. Returns when it should next be called.
    pub(crate) fn trim(&self, now: Nanos) -> Nanos {
        let mut idle = lock(&self.0);
        let expired = idle.iter().take(BATCH).take_while(|&&(_, expiry)| expiry <= now).count();
        let retired: Vec<_> = idle.drain(..expired).collect();
        let next = idle.front().map_or(NEVER, |&(_, expiry)| expiry);
        drop((idle, retired));
        next
    }

    /// Retires them all, and waits for their destructors until `deadline`.
    pub(crate) fn close(&self, deadline: Nanos) {
        let idle = std::mem::take(&mut *lock(&self.0));
        Donor::retire_all(idle.into_iter().map(|(donor, _)| donor), deadline);
    }
}
