//! Handles that identify a thread, and signal it.

use std::ptr;
use std::sync::Arc;

use arachne_policy::CoreId;

use crate::context::{self, ContextId};
use crate::ops::{ambient, wake};

/// A handle to a thread, which may be the runtime's or a plain OS thread.
#[derive(Clone, Debug)]
pub struct Thread {
    pub(super) id: ContextId,
    pub(super) name: Option<Arc<String>>,
}

/// Identifies a thread or task. No two in a process ever share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadId {
    context: usize,
    generation: u32,
}

impl ThreadId {
    pub(crate) fn of(id: ContextId) -> ThreadId {
        ThreadId { context: ptr::from_ref(id.context).addr(), generation: id.generation }
    }
}

impl Thread {
    /// Wakes the thread from [`block`](crate::block). If it is not in `block`, its next call
    /// returns at once.
    ///
    /// Signals do not accumulate: those that the thread has not yet consumed count as one. What the
    /// caller wrote before the signal is visible to the thread once it has consumed the signal.
    /// Signalling a thread that has ended does nothing.
    #[inline]
    pub fn signal(&self) {
        wake::signal(self.id);
    }

    /// The thread's identity.
    pub fn id(&self) -> ThreadId {
        ThreadId::of(self.id)
    }

    /// The name given to [`Builder::name`](crate::Builder::name).
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref().map(String::as_str)
    }
}

/// Returns a handle to the calling thread. It works outside a runtime too.
///
/// In a task it identifies the task, which cannot block and so has no use for signals.
pub fn current() -> Thread {
    let current = context::current::get();
    let name = if current.may_have_locals() { current.name() } else { None };
    Thread { id: current.id(), name }
}

/// The core that the caller is running on: `None` outside a worker, and on a worker that is
/// coreless at the moment. If workers are pinned, the core's number is that of its CPU.
pub fn current_core() -> Option<CoreId> {
    ambient::core()
}
