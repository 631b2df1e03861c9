//! Makes work whose locks and channels are always ready give its neighbours a turn.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::context::current;
use crate::sys::atomics::MODELLED;

/// Calls that could have waited, in one turn, before one of them yields.
const CALLS_PER_TURN: usize = 128;

/// Counts a call. Returns true, and starts afresh, if the caller should yield first.
#[inline(always)]
pub(crate) fn is_spent() -> bool {
    !MODELLED && current::count_call(CALLS_PER_TURN)
}

/// Counts a call that a future makes, and is pending once if the budget is spent.
#[inline(always)]
pub(crate) fn consume() -> ConsumeBudget {
    ConsumeBudget { is_paid: false }
}

pub(crate) struct ConsumeBudget {
    is_paid: bool,
}

impl Future for ConsumeBudget {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        // A kernel thread has no neighbours, and may be polling under some other executor.
        if std::mem::replace(&mut self.is_paid, true)
            || !is_spent()
            || current::get().is_kernel_thread()
        {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
