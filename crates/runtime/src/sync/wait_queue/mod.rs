//! The FIFO queue of waiters that every primitive uses. It holds only `Waker`s, so threads and
//! tasks wait in the same way.
//!
//! A waiter is *queued* until another party *chooses* it, which unlinks and wakes it. Its node
//! stays allocated until the waiter polls or leaves. So a cancelled waiter can tell that it had
//! been chosen, and pass the lock, permit or notification on to the next waiter.

mod watchdog;

use std::sync::PoisonError;
use std::task::Waker;

use once_cell::race::OnceBox;
pub(crate) use watchdog::{WatchedGuard, WatchedQueue};

use crate::paged_slab::PagedSlab;
use crate::sys::atomics::{ModelledMutex, ModelledMutexGuard};
use crate::unwind::contain;

/// The null node index.
const NONE: u32 = u32::MAX;
/// The index of [`List::first`].
const INLINE: u32 = NONE - 1;

/// A queue of waiters that each carry an item `T`, and the primitive's own state `S`, under one
/// lock. The lock is held for a few instructions, and never across a thread switch or a wake-up.
pub(crate) struct WaitQueue<T, S = ()>(ModelledMutex<List<T, S>>);

/// The index of one waiter's node. The node stays allocated until the key is given up, in
/// [`QueueGuard::poll`] or [`QueueGuard::leave`].
pub(crate) struct WaiterKey(u32);

/// What a waiter learns when it polls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Waiting,
    Chosen,
    /// It is still queued, but the [`watchdog`] has woken it in place of waiters that are overdue.
    Backup,
}

/// A doubly linked list whose links are node indices.
struct List<T, S> {
    front: u32,
    back: u32,
    /// The chosen waiters that have not left, apart from those that are overdue.
    expected: u32,
    /// Goes up each time that the expected waiters are declared overdue.
    epoch: u32,
    /// Goes up each time that a woken waiter polls or leaves.
    returns: u32,
    /// Waiters have been declared overdue, and no backup has returned since.
    is_stalled: bool,
    state: S,
    /// One node is stored inline, so that a queue with a single waiter touches no other memory.
    first: Option<Node<T>>,
    more: Option<Box<PagedSlab<Node<T>>>>,
}

struct Node<T> {
    /// `None` from a wake-up until the next poll.
    waker: Option<Waker>,
    previous: u32,
    next: u32,
    /// The epoch in which it was chosen, or `None` while it is queued.
    chosen_in: Option<u32>,
    is_backup: bool,
    item: T,
}

impl<T, S> WaitQueue<T, S> {
    const_unless_modelled! {
        pub(crate) fn new(state: S) -> Self {
            WaitQueue(ModelledMutex::new(List {
                front: NONE,
                back: NONE,
                expected: 0,
                epoch: 0,
                returns: 0,
                is_stalled: false,
                state,
                first: None,
                more: None,
            }))
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> QueueGuard<'_, T, S> {
        QueueGuard {
            list: self.0.lock().unwrap_or_else(PoisonError::into_inner),
            deferred: DeferredWakes::default(),
        }
    }
}

/// A queue that is allocated on first use. This keeps a lock to one pointer, and so small enough to
/// share a cache line with the value that it protects.
pub(super) struct Lazy<Q>(OnceBox<Q>);

impl<Q: Default> Lazy<Q> {
    #[cfg(not(all(test, loom)))]
    pub(super) const fn new() -> Self {
        Lazy(OnceBox::new())
    }

    /// Allocates the queue at once, because loom does not see the synchronisation in a `OnceBox`.
    #[cfg(all(test, loom))]
    pub(super) fn new() -> Self {
        Lazy(OnceBox::with_value(Box::default()))
    }

    #[inline]
    fn force(&self) -> &Q {
        self.0.get_or_init(Box::default)
    }
}

impl<T, S: Default> Default for WaitQueue<T, S> {
    fn default() -> Self {
        WaitQueue::new(S::default())
    }
}

/// A [`WaitQueue`] that is allocated on first use.
pub(super) struct LazyQueue<T>(Lazy<WaitQueue<T>>);

impl<T> LazyQueue<T> {
    const_unless_modelled! {
        pub(super) fn new() -> Self {
            LazyQueue(Lazy::new())
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> QueueGuard<'_, T, ()> {
        self.0.force().lock()
    }
}

/// Waits until the queue is unlocked. C code may destroy a condition variable as soon as its waiters
/// have woken, while the notifier still has the queue locked.
#[cfg(not(all(test, loom)))]
impl<T> Drop for LazyQueue<T> {
    fn drop(&mut self) {
        drop(self.0.0.get().map(WaitQueue::lock));
    }
}

/// A locked [`WaitQueue`]. The wake-ups requested through it happen after it is unlocked.
pub(crate) struct QueueGuard<'a, T, S> {
    list: ModelledMutexGuard<'a, List<T, S>>,
    /// Declared after `list` so that it is dropped after the unlock. Wakers are user code, and must
    /// not run under the lock.
    deferred: DeferredWakes,
}

/// Wakers to call or drop once the queue is unlocked.
#[derive(Default)]
struct DeferredWakes {
    wake: Option<Waker>,
    /// Any wakers after the first. It is usually `None`, which leaves no `Vec` to drop.
    wake_more: Option<Vec<Waker>>,
    /// A waker that is no longer needed, to be dropped without being woken.
    discard: Option<Waker>,
}

#[inline(never)]
fn wake_all(wakers: Vec<Waker>) {
    wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
}

impl Drop for DeferredWakes {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(first) = self.wake.take() {
            contain(|| first.wake());
            if let Some(wakers) = self.wake_more.take() {
                wake_all(wakers);
            }
        }
    }
}

impl<T, S> List<T, S> {
    #[inline(always)]
    fn node(&mut self, index: u32) -> &mut Node<T> {
        let node = match index {
            INLINE => self.first.as_mut(),
            _ => self.more.as_mut().and_then(|more| more.get_mut(index as usize)),
        };
        node.expect("the index is that of a node")
    }

    /// Makes two nodes adjacent. `NONE` stands for the corresponding end of the list.
    #[inline(always)]
    fn link(&mut self, previous: u32, next: u32) {
        *(if previous == NONE { &mut self.front } else { &mut self.node(previous).next }) = next;
        *(if next == NONE { &mut self.back } else { &mut self.node(next).previous }) = previous;
    }

    #[inline(always)]
    fn link_between(&mut self, previous: u32, index: u32, next: u32) {
        self.link(previous, index);
        self.link(index, next);
    }

    /// Records that a waiter that was chosen in `epoch` is no longer on its way.
    #[inline(always)]
    fn note_return(&mut self, epoch: u32) {
        self.expected -= u32::from(epoch == self.epoch);
        self.returns = self.returns.wrapping_add(1);
    }
}

impl<T, S> QueueGuard<'_, T, S> {
    pub(crate) fn state(&mut self) -> &mut S {
        &mut self.list.state
    }

    /// Whether no waiter is queued. There may still be chosen ones.
    pub(crate) fn is_empty(&self) -> bool {
        self.list.front == NONE
    }

    /// Whether there are any waiters, queued or chosen.
    pub(crate) fn has_waiters(&self) -> bool {
        self.list.first.is_some() || self.list.more.as_ref().is_some_and(|more| more.len() > 0)
    }

    /// The number of waiters, both queued and chosen.
    pub(crate) fn len(&self) -> usize {
        usize::from(self.list.first.is_some()) + self.list.more.as_ref().map_or(0, |it| it.len())
    }

    /// The number of queued waiters, in a queue that has no watchdog.
    pub(crate) fn queued(&self) -> usize {
        self.len() - self.expected()
    }

    /// The number of chosen waiters that have not left and are not overdue.
    pub(crate) fn expected(&self) -> usize {
        self.list.expected as usize
    }

    pub(crate) fn item(&mut self, key: &WaiterKey) -> &mut T {
        &mut self.list.node(key.0).item
    }

    pub(crate) fn front(&mut self) -> Option<&mut T> {
        let front = self.list.front;
        (front != NONE).then(|| &mut self.list.node(front).item)
    }

    #[inline(always)]
    pub(crate) fn push_back(&mut self, waker: &Waker, item: T) -> WaiterKey {
        self.insert(self.list.back, NONE, waker, item)
    }

    pub(crate) fn push_front(&mut self, waker: &Waker, item: T) -> WaiterKey {
        self.insert(NONE, self.list.front, waker, item)
    }

    #[inline(always)]
    fn insert(&mut self, previous: u32, next: u32, waker: &Waker, item: T) -> WaiterKey {
        let waker = Some(waker.clone());
        let node = Node { waker, previous, next, chosen_in: None, is_backup: false, item };
        let index = if self.list.first.is_none() {
            self.list.first = Some(node);
            INLINE
        } else {
            let more = self.list.more.get_or_insert_with(|| Box::new(PagedSlab::new()));
            u32::try_from(more.insert(node)).expect("fewer than 2^32 waiters")
        };
        self.list.link_between(previous, index, next);
        WaiterKey(index)
    }

    #[inline(always)]
    fn wake(&mut self, index: u32) {
        match (self.list.node(index).waker.take(), &self.deferred.wake) {
            (waker, None) => self.deferred.wake = waker,
            (waker, Some(_)) => self.deferred.wake_more.get_or_insert_default().extend(waker),
        }
    }

    /// Wakes the first waiter, and leaves it at the front of the queue.
    #[inline(always)]
    pub(crate) fn wake_front(&mut self) {
        if !self.is_empty() {
            self.wake(self.list.front);
        }
    }

    /// Unlinks the first waiter, marks it as chosen and wakes it. Returns its item, which the
    /// caller may read or change before the waiter sees it.
    #[inline(always)]
    pub(crate) fn choose_front(&mut self) -> Option<&mut T> {
        let front = Some(self.list.front).filter(|&front| front != NONE)?;
        self.wake(front);
        let (epoch, next) = (self.list.epoch, self.list.node(front).next);
        self.list.link(NONE, next);
        self.list.expected += 1;
        let node = self.list.node(front);
        node.chosen_in = Some(epoch);
        Some(&mut node.item)
    }

    pub(crate) fn choose_all(&mut self) {
        while self.choose_front().is_some() {}
    }

    /// Returns the waiter's status. Unless it is chosen, this stores `waker` for the next wake-up.
    #[inline(always)]
    pub(crate) fn check(&mut self, key: &WaiterKey, waker: &Waker) -> Status {
        let node = self.list.node(key.0);
        if node.chosen_in.is_some() {
            return Status::Chosen;
        }
        if !node.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
            self.deferred.discard = node.waker.replace(waker.clone());
        }
        if !std::mem::take(&mut node.is_backup) {
            return Status::Waiting;
        }
        self.list.is_stalled = false;
        self.list.returns = self.list.returns.wrapping_add(1);
        Status::Backup
    }

    /// If the waiter has been chosen, frees its node, clears `key` and returns its item. Otherwise
    /// stores `waker` for the next wake-up.
    #[inline(always)]
    pub(crate) fn poll(&mut self, key: &mut Option<WaiterKey>, waker: &Waker) -> Option<T> {
        let is_chosen = |key: &mut WaiterKey| self.check(key, waker) == Status::Chosen;
        key.take_if(is_chosen).map(|key| self.leave(key).0)
    }

    /// If the waiter has been chosen, puts it back at the front of the queue. It has no waker there
    /// until its next [`check`](Self::check).
    pub(crate) fn requeue(&mut self, key: &WaiterKey) {
        if let Some(epoch) = self.list.node(key.0).chosen_in.take() {
            self.list.note_return(epoch);
            let front = self.list.front;
            self.list.link_between(NONE, key.0, front);
        }
    }

    /// Removes a waiter and frees its node. Returns its item, and whether it had been chosen.
    #[inline(always)]
    pub(crate) fn leave(&mut self, WaiterKey(index): WaiterKey) -> (T, bool) {
        let node = match index {
            INLINE => self.list.first.take(),
            _ => self.list.more.as_mut().map(|more| more.remove(index as usize)),
        };
        let Node { waker, previous, next, chosen_in, item, .. } = node.expect("a key has a node");
        match chosen_in {
            Some(epoch) => self.list.note_return(epoch),
            None => self.list.link(previous, next),
        }
        self.deferred.discard = waker;
        (item, chosen_in.is_some())
    }

    /// The items of the chosen waiters that are overdue. This visits every node.
    pub(crate) fn overdue_items(&mut self) -> impl Iterator<Item = &mut T> {
        let List { first, more, epoch, .. } = &mut *self.list;
        let nodes = first.iter_mut().chain(more.iter_mut().flat_map(|more| more.values_mut()));
        nodes
            .filter(|node| node.chosen_in.is_some_and(|it| it != *epoch))
            .map(|node| &mut node.item)
    }
}

/// For the [`watchdog`].
impl<T, S> QueueGuard<'_, T, S> {
    fn returns(&self) -> u32 {
        self.list.returns
    }

    fn is_stalled(&self) -> bool {
        self.list.is_stalled
    }

    /// The index and waker of each queued waiter that has not been woken, in order.
    fn sleepers(&self) -> impl Iterator<Item = (u32, &Waker)> {
        let node = |index| match index {
            NONE => None,
            INLINE => Some((index, self.list.first.as_ref()?)),
            _ => Some((index, self.list.more.as_ref()?.get(index as usize)?)),
        };
        std::iter::successors(node(self.list.front), move |(_, last)| node(last.next))
            .filter_map(|(index, node)| Some((index, node.waker.as_ref()?)))
    }

    /// Declares every chosen waiter overdue, and wakes the queued one at `index`.
    fn wake_as_backup(&mut self, index: u32) {
        (self.list.expected, self.list.epoch) = (0, self.list.epoch.wrapping_add(1));
        self.list.is_stalled = true;
        self.list.node(index).is_backup = true;
        self.wake(index);
    }
}

impl<S> QueueGuard<'_, (), S> {
    /// Adds the waiter to the back of the queue, or updates its waker if it is already queued. This
    /// is only for queues that use [`wake_front`](Self::wake_front) and never choose a waiter.
    pub(super) fn register(&mut self, key: &mut Option<WaiterKey>, waker: &Waker) {
        match key {
            Some(key) => _ = self.check(key, waker),
            None => *key = Some(self.push_back(waker, ())),
        }
    }
}
