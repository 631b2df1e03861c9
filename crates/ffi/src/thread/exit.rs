//! Waits for a thread to exit, given only its id. Nothing is allocated for the thread, so one that
//! is never joined leaks nothing.
//!
//! Each context has one word for this. It holds a generation, and flags that apply only to the
//! thread of that generation. A waiter locks its shard of `WAITERS`, sets `HAS_WAITERS` and adds
//! itself. An exiting thread sets `ENDED`. Both update the same word atomically, so either the
//! waiter sees `ENDED`, or the thread sees `HAS_WAITERS` and wakes it.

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
/// The thread's `JoinHandle` was forgotten at the spawn, so one join or detach may rebuild it.
pub(crate) const JOINABLE: u64 = 4;
/// A join or detach has taken the `JoinHandle`.
pub(crate) const CLAIMED: u64 = 8;
/// The id belongs to a plain pthread, which will never set `ENDED`.
pub(crate) const PTHREAD: u64 = 16;
const FLAG_BITS: u32 = 8;

/// The statics and primitives that the loom models replace with their own.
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

/// The flags that `word` holds for `thread`. A word from an earlier generation has none yet. `None`
/// if a later thread has reused the context, which means that `thread` has ended.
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

/// Sets `flag` for `thread`, and returns the previous flags. `None`, with nothing set, if a later
/// thread has reused the context.
#[inline(always)]
pub(crate) fn set(thread: RawThread, flag: u64) -> Option<u64> {
    let stamp = u64::from(thread.into_parts().1) << FLAG_BITS;
    let change = |word| flags_in(word, thread).map(|flags| stamp | flags | flag);
    flags_in(word_of(thread).fetch_update(AcqRel, Acquire, change).ok()?, thread)
}

/// Gives back the `JoinHandle` of a thread, which keeps its context from being reused meanwhile.
pub(crate) fn unclaim(thread: RawThread) {
    word_of(thread).fetch_and(!CLAIMED, Release);
}

/// Marks the calling thread as ended, and wakes its waiters. It is the last thing that the thread
/// does.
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

/// Blocks until `thread` has ended. Returns false if the runtime stopped first.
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

/// Makes every current and future wait for an unfinished thread return false. Called once the
/// runtime has stopped, when such threads will never end.
pub(crate) fn fail_all_waiters() {
    RUNTIME_HAS_STOPPED.store(true, Release);
    for shard in WAITERS.iter() {
        let waiters = std::mem::take(&mut *lock(shard));
        waiters.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

pub(crate) fn lock_for_fork() -> impl Sized {
    WAITERS.each_ref().map(lock)
}

/// Forgets the parent's waiters in a forked child, which may start a runtime of its own.
pub(crate) fn forget_inherited() {
    RUNTIME_HAS_STOPPED.store(false, Release);
    WAITERS.iter().for_each(|shard| std::mem::forget(std::mem::take(&mut *lock(shard))));
}
