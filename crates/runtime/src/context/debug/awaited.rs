//! What a thread or task is waiting for, for dumps. It is recorded as a one-word *note* in the
//! context's `next` link, which no inbox uses from the start of a turn until the next wake-up.
//!
//! ```text
//! | NOTED | kind | the address of the lock or the like, or a descriptor |
//! ```

use std::task::Poll;
use std::{fmt, ptr};

use crate::context::{Context, SchedFlags, Tagged, current};
use crate::sys::arch::prefetch_for_write;
use crate::sys::atomics::MODELLED;
use crate::sys::atomics::atomic::Ordering::Relaxed;

/// Tells a note from a real link, whose flags never include both of these bits.
const NOTED: usize = ((SchedFlags::SPREAD.0 | SchedFlags::MOVABLE.0) as usize) << Tagged::SHIFT;
const OBJECT: usize = (1 << Tagged::SHIFT) - 1;

/// The kinds of thing that work can wait for. `AWAITED` in `gdb/arachne.py` lists them in the same
/// order, up to `Writable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaited {
    /// The noted address is that of the condition variable's mutex.
    Condvar,
    /// The noted address is where the reply will be written.
    Delegate,
    Mutex,
    Permits,
    Barrier,
    Message,
    Room,
    Join,
    Scope,
    Timer,
    Readable,
    Writable,
    Signal,
    Future,
}

const KINDS: [(Awaited, &str); 14] = [
    (Awaited::Condvar, "a condition variable, with mutex"),
    (Awaited::Delegate, "a delegate's reply"),
    (Awaited::Mutex, "mutex"),
    (Awaited::Permits, "semaphore or rwlock"),
    (Awaited::Barrier, "barrier"),
    (Awaited::Message, "a message on channel"),
    (Awaited::Room, "room in channel"),
    (Awaited::Join, "the end of"),
    (Awaited::Scope, "the threads of its scope"),
    (Awaited::Timer, "a timer"),
    (Awaited::Readable, "input on descriptor"),
    (Awaited::Writable, "room in descriptor"),
    (Awaited::Signal, "a signal"),
    (Awaited::Future, "a future"),
];

impl Awaited {
    /// Notes that the running work is about to wait for `object`, and returns `Pending`.
    #[inline]
    pub(crate) fn pending<O: ?Sized, T>(self, object: *const O) -> Poll<T> {
        self.note(object.addr());
        Poll::Pending
    }

    /// Notes `object` only if `polled` is `Pending`. Otherwise a dump would blame it for the next
    /// wait.
    #[inline]
    pub(crate) fn if_pending<O: ?Sized, T>(self, object: *const O, polled: Poll<T>) -> Poll<T> {
        if polled.is_pending() { self.pending(object) } else { polled }
    }

    #[inline]
    pub(crate) fn note(self, object: usize) {
        // loom runs all of a model's threads on one kernel thread, so they share `running`, and the
        // note could go to the wrong context.
        if let Some(running) = current::running().filter(|_| !MODELLED) {
            let note = NOTED | (self as usize) << Tagged::SHIFT | object & OBJECT;
            running.context().next.store(ptr::without_provenance_mut(note), Relaxed);
        }
    }

    /// Notes this wait only if no other is noted. A timer is usually the timeout of another wait,
    /// which is the more useful one to show.
    #[inline]
    pub(crate) fn note_unless_other(self) {
        if current::running().is_some_and(|running| running.context().noted_wait().is_none()) {
            self.note(0);
        }
    }
}

/// What a blocked thread or task is waiting for. Of several things, it is the last that was polled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Wait {
    kind: Awaited,
    object: usize,
}

impl Wait {
    pub(super) fn plain(kind: Awaited) -> Wait {
        Wait { kind, object: 0 }
    }

    /// The address of what it waits for, if that begins with a [`Holder`](super::Holder).
    pub(super) fn lock(self) -> Option<usize> {
        matches!(self.kind, Awaited::Mutex | Awaited::Permits).then_some(self.object)
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Awaited::*;
        let (words, object) = (KINDS[self.kind as usize].1, self.object);
        match self.kind {
            Delegate | Scope | Timer | Signal | Future => f.write_str(words),
            Readable | Writable => write!(f, "{words} {object}"),
            _ => write!(f, "{words} {object:#x}"),
        }
    }
}

impl fmt::Debug for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Wait({self})")
    }
}

impl Context {
    #[inline]
    pub(in crate::context) fn forget_wait(&self) {
        self.next.store(ptr::null_mut(), Relaxed);
    }

    pub(super) fn noted_wait(&self) -> Option<Wait> {
        let note = self.next.load(Relaxed).addr().checked_sub(NOTED)?;
        Some(Wait { kind: KINDS[note >> Tagged::SHIFT].0, object: note & OBJECT })
    }

    /// Prefetches the noted object of a `Condvar` or `Delegate` wait. A thread that wakes from
    /// either at once needs that cache line, which another core has just written. Fetching it now
    /// overlaps the miss with the stack switch.
    #[inline]
    pub(in crate::context) fn prefetch_awaited(&self) {
        let note = self.next.load(Relaxed).addr() ^ NOTED;
        if note >> Tagged::SHIFT <= Awaited::Delegate as usize {
            prefetch_for_write(ptr::without_provenance::<u8>(note & OBJECT));
        }
    }
}
