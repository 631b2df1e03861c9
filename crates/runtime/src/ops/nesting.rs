//! Offering the second half of a `join` to other workers, and counting the threads that wait in joins.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::wake;
use crate::queue::{Fork, ForkSlot};
use crate::sched::Mailbox;
use crate::worker::current::{with_runner, worker};

/// A half that other workers may steal.
pub(crate) struct Offer {
    half: NonNull<Fork>,
    /// `None` if it was made a thread at once.
    slot: Option<ForkSlot<'static>>,
}

/// # Safety
/// H3, and the caller is a thread on a runner.
#[inline]
#[allow(unsafe_code)]
pub(crate) unsafe fn offer(half: NonNull<Fork>) -> Offer {
    if let Some(worker) = worker()
        // SAFETY: H3, by the caller's promise.
        && let Some((slot, is_only)) = unsafe { worker.mailbox.forks.push(half) }
    {
        if is_only {
            // The upkeep deals with the halves that are left when the turn ends.
            worker.shared.request_upkeep();
            worker.call_for_help();
        }
        return Offer { half, slot: Some(slot) };
    }
    // SAFETY: H3, by the caller's promise.
    unsafe { make_thread(half) };
    Offer { half, slot: None }
}

/// For a caller whose worker has no room for the half, or that has no worker.
///
/// # Safety
/// As for [`offer`].
#[cold]
#[allow(unsafe_code)]
unsafe fn make_thread(half: NonNull<Fork>) {
    let mailbox = with_runner(|it| it.shared.mailbox).expect("a thread runs on a runner");
    // SAFETY: H3; nobody else has seen it.
    let thread = unsafe { mailbox.forks.make_thread(half) };
    match worker() {
        Some(mut worker) => worker.queue_half(thread),
        None => wake::post(mailbox, thread),
    }
}

impl Offer {
    /// Returns whether the half belongs to the caller again.
    #[inline]
    pub(crate) fn reclaim(self) -> bool {
        let Some(slot) = self.slot else { return false };
        // The slot is emptied before it is freed, since a spare may take the worker in between and reuse it.
        let is_callers = slot.reclaim(self.half);
        // The caller may be on another worker by now, or on none.
        if let Some(worker) = worker() {
            worker.mailbox.forks.pop();
        }
        is_callers
    }
}

/// Counts a thread as blocked in a join, until it is dropped.
pub(crate) struct Joining(Option<&'static Mailbox>);

/// Call it when the caller is about to block until other threads end.
#[inline(never)]
pub(crate) fn begin_join() -> Joining {
    Joining(worker().map(|mut worker| {
        if worker.ready.is_mixed() {
            worker.ready.confirm_nested();
        }
        worker.mailbox.joiners.fetch_add(1, Relaxed);
        worker.mailbox
    }))
}

impl Drop for Joining {
    fn drop(&mut self) {
        if let Some(mailbox) = self.0 {
            mailbox.joiners.fetch_sub(1, Relaxed);
        }
    }
}
