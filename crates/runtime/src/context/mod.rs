//! The record that each thread and task has, and the capabilities that give access to it.
//!
//! ```text
//!  hot line   | state | next | entry | payload (40 bytes)                     |
//!  cold line  | origin | name | joiner's waker | signal route | locals | ...  |
//!
//!  payload:   closure --start--> (fiber, while paused) --end--> outcome --join--> empty
//!             future ------------------------------------end--> outcome --join--> empty
//! ```
//!
//! # Rules
//! - **C1.** A context never moves and is never freed. Anyone may use its atomics at any time,
//!   and a wake-up that names an old generation does nothing.
//! - **C2.** An unused context has one [`Vacant`], which may touch every cell.
//! - **C3.** A context that is neither parked nor done has one [`Runnable`]. Parking gives it up,
//!   and whoever clears the wait bits gets it back. Its holder, or the code that it is running,
//!   may touch the job, the locals and `next`. Its [`SchedFlags`] say what the payload holds.
//! - **C4.** Once `DONE` is set, the payload belongs to the [`Joiner`], unless `ABANDONED` is set.
//! - **C5.** The joiner's waker belongs to the `Joiner` while `WAKER` is clear. While it is set, it
//!   belongs to whoever sets `DONE`, and before that to nobody.
//! - **C6.** The name and stack size do not change between two vacancies. The name changes only
//!   under its lock, with which anyone may read it.
//! - **C7.** A context becomes vacant when its work has ended and `HANDLE` and `WAKER` are both
//!   clear, by the hand of whoever made that true. An abandoned one never does.
//! - **C8.** Whoever lends a borrow to a thread neither returns nor unwinds until the thread's
//!   closure and outcome have been dropped. If the thread is abandoned, that is never.
//! - **C9.** What is kept only for dumps and debuggers is atomic, and names only what lives for ever.
//!   It may be stale.

#![allow(unsafe_code)]

pub(crate) mod current;
mod debug;
mod id;
mod job;
mod join;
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
pub(crate) use debug::{Awaited, ContextSnapshot, Origin, Site, WorkerDebugInfo, snapshot_all};
pub use debug::{Kind, State, Wait};
pub(crate) use id::{ContextId, Woken};
pub(crate) use job::{Failure, Job, Outcome};
pub(crate) use join::{Detached, Ended, Joiner};
pub(crate) use pool::{ContextCache, release, seize_parked, take_vacant};
pub(crate) use runnable::{Ran, Runnable, Unstarted};
pub(crate) use state::{SchedFlags, WakeReasons, WorkerId};
pub(crate) use vacant::{MayMove, ThreadOptions, Vacant};

use crate::stack::StackSize;
use crate::sys::atomics::UnsafeCell;
use crate::sys::atomics::atomic::{AtomicPtr, AtomicU64};
use crate::sys::futex;

#[repr(C, align(128))]
pub(crate) struct Context {
    state: state::AtomicState,
    /// The link of an intrusive inbox. While the context is parked, it notes what is [`Awaited`].
    next: AtomicPtr<Context>,
    job: UnsafeCell<Job>,
    cold: Cold,
}

/// What a spawn, a switch and an exit that nobody awaits do not touch.
#[repr(C, align(64))]
struct Cold {
    origin: std::sync::atomic::AtomicPtr<()>,
    name: UnsafeCell<Option<Arc<String>>>,
    joiner: UnsafeCell<Option<Waker>>,
    /// A generation and the worker that it is bound to. It is written once for each generation,
    /// so a signaller finds it in its own cache.
    signal_route: AtomicU64,
    locals: UnsafeCell<Option<Box<locals::Locals>>>,
    stack_size: UnsafeCell<Option<StackSize>>,
    /// Where a kernel thread sleeps. Each wake-up changes it.
    futex: futex::Word,
    /// The C library's. Nothing here reads it, or clears it between generations.
    embedder: std::sync::atomic::AtomicU64,
}

#[cfg(not(all(test, loom)))]
const _: () = assert!(std::mem::offset_of!(Context, cold) == 64 && size_of::<Context>() == 128);

// SAFETY: C2 to C6 give each cell one user at a time, and all that they hold is `Send`, but for
// a paused fiber, which S3 covers.
unsafe impl Sync for Context {}

impl Context {
    fn new() -> Context {
        Context {
            state: state::AtomicState::vacant(),
            next: AtomicPtr::new(ptr::null_mut()),
            job: UnsafeCell::new(Job::EMPTY),
            cold: Cold {
                origin: Default::default(),
                joiner: UnsafeCell::new(None),
                signal_route: AtomicU64::new(id::NO_ROUTE),
                name: UnsafeCell::new(None),
                locals: UnsafeCell::new(None),
                stack_size: UnsafeCell::new(None),
                futex: futex::Word::new(0),
                embedder: 0.into(),
            },
        }
    }
}

/// A context's address with 16 bits of other news above it, so that both fit one atomic.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Tagged(NonNull<Context>);

// SAFETY: C1; it is a `&'static Context`.
unsafe impl Send for Tagged {}

impl Tagged {
    const SHIFT: u32 = crate::sys::arch::ADDRESS_BITS;

    #[inline(always)]
    fn new(context: &'static Context, tag: u16) -> Tagged {
        Tagged(NonNull::from(context)).with_tag_bits(tag)
    }

    #[inline(always)]
    fn with_tag_bits(self, bits: u16) -> Tagged {
        Tagged(self.0.map_addr(|address| address | usize::from(bits) << Self::SHIFT))
    }

    /// For a tag that holds traits.
    #[inline(always)]
    fn with_class(self, class: Class) -> Tagged {
        let others = self.tag() - SchedFlags::of(SchedFlags(self.tag()).class()).0;
        Tagged::new(self.context(), others | SchedFlags::of(class).0)
    }

    #[inline(always)]
    fn tag(self) -> u16 {
        (self.0.addr().get() >> Self::SHIFT) as u16
    }

    #[inline(always)]
    fn context(self) -> &'static Context {
        // SAFETY: C1, and the pool checks that no context's address has the tag's bits.
        unsafe { &*self.0.as_ptr().map_addr(|address| address & ((1 << Self::SHIFT) - 1)) }
    }
}
