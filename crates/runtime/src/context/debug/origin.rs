//! Where a thread or task was spawned, in one word of its context.
//!
//! ```text
//! | kind | is a routine | a `Location`, or the address of a C function |
//! ```

use std::ffi::c_void;
use std::io::Write;
use std::panic::Location;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use crate::context::{Context, Runnable, Tagged, current};

const IS_ROUTINE: usize = 1 << Tagged::SHIFT;
const KIND_SHIFT: u32 = Tagged::SHIFT + 1;

/// What sort of work a context has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A thread of a runtime.
    Thread,
    /// A future, spawned as a task.
    Task,
    /// A closure on the blocking pool.
    BlockingJob,
    /// A waker, destructor or policy that a worker called between turns. Only a
    /// [`Stall`](crate::inspect::Stall) has this kind, and its spawn site is inside the runtime.
    Callback,
    /// A task of the [hosted](crate::RuntimeBuilder::tokio) tokio runtime, which does not say which. Only
    /// a [`Stall`](crate::inspect::Stall) has this kind, and its spawn site is inside the runtime.
    TokioTask,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Site {
    Source(&'static Location<'static>),
    /// C has no spawn sites, so its threads are known by the function that they run.
    Routine(usize),
}

/// A [`Site`], packed into one word.
#[derive(Clone, Copy)]
pub(crate) struct Origin(*mut ());

impl Origin {
    #[track_caller]
    pub(crate) fn caller() -> Origin {
        Origin::at(Location::caller())
    }

    pub(crate) fn at(location: &'static Location<'static>) -> Origin {
        Origin(ptr::from_ref(location).cast_mut().cast())
    }

    pub(crate) fn routine(address: *const c_void) -> Origin {
        Origin(ptr::without_provenance_mut(address.addr() % IS_ROUTINE + IS_ROUTINE))
    }

    /// Records this as the spawn site of `runnable`, which is a thread or a task.
    #[inline]
    pub(crate) fn label(self, runnable: &Runnable) {
        self.label_as(runnable, if runnable.flags().is_task() { Kind::Task } else { Kind::Thread });
    }

    /// Records this spawn site and `kind` in `runnable`'s context. A context is mostly reused by
    /// one site again and again, so skipping the store when nothing has changed keeps the cold
    /// cache line shared between cores.
    #[inline]
    pub(crate) fn label_as(self, runnable: &Runnable, kind: Kind) {
        let word = self.0.map_addr(|site| site | (kind as usize) << KIND_SHIFT);
        let label = &runnable.context().cold.origin;
        if label.load(Relaxed) != word {
            label.store(word, Relaxed);
        }
    }
}

/// Writes where the running work was spawned. It is async-signal-safe.
pub(crate) fn describe_running(to: &mut dyn Write) {
    if let Some((_, Site::Source(site))) = current::running().and_then(|it| it.context().origin()) {
        let _ = write!(to, "\nthe thread was spawned at {site}");
    }
}

impl Runnable {
    pub(crate) fn origin(&self) -> Option<(Kind, Site)> {
        self.context().origin()
    }
}

impl Context {
    /// The kind of work and its spawn site, or `None` if the context represents a plain OS thread.
    pub(super) fn origin(&self) -> Option<(Kind, Site)> {
        let word = self.cold.origin.load(Relaxed);
        let kind = [Kind::Thread, Kind::Task, Kind::BlockingJob][word.addr() >> KIND_SHIFT];
        let address = word.map_addr(|word| word % IS_ROUTINE);
        if word.addr() & IS_ROUTINE != 0 {
            return Some((kind, Site::Routine(address.addr())));
        }
        // SAFETY: C9; the address is null, or that of the `&'static Location` given to
        // `Origin::at`.
        Some((kind, Site::Source(unsafe { address.cast::<Location<'static>>().as_ref() }?)))
    }
}
