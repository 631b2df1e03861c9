//! Decides from the measured load how many cores serve an elastic delegate.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use arachne_policy::{Estimator, Load};
use crossbeam_utils::CachePadded;

use crate::sys::clock::{self, MILLISECOND, Nanos};

/// The load is measured over windows of at least this length.
const WINDOW: Nanos = 5 * MILLISECOND;
/// A server shares its core with clients, so it is saturated well before it is busy all the time.
const MAX_UTILIZATION: f64 = 0.4;

pub(super) struct Autoscaler {
    servers: AtomicUsize,
    window_began: AtomicU64,
    /// The time that each shard has spent running closures during the current window.
    busy: Box<[CachePadded<AtomicU64>]>,
    estimator: Mutex<Estimator>,
}

impl Autoscaler {
    pub(super) fn new(shards: usize) -> Autoscaler {
        Autoscaler {
            servers: AtomicUsize::new(1),
            window_began: clock::now().into(),
            busy: (0..shards).map(|_| CachePadded::default()).collect(),
            estimator: Mutex::new(Estimator::new().max_utilization(MAX_UTILIZATION)),
        }
    }

    #[inline]
    pub(super) fn servers(&self) -> usize {
        self.servers.load(Relaxed)
    }

    /// Runs `serve`, and adds its duration to the shard's busy time. The server that finds the
    /// window over also updates the number of servers.
    #[inline]
    pub(super) fn measure<R>(&self, shard: usize, serve: impl FnOnce() -> R) -> R {
        let (began, result, now) = (clock::now(), serve(), clock::now());
        self.busy[shard].fetch_add(now - began, Relaxed);
        if now >= self.window_began.load(Relaxed) + WINDOW {
            self.close_window(now);
        }
        result
    }

    #[cold]
    fn close_window(&self, now: Nanos) {
        let Ok(mut estimator) = self.estimator.try_lock() else { return };
        let elapsed = now.saturating_sub(self.window_began.load(Relaxed));
        if elapsed >= WINDOW {
            self.window_began.store(now, Relaxed);
            let busy = self.busy.iter().map(|it| it.swap(0, Relaxed)).sum::<Nanos>() as f64
                / elapsed as f64;
            let wanted = estimator.estimate(self.servers(), Load::new(busy, busy));
            self.servers.store(wanted.clamp(1, self.busy.len()), Relaxed);
        }
    }
}
