//! A count of the work that shutdown has given up, by spawn site, for the log.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::context::{Kind, Runnable, Site};
use crate::sys::atomics::lock;

/// What shutdown did with a piece of work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Fate {
    Cancelled,
    Abandoned,
    LeftRunning,
}

pub(crate) type GivenUpCounts = FxHashMap<(Fate, Kind, Site), u64>;

#[derive(Default)]
pub(crate) struct GivenUp(Mutex<GivenUpCounts>);

impl GivenUp {
    /// Call it just before cancelling `runnable`.
    pub(crate) fn record(&self, runnable: &Runnable) {
        let is_started = runnable.flags().is_started_thread();
        let fate = if is_started { Fate::Abandoned } else { Fate::Cancelled };
        if let Some((kind, site)) = runnable.origin() {
            *lock(&self.0).entry((fate, kind, site)).or_default() += 1;
        }
    }

    /// Moves the counts into `total`.
    pub(crate) fn drain_into(&self, total: &mut GivenUpCounts) {
        lock(&self.0).drain().for_each(|(key, count)| *total.entry(key).or_default() += count);
    }
}
