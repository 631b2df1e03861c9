//! The cooperative budget, as in tokio. Work whose locks, channels or sockets are always ready never
//! has to wait, so after enough such calls it is made to yield to the other work on its worker.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::context::current;
use crate::sys::atomics::MODELLED;

/// How many calls that could have waited a turn may make before one of them yields.
const CALLS_PER_TURN: usize = 128;

/// Counts a call. Returns true, and resets the count, if the caller should yield before making it.
#[inline(always)]
pub(crate) fn is_spent() -> bool {
    !MODELLED && current::count_call(CALLS_PER_TURN)
}

/// Counts a call that a future makes, and is pending once if the budget is spent.
#[inline(always)]
pub(crate) fn consume() -> ConsumeBudget {
    ConsumeBudget { is_counted: false }
}

pub(crate) struct ConsumeBudget {
    is_counted: bool,
}

impl Future for ConsumeBudget {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        // A plain OS thread holds up no other work, and may be polling under another executor.
        if std::mem::replace(&mut self.is_counted, true)
            || !is_spent()
            || current::get().is_kernel_thread()
        {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
