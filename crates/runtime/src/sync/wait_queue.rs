//! The FIFO queue of waiters that every primitive uses. It holds only `Waker`s, so threads and
//! tasks wait in the same way.
//!
//! A waiter is *queued* until another party *chooses* it, which unlinks and wakes it. Its node
//! stays allocated until the waiter polls or leaves. So a cancelled waiter can tell that it had
//! been chosen, and pass the lock, permit or notification on to the next waiter.

use std::sync::PoisonError;
use std::task::Waker;

use once_cell::race::OnceBox;

use crate::sys::atomics::{ModelledMutex, ModelledMutexGuard};
use crate::unwind::contain;

/// The null node index.
const NONE: u32 = u32::MAX;

/// A queue of waiters that each carry an item `T`, and the primitive's own state `S`, under one
/// lock. The lock is held for a few instructions, and never across a thread switch or a wake-up.
pub(super) struct WaitQueue<T, S = ()>(ModelledMutex<List<T, S>>);

/// The index of one waiter's node. The node stays allocated until the key is given up, in
/// [`QueueGuard::poll`] or [`QueueGuard::leave`].
pub(super) struct WaiterKey(u32);

/// A doubly linked list whose links are node indices.
struct List<T, S> {
    front: u32,
    back: u32,
    /// The head of the list of free nodes, which are linked through `next`.
    free: u32,
    state: S,
    /// Node 0, stored inline so that a queue with a single waiter touches no other memory.
    first: Node<T>,
    more: Vec<Node<T>>,
}

struct Node<T> {
    waker: Option<Waker>,
    previous: u32,
    next: u32,
    is_chosen: bool,
    /// `None` while the node is free.
    item: Option<T>,
}

impl<T> Node<T> {
    const FREE: Node<T> =
        Node { waker: None, previous: NONE, next: NONE, is_chosen: false, item: None };
}

impl<T, S> WaitQueue<T, S> {
    const_unless_modelled! {
        pub(super) fn new(state: S) -> Self {
            WaitQueue(ModelledMutex::new(List { front: NONE, back: NONE, free: 0, state, first: Node::FREE, more: Vec::new() }))
        }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> QueueGuard<'_, T, S> {
        QueueGuard {
            list: self.0.lock().unwrap_or_else(PoisonError::into_inner),
            deferred: DeferredWakes::default(),
        }
    }
}

/// A [`WaitQueue`] that is allocated on first use. This keeps a lock small enough to share a cache
/// line with the value that it protects.
pub(super) struct LazyQueue<T>(OnceBox<WaitQueue<T>>);

impl<T> LazyQueue<T> {
    #[cfg(not(all(test, loom)))]
    pub(super) const fn new() -> Self {
        LazyQueue(OnceBox::new())
    }

    /// Allocates the queue at once, because loom does not see the synchronisation in a `OnceBox`.
    #[cfg(all(test, loom))]
    pub(super) fn new() -> Self {
        LazyQueue(OnceBox::with_value(Box::new(WaitQueue::new(()))))
    }

    #[inline]
    pub(super) fn lock(&self) -> QueueGuard<'_, T, ()> {
        self.0.get_or_init(|| Box::new(WaitQueue::new(()))).lock()
    }
}

/// Waits until the queue is unlocked. C code may destroy a mutex as soon as it is free, while its
/// last holder is still inside `unlock` with the queue locked.
#[cfg(not(all(test, loom)))]
impl<T> Drop for LazyQueue<T> {
    fn drop(&mut self) {
        drop(self.0.get().map(WaitQueue::lock));
    }
}

/// A locked [`WaitQueue`]. The wake-ups requested through it happen after it is unlocked.
pub(super) struct QueueGuard<'a, T, S> {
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
            self.wake_more.take().into_iter().for_each(wake_all);
        }
    }
}

impl<T, S> QueueGuard<'_, T, S> {
    #[inline(always)]
    fn node(&mut self, index: u32) -> &mut Node<T> {
        match index {
            0 => &mut self.list.first,
            _ => &mut self.list.more[index as usize - 1],
        }
    }

    pub(super) fn state(&mut self) -> &mut S {
        &mut self.list.state
    }

    pub(super) fn is_empty(&self) -> bool {
        self.list.front == NONE
    }

    pub(super) fn is_front(&self, key: &WaiterKey) -> bool {
        self.list.front == key.0
    }

    #[inline(always)]
    fn front_index(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.list.front)
    }

    pub(super) fn front(&mut self) -> Option<&mut T> {
        let front = self.front_index()?;
        self.node(front).item.as_mut()
    }

    #[inline(always)]
    pub(super) fn push_back(&mut self, waker: &Waker, item: T) -> WaiterKey {
        self.insert(self.list.back, NONE, waker, item)
    }

    pub(super) fn push_front(&mut self, waker: &Waker, item: T) -> WaiterKey {
        self.insert(NONE, self.list.front, waker, item)
    }

    #[inline(always)]
    fn insert(&mut self, previous: u32, next: u32, waker: &Waker, item: T) -> WaiterKey {
        let node =
            Node { waker: Some(waker.clone()), previous, next, is_chosen: false, item: Some(item) };
        if self.list.free == NONE {
            self.list.more.push(Node::FREE);
            self.list.free = u32::try_from(self.list.more.len()).expect("fewer than 2^32 waiters");
        }
        let index = self.list.free;
        self.list.free = std::mem::replace(self.node(index), node).next;
        self.link(previous, index);
        self.link(index, next);
        WaiterKey(index)
    }

    /// Makes two nodes adjacent. `NONE` stands for the corresponding end of the list.
    #[inline(always)]
    fn link(&mut self, previous: u32, next: u32) {
        *(if previous == NONE { &mut self.list.front } else { &mut self.node(previous).next }) =
            next;
        *(if next == NONE { &mut self.list.back } else { &mut self.node(next).previous }) =
            previous;
    }

    /// Wakes the first waiter, and leaves it at the front of the queue.
    #[inline(always)]
    pub(super) fn wake_front(&mut self) {
        if !self.is_empty() {
            match (self.node(self.list.front).waker.take(), &self.deferred.wake) {
                (waker, None) => self.deferred.wake = waker,
                (waker, Some(_)) => self.deferred.wake_more.get_or_insert_default().extend(waker),
            }
        }
    }

    /// Unlinks the first waiter, marks it as chosen and wakes it. Returns its item, which the
    /// caller may read or change before the waiter sees it.
    #[inline(always)]
    pub(super) fn choose_front(&mut self) -> Option<&mut T> {
        let front = self.front_index()?;
        self.wake_front();
        let next = self.node(front).next;
        self.link(NONE, next);
        self.node(front).is_chosen = true;
        self.node(front).item.as_mut()
    }

    pub(super) fn choose_all(&mut self) {
        while self.choose_front().is_some() {}
    }

    /// If the waiter has been chosen, frees its node, clears `key` and returns its item. Otherwise
    /// stores `waker` for the next wake-up.
    #[inline(always)]
    pub(super) fn poll(&mut self, key: &mut Option<WaiterKey>, waker: &Waker) -> Option<T> {
        let node = self.node(key.as_ref().expect("it is waiting").0);
        if node.is_chosen {
            return key.take().map(|key| self.leave(key).0);
        }
        if !node.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
            self.deferred.discard = node.waker.replace(waker.clone());
        }
        None
    }

    /// Removes a waiter and frees its node. Returns its item, and whether it had been chosen.
    #[inline(always)]
    pub(super) fn leave(&mut self, WaiterKey(index): WaiterKey) -> (T, bool) {
        let vacancy = Node { next: std::mem::replace(&mut self.list.free, index), ..Node::FREE };
        let Node { waker, previous, next, is_chosen, item } =
            std::mem::replace(self.node(index), vacancy);
        if !is_chosen {
            self.link(previous, next);
        }
        self.deferred.discard = waker;
        (item.expect("a key's node is in use"), is_chosen)
    }
}

impl<S> QueueGuard<'_, (), S> {
    /// Adds the waiter to the back of the queue, or updates its waker if it is already queued. This
    /// is only for queues that use [`wake_front`](Self::wake_front) and never choose a waiter.
    pub(super) fn register(&mut self, key: &mut Option<WaiterKey>, waker: &Waker) {
        match key {
            Some(_) => _ = self.poll(key, waker),
            None => *key = Some(self.push_back(waker, ())),
        }
    }
}
