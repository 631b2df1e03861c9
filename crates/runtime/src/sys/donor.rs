//! Thread-locals that can move between kernel threads.
//!
//! Code finds its thread-locals, `errno` and `pthread_self` through the CPU's thread pointer. A
//! *donor* is a real pthread that sleeps, so that other code can run with its pointer. That code then
//! sees its thread-locals at one address, whichever kernel thread it runs on.
//!
//! # Rules
//! - **T1.** From announcing its pointer until its [`Donor`] is dropped, the donor's own kernel
//!   thread uses no thread-local, and has every signal blocked that can be. For the one that cannot,
//!   see [`setxid`].
//! - **T2.** At most one kernel thread at a time runs with a donor's pointer, since lending takes
//!   `&mut Donor`. Whatever passes the `Donor` between threads also orders their accesses.
//! - **T3.** The compiler may reuse a thread-local's address throughout a function. So each function
//!   that uses one runs wholly with one pointer: a job always with its donor's, and a worker's loop
//!   always with its own. The code around a change of pointer uses only [`ThreadWord`]s.
//! - **T4.** A `Donor` is dropped only when no job that has used it is suspended. Its thread then
//!   runs the destructors of the thread-locals, and exits.

mod setxid;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
use std::{io, ptr, thread};

use nix::sys::signal::SigSet;

use super::affinity::Tid;
use super::arch::{self, set_thread_pointer, thread_pointer};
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

    /// As a drop, for a caller that wants to wait for the destructors.
    pub(crate) fn retire(mut self) -> thread::JoinHandle<()> {
        self.thread.take().expect("only this takes it")
    }
}

impl Drop for Donor {
    fn drop(&mut self) {
        set_and_wake(&self.shared.state, RELEASED);
    }
}

/// The life of a donor's kernel thread.
fn donate(shared: &Shared) {
    let _ = SigSet::all().thread_block();
    unregister_rseq();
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

/// The kernel writes a thread's CPU to an area among its thread-locals, which would show the donor's
/// CPU to its borrower. Once that area is unregistered, `sched_getcpu` and per-CPU allocators ask the
/// kernel instead.
fn unregister_rseq() {
    const UNREGISTER: usize = 1;
    const ORIGINAL_SIZE: u32 = 32;
    // SAFETY: K1. glibc 2.35 and later export these constants, with these types.
    let (Some(&offset), Some(&size)) = (unsafe {
        let find = |name: &std::ffi::CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (
            find(c"__rseq_offset").cast::<isize>().as_ref(),
            find(c"__rseq_size").cast::<u32>().as_ref(),
        )
    }) else {
        return;
    };
    let (area, size) = (thread_pointer().wrapping_add_signed(offset), size.max(ORIGINAL_SIZE));
    // SAFETY: K1; the kernel refuses any area but the one that this thread has registered.
    unsafe {
        arch::system_call(libc::SYS_rseq, [area, size as usize, UNREGISTER, arch::RSEQ_SIGNATURE])
    };
}
