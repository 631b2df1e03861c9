//! Serving shards whose runtime has shut down.
//!
//! A caller then runs its own request. If that closure sends another, and so on, the calls must
//! neither nest without limit nor go on for ever. So the outermost call on each kernel thread serves
//! the shards that inner calls have sent to, one after another. A closure cannot switch threads, so
//! a plain thread-local can hold that list.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::task::Waker;

/// How many sends may follow from one outside call. Later ones are dropped.
const MAX_INNER_SENDS: usize = 100_000;

#[derive(Default)]
struct Serving {
    /// Waking one of these serves its shard.
    pending: VecDeque<Waker>,
    inner_sends: usize,
}

thread_local! {
    static SERVING: RefCell<Option<Serving>> = const { RefCell::new(None) };
}

fn with_serving<R>(access: impl FnOnce(&mut Serving) -> R) -> Option<R> {
    SERVING.try_with(|serving| serving.borrow_mut().as_mut().map(access)).ok().flatten()
}

/// Counts a send to an orphaned shard, and returns whether it may go ahead.
#[cold]
pub(super) fn admit_send() -> bool {
    let sends = with_serving(|serving| {
        serving.inner_sends += 1;
        serving.inner_sends
    });
    if sends == Some(MAX_INNER_SENDS + 1) {
        tracing::warn!(
            "after shutdown, delegated closures sent {MAX_INNER_SENDS} more; the rest are dropped"
        );
    }
    sends.is_none_or(|sends| sends <= MAX_INNER_SENDS)
}

/// Wakes `shard`, which serves it: at once, or else when the serving that is in progress ends.
#[cold]
pub(super) fn serve(shard: &Waker) {
    if with_serving(|serving| serving.pending.push_back(shard.clone())).is_some() {
        return;
    }
    let _ = SERVING.try_with(|serving| serving.replace(Some(Serving::default())));
    shard.wake_by_ref();
    while let Some(next) = with_serving(|serving| serving.pending.pop_front()).flatten() {
        next.wake();
    }
    let _ = SERVING.try_with(RefCell::take);
}
