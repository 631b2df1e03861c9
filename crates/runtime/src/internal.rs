//! What the C library builds on. It may change in any release, and that library pins the version.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use crate::context::{Awaited, ContextId, Joiner, Origin, Runnable, ThreadOptions, current};
use crate::ops::spawn::{FailOn, Refusal, SpawnOptions, SpawnSlot};
use crate::ops::{ambient, spawn, wake};
use crate::thread::{RawJoinHandle, with_lease};
use crate::{Builder, Class, Error, Handle, JoinHandle};

/// A thread's identity as plain data. It stays harmless after the thread's end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RawThread(ContextId);

impl RawThread {
    #[inline(always)]
    pub fn current() -> RawThread {
        RawThread(current::get().id())
    }

    #[inline(always)]
    pub fn into_parts(self) -> (NonNull<()>, u32) {
        (NonNull::from(self.0.context).cast(), self.0.generation)
    }

    /// # Safety
    /// `context` came from [`into_parts`](Self::into_parts).
    #[inline(always)]
    pub unsafe fn from_parts(context: NonNull<()>, generation: u32) -> RawThread {
        // SAFETY: C1.
        RawThread(ContextId { context: unsafe { context.cast().as_ref() }, generation })
    }

    /// A number below `count`, which is the same for all generations of a context.
    pub fn shard(self, count: usize) -> usize {
        ptr::from_ref(self.0.context).addr() / 128 % count
    }

    /// The caller's own. All generations of a context share it, and it starts as zero.
    #[inline(always)]
    pub fn word(self) -> &'static AtomicU64 {
        self.0.embedders_word()
    }

    #[inline(always)]
    pub fn signal(self) {
        wake::signal(self.0);
    }

    /// Has a dump show that the caller's pending future waits for this thread.
    pub fn note_awaited(self) {
        Awaited::Join.note(ptr::from_ref(self.0.context).addr());
    }

    /// # Safety
    /// It takes the place of this thread's `JoinHandle<T>`, which is forgotten, and is made once.
    pub unsafe fn into_join_handle<T>(self) -> JoinHandle<T> {
        // SAFETY: C4; the caller's promise.
        JoinHandle(RawJoinHandle::new(unsafe { Joiner::new(self.0.context) }))
    }
}

/// What the C library does around each of its threads.
pub struct SpawnHooks<A, E> {
    /// The function by which a dump knows the thread.
    pub routine: *const c_void,
    /// Runs before the thread can start, and must not call the runtime.
    pub announce: A,
    /// Runs last on the thread, when any core of its own has gone back.
    pub at_end: E,
}

impl<A: FnOnce(RawThread), E: FnOnce() + Send + 'static> SpawnHooks<A, E> {
    #[inline(always)]
    fn fill<T: Send + 'static>(
        self,
        f: impl FnOnce() -> T + Send + 'static,
        SpawnSlot { vacant, flags, lease }: SpawnSlot,
        options: ThreadOptions,
    ) -> (Runnable, Joiner<T>) {
        fn followed_by<T>(f: impl FnOnce() -> T, last: impl FnOnce()) -> impl FnOnce() -> T {
            move || (f(), last()).0
        }
        (self.announce)(RawThread(vacant.next_id()));
        match lease {
            None => vacant.thread(flags, options, followed_by(f, self.at_end)),
            Some(lease) => {
                vacant.thread(flags, options, followed_by(with_lease(lease, f), self.at_end))
            }
        }
    }
}

/// As [`Builder::spawn_on`].
#[inline(always)]
pub fn spawn<T: Send + 'static>(
    handle: &Handle,
    builder: Builder,
    f: impl FnOnce() -> T + Send + 'static,
    hooks: SpawnHooks<impl FnOnce(RawThread), impl FnOnce() + Send + 'static>,
) -> Result<JoinHandle<T>, Error> {
    let origin = Origin::routine(hooks.routine);
    let fill = |f, slot, options| hooks.fill(f, slot, options);
    Ok(JoinHandle(RawJoinHandle::new(builder.launch(Some(&handle.scheduler), origin, f, fill)?)))
}

/// As `spawn`, with back-pressure and no option but a class. The error is `None` if the core is
/// full.
#[inline(always)]
pub fn try_spawn<T: Send + 'static>(
    handle: &Handle,
    class: Class,
    f: impl FnOnce() -> T + Send + 'static,
    hooks: SpawnHooks<impl FnOnce(RawThread), impl FnOnce() + Send + 'static>,
) -> Result<JoinHandle<T>, Option<Error>> {
    let spawned = spawn::spawn(
        Some(&handle.scheduler),
        SpawnOptions { class, core: None, fail_on: FailOn::Backlog },
        Origin::routine(hooks.routine),
        f,
        #[inline(always)]
        move |f, slot| hooks.fill(f, slot, ThreadOptions::default()),
    );
    match spawned {
        Ok(joiner) => Ok(JoinHandle(RawJoinHandle::new(joiner))),
        Err((Refusal::Full, _)) => Err(None),
        Err((Refusal::Error(error), _)) => Err(Some(error)),
    }
}

/// The place of the caller's worker in [`Metrics::workers`](crate::Metrics::workers).
#[inline]
pub fn worker_number() -> Option<usize> {
    ambient::worker_number()
}

/// False if the caller has used no [`local!`](crate::local).
#[inline(always)]
pub fn may_have_locals() -> bool {
    current::get().may_have_locals()
}

/// The caller's class, which is its stage while it is in one.
pub fn current_class() -> Class {
    current::get().class()
}
