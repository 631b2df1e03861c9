//! Waiting for a thread's end with nothing but its id, so that one which is never joined leaks
//! nothing.
//!
//! Each context has a word for this: a generation, and flags that hold for that generation alone. A
//! waiter sets `WATCHED` under its shard's lock and an ending thread sets `ENDED`, in the same
//! word, so one of them sees the other's flag.

#[cfg(all(test, loom))]
mod models;

use std::future::poll_fn;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::task::Poll;

use arachne::internal::RawThread;
#[cfg(all(test, loom))]
use models::{RUNTIME_HAS_STOPPED, SHARDS, WAITERS, block_on, lock, word_of};
#[cfg(not(all(test, loom)))]
use real::{RUNTIME_HAS_STOPPED, SHARDS, WAITERS, block_on, lock, word_of};

pub(crate) const ENDED: u64 = 1;
const HAS_WAITERS: u64 = 2;
/// Its `JoinHandle` has been forgotten, and is there to be claimed.
pub(crate) const JOINABLE: u64 = 4;
pub(crate) const CLAIMED: u64 = 8;
/// It is a pthread, and will not report its end.
pub(crate) const PTHREAD: u64 = 16;
const FLAG_BITS: u32 = 8;

/// What a model replaces with loom's.
#[cfg(not(all(test, loom)))]
mod real {
    use std::sync::Mutex;
    use std::sync::atomic::{AtomicBool, AtomicU64};
    use std::task::Waker;

    use arachne::internal::RawThread;
    pub(super) use arachne::wait as block_on;

    pub(super) use crate::boundary::lock;

    pub(super) const SHARDS: usize = 64;

    pub(super) static WAITERS: [Mutex<Vec<(RawThread, Waker)>>; SHARDS] =
        [const { Mutex::new(Vec::new()) }; SHARDS];
    pub(super) static RUNTIME_HAS_STOPPED: AtomicBool = AtomicBool::new(false);

    #[inline(always)]
    pub(super) fn word_of(thread: RawThread) -> &'static AtomicU64 {
        thread.word()
    }
}

/// The flags that `word` holds for `thread`, or `None` if a later thread has taken it over.
#[inline(always)]
fn flags_in(word: u64, thread: RawThread) -> Option<u64> {
    let (_, generation) = thread.into_parts();
    match (word >> FLAG_BITS).cmp(&generation.into()) {
        std::cmp::Ordering::Less => Some(0),
        std::cmp::Ordering::Equal => Some(word % (1 << FLAG_BITS)),
        std::cmp::Ordering::Greater => None,
    }
}

#[inline(always)]
pub(crate) fn flags(thread: RawThread) -> Option<u64> {
    flags_in(word_of(thread).load(Acquire), thread)
}

/// Returns the flags before.
#[inline(always)]
pub(crate) fn set(thread: RawThread, flag: u64) -> Option<u64> {
    let stamp = u64::from(thread.into_parts().1) << FLAG_BITS;
    let change = |word| flags_in(word, thread).map(|flags| stamp | flags | flag);
    flags_in(word_of(thread).fetch_update(AcqRel, Acquire, change).ok()?, thread)
}

/// The calling thread has done all that a joiner may wait for.
#[inline(always)]
pub(crate) fn mark_ended() {
    let thread = RawThread::current();
    if set(thread, ENDED).is_some_and(|flags| flags & HAS_WAITERS != 0) {
        wake_waiters(thread);
    }
}

#[inline(never)]
fn wake_waiters(thread: RawThread) {
    let mut waiters = lock(&WAITERS[thread.shard(SHARDS)]);
    waiters.extract_if(.., |(awaited, _)| *awaited == thread).for_each(|(_, waker)| waker.wake());
}

/// Returns false if the runtime stopped before the thread had ended.
pub(crate) fn wait(thread: RawThread) -> bool {
    let mut is_listed = false;
    block_on(poll_fn(|cx| {
        let mut waiters = lock(&WAITERS[thread.shard(SHARDS)]);
        if set(thread, HAS_WAITERS).is_none_or(|flags| flags & ENDED != 0) {
            return Poll::Ready(true);
        } else if RUNTIME_HAS_STOPPED.load(Acquire) {
            return Poll::Ready(false);
        } else if !std::mem::replace(&mut is_listed, true) {
            waiters.push((thread, cx.waker().clone()));
        }
        thread.note_awaited();
        Poll::Pending
    }))
}

/// The runtime has stopped, so the threads that have not ended never will.
pub(crate) fn fail_all_waiters() {
    RUNTIME_HAS_STOPPED.store(true, Release);
    for shard in WAITERS.iter() {
        let waiters = std::mem::take(&mut *lock(shard));
        waiters.into_iter().for_each(|(_, waker)| waker.wake());
    }
}
