//! A value that one thread borrows with plain loads and stores, and that another can take away.
//!
//! **The race.** The owner sets `is_borrowed` and then reads the pointer. A taker clears the pointer and
//! then reads `is_borrowed`. With a fence between each write and read, at least one of them sees the
//! other's write. The taker pays for both fences: `membarrier` makes every running thread of the process
//! execute one. Where the kernel refuses that call, the owner makes its own.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::compiler_fence;

use super::atomics::MODELLED;
use super::atomics::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomics::atomic::{AtomicBool, AtomicPtr, fence};

/// Set in the pointer if the owner must fence. It is the sign bit, so that one comparison tests for it and
/// for null.
const FENCED: usize = 1 << (usize::BITS - 1);

/// Which side orders a borrow against a taking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Barrier {
    Taker,
    Owner,
}

impl Barrier {
    /// Registers the process for `membarrier`, if the kernel allows that.
    pub(crate) fn of_process() -> Barrier {
        let is_allowed = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
        if is_allowed { Barrier::Taker } else { Barrier::Owner }
    }
}

/// Dropping it leaks its value.
pub(crate) struct Biased<T> {
    is_borrowed: AtomicBool,
    value: AtomicPtr<T>,
    owns: PhantomData<Box<T>>,
}

// SAFETY: K7; one thread at a time has the value.
unsafe impl<T: Send> Sync for Biased<T> {}

pub(crate) struct Borrow<'a, T> {
    is_borrowed: &'a AtomicBool,
    value: NonNull<T>,
}

impl<T> Biased<T> {
    pub(crate) fn empty() -> Biased<T> {
        let value = AtomicPtr::new(ptr::null_mut());
        Biased { is_borrowed: AtomicBool::new(false), value, owns: PhantomData }
    }

    /// Returns `None` if the value is borrowed already, has been taken, or is being tried for.
    ///
    /// # Safety
    /// K7: the caller is the owner.
    #[inline(always)]
    pub(crate) unsafe fn borrow(&self) -> Option<Borrow<'_, T>> {
        if self.is_borrowed.load(Relaxed) {
            return None;
        }
        self.is_borrowed.store(true, Relaxed);
        // loom has no `membarrier`, so a model fences wherever that call could interrupt.
        if MODELLED {
            fence(SeqCst)
        } else {
            compiler_fence(SeqCst)
        }
        let value = self.value.load(Acquire);
        let value = match NonNull::new(value) {
            Some(value) if value.addr().get() as isize > 0 => value,
            _ => self.borrow_with_fence()?,
        };
        Some(Borrow { is_borrowed: &self.is_borrowed, value })
    }

    #[cold]
    #[inline(never)]
    fn borrow_with_fence(&self) -> Option<NonNull<T>> {
        fence(SeqCst);
        let value = NonNull::new(self.value.load(Acquire).map_addr(|at| at & !FENCED));
        if value.is_none() {
            self.is_borrowed.store(false, Release);
        }
        value
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.value.load(Relaxed).is_null()
    }

    /// Fills an empty cell. Callers of this and of [`take`](Self::take) must share a lock, or a value may leak.
    pub(crate) fn put(&self, value: Box<T>, barrier: Barrier) {
        let tag = if barrier == Barrier::Owner { FENCED } else { 0 };
        self.value.store(Box::into_raw(value).map_addr(|at| at | tag), Release);
    }

    /// Takes the value, unless it is borrowed.
    ///
    /// A filter may have come to forbid `membarrier`. It then falls back on `has_switched`, which says whether
    /// the owner is asleep in the kernel, and so has passed a fence.
    pub(crate) fn take(&self, has_switched: impl FnOnce() -> bool) -> Option<Box<T>> {
        self.take_after(|| membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) || has_switched())
    }

    /// As [`take`](Self::take), for the owner, which needs no fence.
    pub(crate) fn take_own(&self) -> Option<Box<T>> {
        self.take_after(|| true)
    }

    fn take_after(&self, fence_owner: impl FnOnce() -> bool) -> Option<Box<T>> {
        if self.is_borrowed.load(Relaxed) {
            return None;
        }
        let tagged = NonNull::new(self.value.swap(ptr::null_mut(), Acquire))?.as_ptr();
        fence(SeqCst);
        let is_ordered = MODELLED || tagged.addr() & FENCED != 0 || fence_owner();
        if !is_ordered || self.is_borrowed.load(Acquire) {
            self.value.store(tagged, Release);
            return None;
        }
        // SAFETY: K7; it came from `put`, no borrow is in progress, and any later one finds null.
        Some(unsafe { Box::from_raw(tagged.map_addr(|at| at & !FENCED)) })
    }
}

impl<T> Deref for Borrow<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: K7.
        unsafe { self.value.as_ref() }
    }
}

impl<T> DerefMut for Borrow<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: K7.
        unsafe { self.value.as_mut() }
    }
}

impl<T> Drop for Borrow<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.is_borrowed.store(false, Release);
    }
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: K1; the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

#[cfg(all(test, loom))]
mod models {
    use std::sync::Arc;

    use loom::cell::Cell;

    use super::*;

    /// Returns how many of two borrows succeeded. loom checks that no two accesses to the cell race.
    fn count_twice(cell: &Biased<Cell<u32>>) -> u32 {
        // SAFETY: K7; one thread of the model borrows from each cell.
        let borrows = (0..2).filter_map(|_| unsafe { cell.borrow() });
        borrows.map(|count| count.set(count.get() + 1)).count() as u32
    }

    #[test]
    fn a_value_passes_between_two_owners_with_every_write_and_no_race() {
        for barrier in [Barrier::Taker, Barrier::Owner] {
            let mut model = loom::model::Builder::new();
            model.preemption_bound = Some(4);
            model.check(move || {
                let cells = Arc::new([Biased::empty(), Biased::empty()]);
                cells[0].put(Box::new(Cell::new(0)), barrier);
                let owners = [0, 1].map(|at| {
                    let cells = Arc::clone(&cells);
                    loom::thread::spawn(move || count_twice(&cells[at]))
                });
                for (from, to) in [(0, 1), (1, 0)] {
                    if let Some(count) = cells[from].take(|| false) {
                        count.set(count.get() + 100);
                        cells[to].put(count, barrier);
                    }
                }
                let borrows: u32 = owners.into_iter().map(|it| it.join().unwrap()).sum();
                let left: Vec<_> = cells.iter().filter_map(|cell| cell.take(|| false)).collect();
                assert!(left.len() == 1 && left[0].get() % 100 == borrows);
            });
        }
    }
}
