//! A list of runnable work that any thread may push to or empty. It is intrusive, linking the
//! contexts themselves, so it is never full.

use std::ptr;

use crate::context::{Context, Runnable};
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::atomics::atomic::{AtomicPtr, AtomicUsize};

const CLOSED: *mut Context = ptr::without_provenance_mut(1);

pub(crate) struct Inbox {
    /// The newest entry, null, or [`CLOSED`].
    top: AtomicPtr<Context>,
    /// The length, for estimates of load. It is raised before a push and lowered after a removal,
    /// so it is never too low.
    len: AtomicUsize,
}

impl Inbox {
    pub(crate) fn new() -> Inbox {
        Inbox { top: AtomicPtr::new(ptr::null_mut()), len: AtomicUsize::new(0) }
    }

    /// Fails if the inbox is closed.
    pub(crate) fn push(&self, runnable: Runnable) -> Result<(), Runnable> {
        self.len.fetch_add(1, Relaxed);
        let (link, raw) = (runnable.link(), runnable.into_raw());
        let pushed = self.top.fetch_update(Release, Relaxed, |top| {
            link.store(top, Relaxed);
            (top != CLOSED).then_some(raw)
        });
        pushed.map(drop).map_err(|_| {
            self.len.fetch_sub(1, Relaxed);
            // SAFETY: H1; it never entered the list.
            unsafe { Runnable::from_raw(raw) }
        })
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.top.load(Relaxed).addr() <= CLOSED.addr()
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Appends every entry to `taken`, oldest first.
    pub(crate) fn take_all(&self, taken: &mut Vec<Runnable>) {
        self.take_all_pausing(taken, || {});
    }

    /// As [`take_all`](Self::take_all), but calls `pause` after every few entries. Each entry costs
    /// a cache miss, so the caller may have other things to attend to during a long list.
    #[inline]
    pub(crate) fn take_all_pausing(&self, taken: &mut Vec<Runnable>, pause: impl FnMut()) {
        let empty = |top: *mut Context| (top.addr() > CLOSED.addr()).then_some(ptr::null_mut());
        if let Ok(top) = self.top.fetch_update(Acquire, Relaxed, empty) {
            self.unlink(top, taken, pause);
        }
    }

    /// As [`take_all`](Self::take_all), and makes every later push fail.
    pub(crate) fn close(&self, taken: &mut Vec<Runnable>) {
        self.unlink(self.top.swap(CLOSED, AcqRel), taken, || {});
    }

    pub(crate) fn reopen(&self) {
        let _ = self.top.compare_exchange(CLOSED, ptr::null_mut(), Relaxed, Relaxed);
    }

    /// Appends the list that starts at `next`, which the caller has detached, oldest entry first.
    fn unlink(&self, mut next: *mut Context, taken: &mut Vec<Runnable>, mut pause: impl FnMut()) {
        let first = taken.len();
        while next.addr() > CLOSED.addr() {
            // SAFETY: H1; the caller removed the whole list.
            let runnable = unsafe { Runnable::from_raw(next) };
            next = runnable.link().load(Relaxed);
            taken.push(runnable);
            if (taken.len() - first).is_multiple_of(8) {
                pause();
            }
        }
        taken[first..].reverse();
        self.len.fetch_sub(taken.len() - first, Relaxed);
    }
}
