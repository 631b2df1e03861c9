//! Thread-locals that can move between kernel threads.
//!
//! Code finds its thread-locals, `errno` and `pthread_self` through the CPU's thread pointer. A
//! *donor* is a real pthread that lends its pointer, and most of its stack, to other code. That code
//! then sees its thread-locals at one address, whichever kernel thread it runs on.
//!
//! ```text
//! low   | the borrower's frames  <- grow | gap | the donor's frames | thread-locals | pthread |   high
//! ```
//!
//! A *live* donor's kernel thread sleeps, and the gap has room for its signal handler. A
//! [`threadless`] one has no kernel thread, and no gap.
//!
//! # Rules
//! - **T1.** From announcing its pointer until it is released, the donor's own kernel thread uses no
//!   thread-local, and has every signal blocked that can be. glibc's own two cannot: [`setxid`] handles
//!   one, and the other comes only from `pthread_cancel`, which the docs forbid. A donor that is its own
//!   [carrier](super::carrier) lends nothing, and is exempt.
//! - **T2.** At most one kernel thread at a time runs with a donor's pointer, since lending takes
//!   `&mut Donor`. Whatever passes the `Donor` between threads also orders their accesses.
//! - **T3.** The compiler may reuse a thread-local's address throughout a function. So each function
//!   that uses one runs wholly with one pointer: a job always with its donor's, and a worker's loop
//!   always with its own. The code around a change of pointer uses only [`ThreadWord`]s.
//! - **T4.** A donor is released only when no job that has used it is suspended. Its thread then runs the
//!   destructors of the thread-locals, and exits. Its stack and its record live until it has been joined.
//! - **T5.** In the child of a `fork` by a borrower, glibc keeps the donor, and reuses the stack and
//!   thread-locals of the worker. So the job never switches back, and nothing else refers to them.
//! - **T6.** A donor's id changes only while nothing uses its thread-locals, since a lock records its
//!   owner's id. No two pthreads of the process have the same one.

mod rseq;
pub(crate) mod setxid;
pub(crate) mod threadless;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{hint, io, ptr};

use nix::sys::time::TimeSpec;
use nix::time::ClockId;

use super::affinity::Tid;
use super::arch::{self, set_thread_pointer, thread_pointer};
use super::atomics::lock;
use super::fork::ChildHook;
use super::thread_word::ThreadWord;

/// What a live donor keeps below its own frames. A signal's frame takes up to 12 KiB, and a sanitizer's
/// handler more.
const GAP: usize = 64 << 10;
/// The most that a donor's own frames and its gap take. A donor's stack has this much beyond its
/// thread-locals and its borrower's part.
const OWN_STACK: usize = 192 << 10;

// The values of `Shared::state`.
/// The kernel writes this as a threadless donor's kernel thread exits.
const THREADLESS: u32 = 0;
const STARTING: u32 = 1;
const LENDING: u32 = 2;
/// Its kernel thread is to exit, and leave the pthread behind.
const LEAVING: u32 = 3;
const RELEASED: u32 = 4;

/// Dropping it before it has been [joined](Self::join) leaks it.
pub(crate) struct Donor {
    shared: NonNull<Shared>,
    pthread: libc::pthread_t,
}

/// What [`ThreadWord::Donor`] points to.
#[derive(Default)]
#[repr(align(64))]
struct Shared {
    state: AtomicU32,
    /// Zero if it is threadless.
    tid: AtomicI32,
    pointer: AtomicUsize,
    /// The own pointer of the kernel thread that last borrowed the donor's.
    borrower: AtomicUsize,
    /// For [`setxid`].
    answers_for: AtomicUsize,
    /// The lowest address of the donor's own frames.
    frames: AtomicUsize,
    job: Mutex<Option<Box<Job>>>,
}

/// What a donor's kernel thread does.
pub(crate) struct Job {
    /// It may set thread-locals.
    pub(crate) prepare: Box<dyn FnOnce() + Send>,
    pub(crate) role: Role,
}

pub(crate) enum Role {
    Live,
    /// It is live until it is passed to [`Plan::end_threads`](threadless::Plan::end_threads).
    Threadless(&'static threadless::Plan),
    /// It runs this, which serves as the carrier of its own borrowers.
    Carrier(Box<dyn FnOnce() + Send>),
}

/// What this process allows of donors.
pub(crate) struct Support {
    /// Why a thread pointer cannot be lent, if it cannot.
    pub(crate) obstacle: Option<&'static str>,
    /// How much larger than its borrower's part a donor's stack must be.
    pub(crate) headroom: usize,
}

static HAS_SEEN_FOREIGN_RSEQ: AtomicBool = AtomicBool::new(false);

/// Call it on a thread of the program's, before [`support`]. tcmalloc registers its area on the first thread at
/// once, but on others only when it turns its per-CPU caches on, which may be much later.
pub(crate) fn look_for_foreign_rseq() {
    HAS_SEEN_FOREIGN_RSEQ.fetch_or(rseq::is_foreign(), Relaxed);
}

/// Call it on a kernel thread that has no use for `rseq`, since it may lose that.
pub(crate) fn support() -> &'static Support {
    static SUPPORT: OnceLock<Support> = OnceLock::new();
    SUPPORT.get_or_init(|| {
        arch::detect_features();
        // Such an allocator registers its area at a thread's first allocation.
        drop(hint::black_box(Box::new(0)));
        // SAFETY: K1.
        unsafe { libc::free(hint::black_box(libc::malloc(1))) };
        rseq::unregister(thread_pointer());
        let obstacle = if !cfg!(target_env = "gnu") {
            Some("the C library is not glibc")
        } else if rseq::is_registered() || HAS_SEEN_FOREIGN_RSEQ.load(Relaxed) {
            Some("the allocator has an rseq area of its own")
        } else {
            None
        };
        let above_caller = top_of_own_stack() - ptr::from_ref(&obstacle).addr();
        Support { obstacle, headroom: above_caller.next_multiple_of(64 << 10) + OWN_STACK }
    })
}

/// Thread-locals and the pthread itself lie between a thread's first frame and this address.
fn top_of_own_stack() -> usize {
    let (mut attributes, mut low, mut size) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: K1; the attributes are read only once they have been filled.
    unsafe {
        let error = libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr());
        assert_eq!(error, 0, "a pthread can describe its own stack");
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    low.addr() + size
}

impl Donor {
    /// Starts a donor, and does not wait for it. It inherits the caller's signal mask, which must block
    /// every signal (T1).
    ///
    /// # Safety
    /// `stack` is writable, is larger than the [headroom](Support::headroom), and has no other use until the
    /// donor has been joined (T4). Unless its role is `Carrier`, lending has no [obstacle](Support::obstacle).
    pub(crate) unsafe fn start(stack: Range<usize>, job: Job) -> io::Result<Donor> {
        let job = Mutex::new(Some(Box::new(job)));
        let shared = Box::new(Shared { state: STARTING.into(), job, ..Shared::default() });
        let shared = Box::into_raw(shared);
        let (mut attributes, mut pthread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        let low = ptr::with_exposed_provenance_mut(stack.start);
        // SAFETY: K1, and the caller's promise. The record is freed only if no thread has it, or by `join`.
        unsafe {
            let attributes = attributes.as_mut_ptr();
            libc::pthread_attr_init(attributes);
            let error = match libc::pthread_attr_setstack(attributes, low, stack.len()) {
                0 => libc::pthread_create(pthread.as_mut_ptr(), attributes, donate, shared.cast()),
                error => error,
            };
            libc::pthread_attr_destroy(attributes);
            if error != 0 {
                drop(Box::from_raw(shared));
                return Err(io::Error::from_raw_os_error(error));
            }
            setxid::install_handler();
            FORGET_BORROWER.install();
            Ok(Donor { shared: NonNull::new_unchecked(shared), pthread: pthread.assume_init() })
        }
    }

    #[inline(always)]
    fn shared(&self) -> &Shared {
        // SAFETY: T4; only `join` frees it.
        unsafe { self.shared.as_ref() }
    }

    /// Waits until the donor has started, and returns the top of its borrower's part of the stack.
    pub(crate) fn await_stack_top(&self) -> usize {
        sleep_while(&self.shared().state, STARTING);
        let gap = if self.is_live() { GAP } else { 0 };
        (self.shared().frames.load(Relaxed) - gap) & !63
    }

    /// Whether it has a kernel thread.
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        self.shared().state.load(Relaxed) != THREADLESS
    }

    /// Runs `switch` with the donor's thread pointer.
    ///
    /// # Safety
    /// The donor has started, and has not been released. T3: `switch` does nothing but switch to a job
    /// that always runs with this donor's pointer, or call such a function that is never inlined. It does not
    /// unwind. If the donor is its own carrier, the caller is that kernel thread.
    #[inline(always)]
    pub(crate) unsafe fn lend<R>(&mut self, switch: impl FnOnce() -> R) -> R {
        let (own, place) = (thread_pointer(), ThreadWord::place());
        self.shared().borrower.store(own, Relaxed);
        // SAFETY: T1 and T2 make these thread-locals the caller's alone, and the caller keeps T3.
        unsafe { set_thread_pointer(self.shared().pointer.load(Relaxed)) };
        place.set();
        let (result, context) = (switch(), ThreadWord::Context.get::<()>());
        // SAFETY: T3; this is the pointer with which the caller came.
        unsafe { set_thread_pointer(own) };
        ThreadWord::Context.set(context);
        result
    }

    /// Has the donor run the destructors of its thread-locals, and exit. It may be called again. It fails
    /// if the donor is threadless, and the kernel refuses it a thread. Such a thread inherits the caller's
    /// signal mask, as in [`start`](Self::start).
    ///
    /// # Safety
    /// The donor has started. T4: no job that has used it is suspended, and none will use it again.
    pub(crate) unsafe fn release(&mut self) -> io::Result<()> {
        if self.is_live() {
            set_and_wake(&self.shared().state, RELEASED);
            Ok(())
        } else {
            // SAFETY: T4, by the caller's promise.
            unsafe { threadless::revive(self) }
        }
    }

    /// Waits for a donor that has been released. Gives it back if it has not exited after `timeout`.
    pub(crate) fn join(self, timeout: Duration) -> Result<(), Donor> {
        if self.shared().state.load(Relaxed) != RELEASED {
            return Err(self);
        }
        let now = ClockId::CLOCK_REALTIME.now().expect("the clock exists");
        let limit = now + TimeSpec::from_duration(timeout);
        // SAFETY: K1; this owns the thread. T4: once that has exited, nothing else refers to the record.
        unsafe {
            if libc::pthread_timedjoin_np(self.pthread, ptr::null_mut(), limit.as_ref()) != 0 {
                return Err(self);
            }
            drop(Box::from_raw(self.shared.as_ptr()));
        }
        Ok(())
    }
}

// SAFETY: T2; the record is `Sync`, and a `pthread_t` is only a name.
unsafe impl Send for Donor {}

/// Whether the caller is running with a donor's thread-locals, as an independent thread does.
#[inline(always)]
pub(crate) fn is_borrower() -> bool {
    !ThreadWord::Donor.get::<Shared>().is_null()
}

/// Whether the caller is a borrower that runs on its donor's own kernel thread.
pub(crate) fn is_own_carrier() -> bool {
    // SAFETY: T4; the word is cleared before the donor exits.
    let donor = unsafe { ThreadWord::Donor.get::<Shared>().as_ref() };
    donor.is_some_and(|it| it.borrower.load(Relaxed) == it.pointer.load(Relaxed))
}

/// A job that has run with a donor's pointer calls this as it ends. If it has forked, and this is the
/// child, the process exits (T5).
#[inline(always)]
pub(crate) fn exit_if_forked() {
    if !is_borrower() {
        std::process::exit(0);
    }
}

static FORGET_BORROWER: ChildHook = ChildHook::new(forget_borrower);

extern "C" fn forget_borrower() {
    // SAFETY: T4; the word is cleared before the donor exits.
    if let Some(donor) = unsafe { ThreadWord::Donor.get::<Shared>().as_ref() } {
        rseq::unregister(donor.borrower.load(Relaxed));
        ThreadWord::Donor.set(ptr::null::<Shared>());
    }
}

/// The life of a donor's pthread.
extern "C" fn donate(shared: *mut c_void) -> *mut c_void {
    // SAFETY: T4; the record lives until this thread has been joined.
    let shared = unsafe { &*shared.cast::<Shared>() };
    match prepare(shared) {
        Role::Live => announce_and_sleep(shared),
        Role::Threadless(plan) => plan.lend_without_thread(shared),
        Role::Carrier(serve) => {
            set_and_wake(&shared.state, LENDING);
            serve();
        }
    }
    ThreadWord::clear_all();
    ptr::null_mut()
}

/// It is never inlined, so that its frame does not come between the donor's and the borrower's.
#[inline(never)]
fn prepare(shared: &Shared) -> Role {
    let Job { prepare, role } = *lock(&shared.job).take().expect("a donor starts once");
    prepare();
    if !matches!(role, Role::Carrier(_)) {
        rseq::unregister(thread_pointer());
    }
    shared.tid.store(Tid::current().0, Relaxed);
    shared.pointer.store(thread_pointer(), Relaxed);
    shared.frames.store(arch::stack_pointer(), Relaxed);
    ThreadWord::Donor.set(shared);
    role
}

fn announce_and_sleep(shared: &Shared) {
    set_and_wake(&shared.state, LENDING);
    sleep_while(&shared.state, LENDING);
}

// These two bypass libc, which would write to `errno` (T1). Their futex is not private, because the
// kernel's wake-up at a thread's exit is not.

fn set_and_wake(state: &AtomicU32, value: u32) {
    let address = state.as_ptr().expose_provenance();
    state.store(value, Release);
    // SAFETY: K1; a wake-up reads nothing, so the word may have been freed by now.
    unsafe { arch::system_call(libc::SYS_futex, [address, libc::FUTEX_WAKE as usize, 2]) };
}

fn sleep_while(state: &AtomicU32, value: u32) {
    let address = state.as_ptr().expose_provenance();
    while state.load(Acquire) == value {
        // SAFETY: K1.
        unsafe {
            arch::system_call(libc::SYS_futex, [address, libc::FUTEX_WAIT as usize, value as usize])
        };
    }
}
