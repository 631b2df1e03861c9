//! A reusable barrier for threads and tasks.

use std::future::poll_fn;
use std::task::{Poll, Waker};

use super::wait_queue::{WaitQueue, WaiterKey};
use crate::context::Awaited;
use crate::ops::budget;
use crate::ops::wait::BlockingScope;

/// Makes threads and tasks wait until a set number of them have arrived. It then resets for the
/// next group.
pub struct Barrier {
    parties: usize,
    /// The queue's state is the number of waiters in it.
    waiters: WaitQueue<(), usize>,
}

/// The result of a wait at a [`Barrier`], which marks one member of each group as its leader.
#[derive(Clone, Copy, Debug)]
pub struct BarrierWaitResult(bool);

impl BarrierWaitResult {
    /// True for the last to arrive.
    pub fn is_leader(&self) -> bool {
        self.0
    }
}

impl Barrier {
    const_unless_modelled! {
        /// Creates a barrier for groups of `parties`. Zero acts as one.
        pub fn new(parties: usize) -> Barrier {
            Barrier { parties, waiters: WaitQueue::new(0) }
        }
    }

    /// Blocks until the group is complete.
    #[track_caller]
    pub fn wait(&self) -> BarrierWaitResult {
        let (blocking, mut arrival) = (BlockingScope::enter("wait"), Arrival(self, None));
        blocking.until_ready(|waker| arrival.poll(waker))
    }

    /// [`wait`](Self::wait) as a future. If it is dropped early, it does not count as having
    /// arrived.
    pub async fn wait_async(&self) -> BarrierWaitResult {
        budget::consume().await;
        let mut arrival = Arrival(self, None);
        poll_fn(|cx| arrival.poll(cx.waker())).await
    }
}

/// One party's wait. Dropping it before the group is complete takes the party out of the count.
struct Arrival<'a>(&'a Barrier, Option<WaiterKey>);

impl Arrival<'_> {
    fn poll(&mut self, waker: &Waker) -> Poll<BarrierWaitResult> {
        let Arrival(barrier, key) = self;
        let mut waiters = barrier.waiters.lock();
        if key.is_some() {
            return waiters.poll(key, waker).map_or_else(
                || Awaited::Barrier.pending(*barrier),
                |()| Poll::Ready(BarrierWaitResult(false)),
            );
        }
        if *waiters.state() + 1 < barrier.parties {
            *key = Some(waiters.push_back(waker, ()));
            *waiters.state() += 1;
            return Awaited::Barrier.pending(*barrier);
        }
        *waiters.state() = 0;
        waiters.choose_all();
        Poll::Ready(BarrierWaitResult(true))
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.1.take() {
            let mut waiters = self.0.waiters.lock();
            let ((), has_passed) = waiters.leave(key);
            *waiters.state() -= usize::from(!has_passed);
        }
    }
}

debug_as!(Barrier, |it| parties = it.parties);
