//! Telling what this process made from what it inherited through `fork`.
//!
//! A child has only the thread that forked. The other threads may have held any lock, and the child
//! shares their epoll sets with its parent. So a child must never use, or even drop, its copy of a
//! structure that those threads used.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};

use crossbeam_utils::CachePadded;
use once_cell::race::OnceBox;

/// How many forks lie between the first process to use this module and this one.
/// Hot paths read it, so it must not share a cache line with a static that changes.
static DEPTH: CachePadded<AtomicU16> = CachePadded::new(AtomicU16::new(0));

/// The process that made something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u16);

impl Process {
    pub(crate) fn current() -> Process {
        static COUNT_FORKS: ChildHook = ChildHook::new(count_fork);
        extern "C" fn count_fork() {
            DEPTH.fetch_add(1, Relaxed);
        }
        COUNT_FORKS.install();
        Process(DEPTH.load(Relaxed))
    }

    /// Whether the caller is in a child of this process.
    #[inline]
    pub(crate) fn is_ancestor(self) -> bool {
        self.0 != DEPTH.load(Relaxed)
    }
}

/// Whether anything can have been inherited. It saves a look at the [`Process`] of a cold object.
#[inline]
pub(crate) fn has_forked() -> bool {
    DEPTH.load(Relaxed) != 0
}

/// A function that runs in the child of every `fork`, on the thread that forked. It may do only what
/// is async-signal-safe.
pub(crate) struct ChildHook {
    function: extern "C" fn(),
    is_installed: AtomicBool,
}

impl ChildHook {
    pub(crate) const fn new(function: extern "C" fn()) -> ChildHook {
        ChildHook { function, is_installed: AtomicBool::new(false) }
    }

    /// Only the first call has an effect.
    #[inline]
    pub(crate) fn install(&self) {
        if !self.is_installed.load(Relaxed) && !self.is_installed.swap(true, Relaxed) {
            // SAFETY: K1; the function is static, and takes no arguments.
            unsafe { libc::pthread_atfork(None, None, Some(self.function)) };
        }
    }
}

/// A value that is made on first use, and made afresh in a forked child. An inherited value is
/// leaked.
pub struct PerProcess<T>(OnceBox<Made<T>>);

struct Made<T> {
    by: Process,
    /// `None` only during the drop.
    value: Option<T>,
    /// The value for the descendants of that process.
    next: PerProcess<T>,
}

impl<T> PerProcess<T> {
    /// It allocates nothing until it is used.
    pub const fn new() -> PerProcess<T> {
        PerProcess(OnceBox::new())
    }

    /// This process's value, if it has made one.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        let mut made = self.0.get()?;
        while made.by.is_ancestor() {
            made = made.next.0.get()?;
        }
        made.value.as_ref()
    }

    /// If several threads race to make the value, each may call `init`, and one result is kept.
    #[inline]
    pub fn get_or_init(&self, init: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| self.init(init()))
    }

    #[cold]
    fn init(&self, value: T) -> &T {
        let mut last = self;
        while let Some(inherited) = last.0.get().filter(|made| made.by.is_ancestor()) {
            last = &inherited.next;
        }
        let made = Made { by: Process::current(), value: Some(value), next: PerProcess::new() };
        last.0.get_or_init(|| Box::new(made)).value.as_ref().expect("it has not been dropped")
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> PerProcess<T> {
        PerProcess::new()
    }
}

impl<T> Drop for Made<T> {
    fn drop(&mut self) {
        if self.by.is_ancestor() {
            mem::forget(self.value.take());
        }
    }
}
