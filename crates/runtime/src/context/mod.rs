//! The context, which is the record that each thread and task has, and the handles that give access
//! to it.
//!
//! A context is two cache lines, one hot and one cold. It is reused for one piece of work after
//! another, and each use is a *generation*. It is *vacant* between two uses, and *parked* while its
//! work waits to be woken. `DONE` and the other status bits below are defined in [`state`].
//!
//! ```text
//!  hot        | state | next | entry | payload (40 bytes)                     |
//!  cold       | origin | name | joiner's waker | route | locals | ...         |
//!
//!  payload:   closure --start--> (fiber, while paused) --end--> outcome --join--> empty
//!             future ------------------------------------end--> outcome --join--> empty
//! ```
//!
//! # Rules
//! - **C1.** A context never moves and is never freed. Anyone may use its atomics at any time,
//!   and a wake-up that names an old generation does nothing.
//! - **C2.** A vacant context has one [`Vacant`], whose holder may touch every cell.
//! - **C3.** A context that is neither parked nor done has one [`Runnable`]. Parking gives that up,
//!   and whoever clears the wait bits gets it back. Its holder, or the code that the context is
//!   running, may touch the job, the locals and `next`. Its [`SchedFlags`] say what the payload
//!   holds.
//! - **C4.** Once `DONE` is set, the payload belongs to the [`Joiner`], unless `ABANDONED` is set.
//! - **C5.** The cell for the joiner's waker belongs to the `Joiner` while `WAKER` is clear. While
//!   `WAKER` is set, nobody may touch the cell until `DONE` is set, and it then belongs to whoever
//!   set `DONE`.
//! - **C6.** The name and stack size do not change while the context is in use. The name changes
//!   only under its lock, and anyone who holds that lock may read it.
//! - **C7.** A context becomes vacant when its work has ended and `HANDLE` and `WAKER` are both
//!   clear. Whoever makes the last of those true reclaims it. An abandoned context never becomes
//!   vacant.
//! - **C8.** Whoever lends a borrow to a thread neither returns nor unwinds until the thread's
//!   closure and outcome have been dropped. If the thread is abandoned, the lender waits for ever.
//! - **C9.** Data that is kept only for dumps and debuggers is atomic, and points only to things
//!   that live for ever. It may be stale.
//! - **C10.** A future that is not `Send` is made by code that keeps its thread-locals while it holds such a
//!   value. It is polled and dropped only with those, and never while other code that uses them is in mid-turn,
//!   or else leaked. So its output is made there, and stays there, since a `Joiner` is `Send` only if the
//!   output is.
//! - **C11.** A thread shares its runner's thread-locals only if its author has promised, through `light`,
//!   that it may, or if it is the second half of such a thread's `join`.
//! - **C12.** Once a thread has started, nothing reads its job's entry point, and only the thread itself touches that word.

#![allow(unsafe_code)]

mod annex;
pub(crate) mod current;
mod debug;
mod flags;
mod guards;
mod hosted;
mod id;
mod job;
mod join;
mod local_task;
mod locals;
#[cfg(all(test, loom))]
pub(crate) mod models;
mod name;
mod pool;
mod runnable;
mod spans;
mod state;
mod vacant;

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::task::Waker;

use arachne_policy::Class;
pub(crate) use debug::{
    Awaited, ContextSnapshot, Holder, Origin, Site, WorkerDebugInfo, describe_running,
    snapshot_all, snapshot_parked,
};
pub use debug::{Kind, State, Wait};
pub(crate) use flags::{Level, SchedFlags};
pub(crate) use hosted::{Host, Polled};
pub(crate) use id::{ContextId, WakeRoute, Woken};
pub use job::CFunction;
pub(crate) use job::{Failure, Job, Outcome};
pub(crate) use join::{Detached, Ended, Joiner};
pub(crate) use local_task::{local_tasks, park_hosted};
pub(crate) use locals::Controls;
pub(crate) use pool::{
    ContextCache, parked_threads, release, seize_parked, take_vacant, trim_pool,
};
pub(crate) use runnable::{Arrived, BOUND_LATE, LATE_BOUND_THREADS, Ran, Runnable, Unstarted};
pub(crate) use spans::{in_span, may_have_spans, outside_spans};
pub(crate) use state::{WakeReasons, WorkerId};
pub(crate) use vacant::{Inherited, MayMove, MayShare, ThreadKind, ThreadOptions, Vacant};

use crate::stack::StackSize;
use crate::sys::atomics::UnsafeCell;
use crate::sys::atomics::atomic::{AtomicPtr, AtomicU64};
use crate::sys::fork::{self, Process};
use crate::sys::futex;

#[repr(C, align(128))]
pub(crate) struct Context {
    state: state::AtomicState,
    /// The link to the next context in an inbox. While the context is parked it is in no inbox, and
    /// this records what is [`Awaited`] instead.
    next: AtomicPtr<Context>,
    job: UnsafeCell<Job>,
    cold: Cold,
}

/// The second cache line. A plain spawn, a switch, and an exit that nobody awaits do not usually
/// write to it.
#[repr(C, align(64))]
struct Cold {
    /// Where the work was spawned: an [`Origin`] and a [`Kind`], packed.
    origin: std::sync::atomic::AtomicPtr<()>,
    name: UnsafeCell<Option<Arc<String>>>,
    joiner: UnsafeCell<Option<Waker>>,
    /// A generation, and where its work last parked: see [`ContextId::route`].
    route: AtomicU64,
    locals: UnsafeCell<Option<Box<locals::Locals>>>,
    stack_size: UnsafeCell<Option<StackSize>>,
    /// [`ENDS_WITH_LENDER`](id::ENDS_WITH_LENDER) and [`DISMISSED`](id::DISMISSED).
    marks: std::sync::atomic::AtomicU8,
    /// A forked child must not wait for, or reuse, a context of its parent.
    process: Process,
    /// The futex on which the context of a kernel thread sleeps. Each wake-up increments it.
    futex: futex::Word,
    /// A word for the C library to use. The runtime neither reads it nor clears it between
    /// generations.
    embedder: std::sync::atomic::AtomicU64,
}

#[cfg(not(all(test, loom)))]
const _: () = assert!(std::mem::offset_of!(Context, cold) == 64 && size_of::<Context>() == 128);

// SAFETY: C2 to C6 give each cell one user at a time. Everything in the cells is `Send`, except a
// suspended fiber, which S3 covers.
unsafe impl Sync for Context {}

impl Context {
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        fork::has_forked() && self.cold.process.is_ancestor()
    }

    fn new() -> Context {
        Context {
            state: state::AtomicState::vacant(),
            next: AtomicPtr::new(ptr::null_mut()),
            job: UnsafeCell::new(Job::EMPTY),
            cold: Cold {
                origin: Default::default(),
                joiner: UnsafeCell::new(None),
                route: AtomicU64::new(id::NO_ROUTE),
                name: UnsafeCell::new(None),
                locals: UnsafeCell::new(None),
                stack_size: UnsafeCell::new(None),
                marks: 0.into(),
                futex: futex::Word::new(0),
                process: Process::current(),
                embedder: 0.into(),
            },
        }
    }
}

/// A pointer to a context with a 16-bit tag in its unused top bits, so that both fit in one word.
/// The tag is the context's [`SchedFlags`] or, in a `Waker`, the low bits of its generation.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Tagged(NonNull<Context>);

// SAFETY: C1; it is a `&'static Context`.
unsafe impl Send for Tagged {}

impl Tagged {
    const SHIFT: u32 = crate::sys::arch::ADDRESS_BITS;

    #[inline]
    fn new(context: &'static Context, tag: u16) -> Tagged {
        Tagged(NonNull::from(context)).with_tag_bits(tag)
    }

    #[inline]
    fn with_tag_bits(self, bits: u16) -> Tagged {
        Tagged(self.0.map_addr(|address| address | usize::from(bits) << Self::SHIFT))
    }

    /// Replaces the class in the tag, which must hold [`SchedFlags`].
    #[inline]
    fn with_class(self, class: Class) -> Tagged {
        let others = self.tag() - SchedFlags::of(SchedFlags(self.tag()).class()).0;
        Tagged::new(self.context(), others | SchedFlags::of(class).0)
    }

    fn tag(self) -> u16 {
        (self.0.addr().get() >> Self::SHIFT) as u16
    }

    fn context(self) -> &'static Context {
        // SAFETY: C1, and the pool checks that no context's address has the tag's bits.
        unsafe { &*self.0.as_ptr().map_addr(|address| address & ((1 << Self::SHIFT) - 1)) }
    }
}
