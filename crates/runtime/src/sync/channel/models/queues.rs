//! Replacements for crossbeam's queues, whose atomics loom does not see. They make no fence and may
//! report a stale length, so a model passes only if the channel's own fences are enough.

use std::collections::VecDeque;
use std::sync::Mutex;

use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::atomics::lock;

pub(crate) struct ArrayQueue<T> {
    capacity: usize,
    len: AtomicUsize,
    /// loom switches threads only before its own operations, and this mutex is std's. So the items
    /// change atomically with `len`.
    items: Mutex<VecDeque<T>>,
}

impl<T> ArrayQueue<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        ArrayQueue { capacity, len: AtomicUsize::new(0), items: Mutex::default() }
    }

    pub(crate) fn push(&self, item: T) -> Result<(), T> {
        let grow = |len| (len < self.capacity).then_some(len + 1);
        if self.len.fetch_update(Release, Relaxed, grow).is_err() {
            return Err(item);
        }
        lock(&self.items).push_back(item);
        Ok(())
    }

    pub(crate) fn pop(&self) -> Option<T> {
        self.len.fetch_update(Acquire, Relaxed, |len| len.checked_sub(1)).ok()?;
        lock(&self.items).pop_front()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

pub(crate) struct SegQueue<T>(ArrayQueue<T>);

impl<T> SegQueue<T> {
    pub(crate) fn new() -> Self {
        SegQueue(ArrayQueue::new(usize::MAX))
    }

    pub(crate) fn push(&self, item: T) {
        assert!(self.0.push(item).is_ok());
    }

    pub(crate) fn pop(&self) -> Option<T> {
        self.0.pop()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}
