//! Delegation: a server on one core owns a value, and clients use the value by sending it closures.
//!
//! With a lock, the cache lines of the value and of the lock move to each core that takes it. With
//! delegation the value stays in its server's cache, and a call moves one cache line each way. That
//! is faster when many cores contend for a value that spans many cache lines. With little
//! contention, a lock is several times faster.
//!
//! ```
//! use arachne::delegate::Delegate;
//!
//! arachne::run(|| {
//!     let words = Delegate::designated(0, Vec::new()).unwrap();
//!     words.send(|words| words.push("warp"));
//!     let last = "weft";
//!     words.call(|words| words.push(last));
//!     assert_eq!(arachne::wait(words.call_async(|words| words.join(" "))), "warp weft");
//! });
//! ```
//!
//! A server is a task, so it runs between the turns of other work, and preempts nothing. A closure
//! runs under the rules of a task: a blocking call in it panics, and that includes [`Shard::call`].

mod autoscaler;
#[cfg(all(test, loom))]
mod models;
mod orphans;
mod request;
mod ring;
mod server;
mod shard;

use std::ops::Deref;
use std::sync::Arc;

use arachne_policy::InvalidSetting;
use autoscaler::Autoscaler;
use crossbeam_utils::CachePadded;
use server::{Placement, Server};
pub use shard::Shard;

use crate::Error;
use crate::ops::ambient;

/// A handle to a delegated value, which may be split into shards that each have a server. Clones
/// refer to the same shards.
///
/// It dereferences to its first shard. When the last clone is dropped, the servers run the closures
/// that were already sent, and then drop the values. If the runtime shuts down first, calls still
/// work: the callers run the closures themselves. Closures that keep sending more are then cut off,
/// after 100,000 sends that follow from one call.
pub struct Delegate<T>(Arc<Shards<T>>);

/// Every call reads this, so it is aligned to share no cache line with data that is written.
#[repr(align(128))]
struct Shards<T> {
    all: Vec<CachePadded<Arc<Shard<T>>>>,
    autoscaler: Option<Arc<Autoscaler>>,
}

/// Each constructor starts its servers on the current runtime. It fails outside a runtime, or after
/// that runtime's shutdown.
impl<T: Send + 'static> Delegate<T> {
    /// Serves the value from a core of its own, like that of a thread of
    /// [`Class::EXCLUSIVE`](crate::Class::EXCLUSIVE).
    ///
    /// # Errors
    /// If no core is available, or there is no running runtime.
    pub fn dedicated(value: T) -> Result<Delegate<T>, Error> {
        Delegate::start([(value, Placement::Dedicated)], None)
    }

    /// Serves the value from an open core: one that runs other work too. `core` counts the open
    /// cores from 0, and wraps round while the runtime holds fewer. A call from that core takes a
    /// short cut: it runs the closure in place, and costs about as much as a lock.
    pub fn designated(core: usize, value: T) -> Result<Delegate<T>, Error> {
        Delegate::start([(value, Placement::Designated(core))], None)
    }

    /// Makes a shard for each core that the runtime may hold, and serves shard `n` as
    /// [`designated`](Self::designated) does for core `n`. `make` is given each shard's index.
    pub fn flat(mut make: impl FnMut(usize) -> T) -> Result<Delegate<T>, Error> {
        let cores = ambient::scheduler().ok_or(Error::NoRuntime)?.layout().max_cores;
        Delegate::start((0..cores).map(|index| (make(index), Placement::Designated(index))), None)
    }

    /// Makes this many shards, and serves them from as many of the open cores as their load needs.
    ///
    /// # Errors
    /// If `shards` is 0, or there is no running runtime.
    pub fn elastic(shards: usize, mut make: impl FnMut(usize) -> T) -> Result<Delegate<T>, Error> {
        if shards == 0 {
            return Err(InvalidSetting::new("shards", 0, "it must be at least 1").into());
        }
        let autoscaler = Arc::new(Autoscaler::new(shards));
        let placed = (0..shards)
            .map(|index| (make(index), Placement::Elastic(index, Arc::clone(&autoscaler))));
        Delegate::start(placed, Some(Arc::clone(&autoscaler)))
    }

    fn start(
        placed: impl IntoIterator<Item = (T, Placement)>,
        autoscaler: Option<Arc<Autoscaler>>,
    ) -> Result<Delegate<T>, Error> {
        let mut shards = Shards { all: Vec::new(), autoscaler };
        for (value, placement) in placed {
            let shard = Shard::new(value);
            Server::start(Arc::clone(&shard), placement)?;
            shards.all.push(shard.into());
        }
        Ok(Delegate(Arc::new(shards)))
    }
}

impl<T> Delegate<T> {
    /// The shard for a key, such as a hash. Its index is `key` modulo the number of shards.
    #[inline]
    pub fn shard(&self, key: usize) -> &Shard<T> {
        &self.0.all[key % self.0.all.len()]
    }

    /// Every shard, in order.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = &Shard<T>> {
        self.0.all.iter().map(|shard| &***shard)
    }

    /// How many cores the delegate aims to serve from. For an [elastic](Self::elastic) delegate
    /// this follows the load, and is updated only while calls are being served.
    pub fn servers(&self) -> usize {
        self.0.autoscaler.as_ref().map_or(self.0.all.len(), |autoscaler| autoscaler.servers())
    }
}

impl<T> Deref for Delegate<T> {
    type Target = Shard<T>;

    #[inline]
    fn deref(&self) -> &Shard<T> {
        &self.0.all[0]
    }
}

impl<T> Clone for Delegate<T> {
    fn clone(&self) -> Self {
        Delegate(Arc::clone(&self.0))
    }
}

impl<T> Drop for Shards<T> {
    fn drop(&mut self) {
        self.all.iter().for_each(|shard| shard.stop_server());
    }
}

debug_as!([T] Delegate<T>, |it| shards = it.0.all.len());
