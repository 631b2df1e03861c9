//! What few contexts have, and other threads must be able to reach. A context has no room for it, so it is kept in a table.

use std::ptr;
use std::sync::Mutex;
use std::task::Waker;

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashMap;
use tracing::Span;

use super::{Context, ContextId};
use crate::sys::atomics::lock;
use crate::sys::fork::PerProcess;

const SHARDS: usize = 61;

/// Each context has one entry at most, which is for the generation that it names.
type Shard = CachePadded<Mutex<FxHashMap<usize, (u32, Annex)>>>;

#[derive(Default)]
pub(super) struct Annex {
    pub(super) span: Option<Span>,
    /// How many of its guards other threads have dropped since it last asked.
    pub(super) guards_dropped: isize,
    /// The next such drop must wake it.
    pub(super) awaits_guards: bool,
    pub(super) cancel_wakers: Vec<Waker>,
}

impl Annex {
    fn is_empty(&self) -> bool {
        self.span.is_none()
            && self.guards_dropped == 0
            && !self.awaits_guards
            && self.cancel_wakers.is_empty()
    }
}

/// Lends the annex of `id`, under a lock. If that work has ended, what `access` writes may be lost.
pub(super) fn with<R>(id: ContextId, access: impl FnOnce(&mut Annex) -> R) -> R {
    static TABLE: [PerProcess<Shard>; SHARDS] = [const { PerProcess::new() }; SHARDS];
    let key = ptr::from_ref(id.context).addr() / size_of::<Context>();
    let mut shard = lock(TABLE[key % SHARDS].get_or_init(Shard::default));
    let (generation, annex) = shard.entry(key).or_default();
    if *generation > id.generation {
        return access(&mut Annex::default());
    } else if *generation < id.generation {
        (*generation, *annex) = (id.generation, Annex::default());
    }
    let result = access(annex);
    if annex.is_empty() {
        shard.remove(&key);
    }
    result
}
