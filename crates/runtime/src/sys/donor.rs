//! Thread-locals that can move between kernel threads.
//!
//! Code finds its thread-locals, `errno` and `pthread_self` through the CPU's thread pointer. A
//! *donor* is a real pthread that sleeps, so that other code can run with its pointer. That code then
//! sees its thread-locals at one address, whichever kernel thread it runs on.
//!
//! # Rules
//! - **T1.** From announcing its pointer until its [`Donor`] is dropped, the donor's own kernel
//!   thread uses no thread-local, and has every signal blocked that can be. glibc's own two cannot:
//!   [`setxid`] handles one, and the other comes only from `pthread_cancel`, which the docs forbid.
//! - **T2.** At most one kernel thread at a time runs with a donor's pointer, since lending takes
//!   `&mut Donor`. Whatever passes the `Donor` between threads also orders their accesses.
//! - **T3.** The compiler may reuse a thread-local's address throughout a function. So each function
//!   that uses one runs wholly with one pointer: a job always with its donor's, and a worker's loop
//!   always with its own. The code around a change of pointer uses only [`ThreadWord`]s.
//! - **T4.** A `Donor` is dropped only when no job that has used it is suspended. Its thread then
//!   runs the destructors of the thread-locals, and exits.
//! - **T5.** In the child of a `fork` by a borrower, glibc keeps the donor, and reuses the stack and
//!   thread-locals of the worker. So the job never switches back, and nothing else refers to them.

mod setxid;

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::{io, ptr, thread};

use nix::sys::signal::SigSet;
use nix::sys::time::TimeSpec;
use nix::time::ClockId;

use super::affinity::Tid;
use super::arch::{self, set_thread_pointer, thread_pointer};
use super::clock::{self, Nanos};
use super::fork::ChildHook;
use super::thread_word::ThreadWord;
use super::threads::ThreadFactory;

/// Only the destructors of thread-locals run on a donor's stack.
const STACK_BYTES: usize = 512 << 10;

const STARTING: u32 = 0;
const LENDING: u32 = 1;
const RELEASED: u32 = 2;

/// The words that tell running work where it is. They go with it to the donor's thread-locals.
const CARRIED: [ThreadWord; 3] = [ThreadWord::Context, ThreadWord::Worker, ThreadWord::Budget];

pub(crate) struct Donor {
    shared: Arc<Shared>,
    thread: Option<thread::JoinHandle<()>>,
}

/// What [`ThreadWord::Donor`] points to.
#[derive(Default)]
#[repr(align(64))]
struct Shared {
    state: AtomicU32,
    tid: AtomicI32,
    pointer: AtomicUsize,
    /// The own pointer of the kernel thread that last borrowed the donor's.
    borrower: AtomicUsize,
    /// For [`setxid`].
    answers_for: AtomicUsize,
}

/// Fails, with the reason, where a thread pointer cannot be lent.
#[inline]
pub(crate) fn check_support() -> Result<(), &'static str> {
    if !cfg!(target_env = "gnu") {
        Err("independent threads need glibc")
    } else if !arch::can_set_thread_pointer() {
        Err("independent threads need the CPU's FSGSBASE instructions, and Linux 5.9 or later")
    } else {
        Ok(())
    }
}

impl Donor {
    /// # Panics
    /// Unless [`check_support`] succeeds.
    pub(crate) fn start(threads: &ThreadFactory) -> io::Result<Donor> {
        assert_eq!(check_support(), Ok(()));
        let shared = Arc::new(Shared::default());
        let builder = thread::Builder::new().name("arachne-donor".to_owned());
        let own = Arc::clone(&shared);
        let thread = threads.spawn(builder.stack_size(STACK_BYTES), move || donate(&own))?;
        sleep_while(&shared.state, STARTING);
        setxid::install_handler();
        FORGET_BORROWER.install();
        Ok(Donor { shared, thread: Some(thread) })
    }

    /// Runs `switch` with the donor's thread pointer.
    ///
    /// # Safety
    /// T3: `switch` does nothing but switch to a job that always runs with this donor's pointer, and
    /// does not unwind.
    #[inline(always)]
    pub(crate) unsafe fn lend<R>(&mut self, switch: impl FnOnce() -> R) -> R {
        let (own, words) = (thread_pointer(), CARRIED.map(ThreadWord::get::<()>));
        self.shared.borrower.store(own, Relaxed);
        // SAFETY: T1 and T2 make these thread-locals the caller's alone, and the caller keeps T3.
        unsafe { set_thread_pointer(self.shared.pointer.load(Relaxed)) };
        CARRIED[0].set(words[0]);
        CARRIED[1].set(words[1]);
        CARRIED[2].set(words[2]);
        let (result, context) = (switch(), ThreadWord::Context.get::<()>());
        // SAFETY: T3; this is the pointer with which the caller came.
        unsafe { set_thread_pointer(own) };
        ThreadWord::Context.set(context);
        result
    }

    /// Drops them all, and waits for the destructors of their thread-locals until `deadline`.
    pub(crate) fn retire_all(donors: impl Iterator<Item = Donor>, deadline: Nanos) {
        let threads: Vec<_> = donors.filter_map(|mut donor| donor.thread.take()).collect();
        let limit = clock::until(deadline).and_then(|left| {
            let left = left.min(std::time::Duration::from_secs(u32::MAX.into()));
            Some(ClockId::CLOCK_REALTIME.now().ok()? + TimeSpec::from_duration(left))
        });
        let limit = limit.as_ref().map_or(ptr::null(), |limit| limit.as_ref());
        for thread in threads.into_iter().map(JoinHandleExt::into_pthread_t) {
            // SAFETY: K1; this owns the thread, and either joins or detaches it.
            unsafe {
                if libc::pthread_timedjoin_np(thread as _, ptr::null_mut(), limit) != 0 {
                    libc::pthread_detach(thread as _);
                }
            }
        }
    }
}

impl Drop for Donor {
    fn drop(&mut self) {
        // Detach it while it certainly exists: a borrower may have detached it already.
        self.thread = None;
        set_and_wake(&self.shared.state, RELEASED);
    }
}

/// Whether the caller is running with a donor's pointer.
#[inline(always)]
pub(crate) fn is_lent() -> bool {
    !ThreadWord::Donor.get::<Shared>().is_null()
}

/// A job that has run with a donor's pointer calls this as it ends. If it has forked, and this is the
/// child, the process exits (T5).
#[inline(always)]
pub(crate) fn exit_if_forked() {
    if !is_lent() {
        std::process::exit(0);
    }
}

static FORGET_BORROWER: ChildHook = ChildHook::new(forget_borrower);

extern "C" fn forget_borrower() {
    // SAFETY: T4; the word is cleared before the donor's thread drops its reference.
    if let Some(donor) = unsafe { ThreadWord::Donor.get::<Shared>().as_ref() } {
        unregister_rseq(donor.borrower.load(Relaxed));
        ThreadWord::Donor.set(ptr::null::<Shared>());
    }
}

/// The life of a donor's kernel thread.
fn donate(shared: &Shared) {
    let _ = SigSet::all().thread_block();
    unregister_rseq(thread_pointer());
    shared.tid.store(Tid::current().0, Relaxed);
    shared.pointer.store(thread_pointer(), Relaxed);
    ThreadWord::Donor.set(shared);
    set_and_wake(&shared.state, LENDING);
    sleep_while(&shared.state, LENDING);
    CARRIED.into_iter().chain([ThreadWord::Donor]).for_each(|word| word.set(ptr::null::<()>()));
}

/// This and [`sleep_while`] bypass libc, which would write to `errno` (T1).
fn set_and_wake(state: &AtomicU32, value: u32) {
    const WAKE: libc::c_int = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    state.store(value, Release);
    let arguments = [state.as_ptr().expose_provenance(), WAKE as usize, i32::MAX as usize, 0];
    // SAFETY: K1.
    unsafe { arch::system_call(libc::SYS_futex, arguments) };
}

fn sleep_while(state: &AtomicU32, value: u32) {
    const WAIT: libc::c_int = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    while state.load(Acquire) == value {
        let arguments = [state.as_ptr().expose_provenance(), WAIT as usize, value as usize, 0];
        // SAFETY: K1.
        unsafe { arch::system_call(libc::SYS_futex, arguments) };
    }
}

/// Stops the kernel from writing the caller's CPU to an area among the thread-locals at `pointer`.
///
/// A donor's area would show the donor's CPU to its borrower. Once it is unregistered, `sched_getcpu`
/// and per-CPU allocators ask the kernel instead.
fn unregister_rseq(pointer: usize) {
    const UNREGISTER: usize = 1;
    const ORIGINAL_SIZE: u32 = 32;
    // SAFETY: K1. glibc 2.35 and later export these constants, with these types.
    static OFFSET_AND_SIZE: LazyLock<Option<(isize, u32)>> = LazyLock::new(|| unsafe {
        let find = |name: &std::ffi::CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let offset = find(c"__rseq_offset").cast::<isize>().as_ref()?;
        Some((*offset, *find(c"__rseq_size").cast::<u32>().as_ref()?))
    });
    let Some((offset, size)) = *OFFSET_AND_SIZE else { return };
    let (area, size) = (pointer.wrapping_add_signed(offset), size.max(ORIGINAL_SIZE));
    // SAFETY: K1; the kernel refuses any area but the one that this thread has registered.
    unsafe {
        arch::system_call(libc::SYS_rseq, [area, size as usize, UNREGISTER, arch::RSEQ_SIGNATURE])
    };
}
