//! Keeps `setuid` and its kin working while thread pointers are lent.
//!
//! Linux keeps credentials for each kernel thread. So glibc sends a signal of its own to every other
//! pthread, whose handler makes the call, and marks that pthread as done. It finds the pthread through
//! the thread pointer, so a worker that is borrowing one would mark the donor, and be signalled again
//! for ever. This module wraps that handler.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};

use super::Shared;
use super::threadless::{NEW_THREAD, clone};
use crate::sys::affinity::Tid;
use crate::sys::arch::{self, set_thread_pointer, thread_pointer};
use crate::sys::clock::{self, Nanos};
use crate::sys::signal::call_handler;
use crate::sys::thread_word::ThreadWord;

const SIGSETXID: c_int = 33;

/// glibc sets this in every other pthread's flags before it sends the first signal, and each handler clears its own.
const AWAITS_SIGNAL: i32 = 0x40;

static GLIBCS_HANDLER: AtomicUsize = AtomicUsize::new(0);
/// Where those flags lie from a thread pointer, or zero if glibc does not say.
static FLAGS_OFFSET: AtomicUsize = AtomicUsize::new(0);
static LAST_SIGNAL_AT: AtomicU64 = AtomicU64::new(0);

/// Whether the caller, which is a borrower, may have begun a `setuid` after `since`. That call must end on the kernel thread
/// where it began. It is async-signal-safe.
pub(crate) fn may_be_in_setuid(since: Nanos) -> bool {
    let offset = FLAGS_OFFSET.load(Relaxed);
    // SAFETY: T4, and the pthread of the kernel thread that is running the caller is alive. glibc's accesses are atomic too.
    let flags = unsafe { ThreadWord::Donor.get::<Shared>().as_ref() }.filter(|_| offset != 0).map(
        |donor| unsafe {
            (*ptr::with_exposed_provenance::<AtomicI32>(
                donor.borrower.load(Relaxed).wrapping_add(offset),
            ))
            .load(SeqCst)
        },
    );
    flags.is_some_and(|flags| flags & AWAITS_SIGNAL != 0) || LAST_SIGNAL_AT.load(SeqCst) >= since
}

/// Call it before [`may_be_in_setuid`], which may otherwise miss the first microseconds of a call.
pub(crate) fn find_setuid_flags() {
    // SAFETY: K1. glibc describes the field to debuggers by its width, count and offset.
    unsafe {
        let field = libc::dlsym(libc::RTLD_DEFAULT, c"_thread_db_pthread_cancelhandling".as_ptr());
        if let Some(&[32, 1, offset]) = field.cast::<[u32; 3]>().as_ref() {
            let to_pthread = (libc::pthread_self() as usize).wrapping_sub(thread_pointer());
            FLAGS_OFFSET.store(to_pthread.wrapping_add(offset as usize), Relaxed);
        }
    }
}

/// Call it after a pthread has been created, which makes glibc install its own handler.
pub(super) fn install_handler() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // The kernel's `struct sigaction`, which begins with the handler and ends with the mask. glibc's
        // function refuses this signal.
        let mut action = [0usize; 4];
        let (none, mask_bytes) = (ptr::null::<()>(), size_of::<u64>());
        // SAFETY: K1 and K3; the new handler has the signature of the old one.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, SIGSETXID, none, &raw mut action, mask_bytes);
            if !matches!(action[0], libc::SIG_DFL | libc::SIG_IGN) {
                GLIBCS_HANDLER.store(action[0], SeqCst);
                // No handler of the program's may run while ours has changed the pointer.
                (action[0], action[3]) = (on_signal as *const () as usize, usize::MAX);
                libc::syscall(
                    libc::SYS_rt_sigaction,
                    SIGSETXID,
                    &raw const action,
                    none,
                    mask_bytes,
                );
            }
        }
    });
}

/// glibc's functions refuse this signal. While it is blocked, another thread's `setuid` waits.
pub(super) fn set_blocked(is_blocked: bool) {
    let how = if is_blocked { libc::SIG_BLOCK } else { libc::SIG_UNBLOCK };
    let mask: u64 = 1 << (SIGSETXID - 1);
    let arguments = [how as usize, ptr::from_ref(&mask).expose_provenance(), 0, size_of_val(&mask)];
    // SAFETY: K1.
    unsafe { arch::system_call(libc::SYS_rt_sigprocmask, arguments) };
}

/// Returns once any `setuid` that has already begun has ended.
///
/// That call may have read a donor's real id, and would wait for ever if that kernel thread exited without
/// answering. It holds the lock on glibc's list of threads throughout, which starting a thread takes too.
pub(super) fn await_call_in_progress() {
    extern "C" fn do_nothing(_: *mut c_void) -> *mut c_void {
        ptr::null_mut()
    }
    let mut thread = MaybeUninit::uninit();
    // SAFETY: K1. Even a call that fails has taken the lock, to look for a cached stack.
    unsafe {
        if libc::pthread_create(thread.as_mut_ptr(), ptr::null(), do_nothing, ptr::null_mut()) == 0
        {
            libc::pthread_join(thread.assume_init(), ptr::null_mut());
        }
    }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    LAST_SIGNAL_AT.fetch_max(clock::now(), SeqCst);
    let (found, tid) = (thread_pointer(), Tid::current().0);
    // SAFETY: T4; the word is cleared before the donor exits.
    let pointer = match unsafe { ThreadWord::Donor.get::<Shared>().as_ref() } {
        None => found,
        Some(donor) if donor.tid.load(Relaxed) == tid => match donor.answers_for.swap(0, SeqCst) {
            0 => found,
            worker => worker,
        },
        // The borrower has called `setuid` itself. glibc takes it for the donor, so it will make the
        // call on this kernel thread, and send the donor nothing. The two must swap parts.
        // SAFETY: K3; the kernel passes a valid `context`.
        Some(donor) if unsafe { has_just_signalled(tid, context) } => {
            let (worker, own_thread) = (donor.borrower.load(Relaxed), donor.tid.load(Relaxed));
            if own_thread != 0 {
                donor.answers_for.store(worker, SeqCst);
                // SAFETY: K1.
                unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), own_thread, signal) };
                return;
            // SAFETY: K3; the kernel passes a valid `info`.
            } else if unsafe { answer_on_new_thread(worker, info) } {
                return;
            }
            worker
        }
        Some(donor) => donor.borrower.load(Relaxed),
    };
    // SAFETY: K3 and T3. glibc's handler uses only atomic fields of the pthread that `pointer` names,
    // which glibc keeps alive until that handler has run.
    unsafe {
        set_thread_pointer(pointer);
        call_handler(GLIBCS_HANDLER.load(SeqCst), true, signal, info, context);
        set_thread_pointer(found);
    }
}

/// Has a kernel thread that exists only for that answer for the pthread at `pointer`, and waits for it.
/// Answering here would make the call twice on this kernel thread, and a second `setuid` can change more than
/// the first. Returns false if the kernel refuses the thread.
///
/// # Safety
/// The caller is [`on_signal`], and `info` is its argument.
// Its frame would overflow the small signal stack of a std thread, on which the handler runs too.
#[inline(never)]
unsafe fn answer_on_new_thread(pointer: usize, info: *mut libc::siginfo_t) -> bool {
    unsafe extern "C" fn answer(info: *mut c_void) -> c_int {
        let handler = GLIBCS_HANDLER.load(SeqCst);
        // SAFETY: K3 and T3, as in `on_signal`. That handler does not read its context.
        unsafe { call_handler(handler, true, SIGSETXID, info.cast(), ptr::null_mut()) };
        0
    }
    let mut stack = MaybeUninit::<[u128; 1024]>::uninit();
    let (flags, none) = (NEW_THREAD | libc::CLONE_VFORK, ptr::null_mut::<c_void>());
    // SAFETY: K1; the caller waits until the thread has left the stack. That thread has every signal blocked.
    unsafe {
        clone(answer, stack.as_mut_ptr().add(1).cast(), flags, info.cast(), none, pointer, none) > 0
    }
}

/// Whether the interrupted code was sending this signal to its own kernel thread. Such a signal is
/// delivered as the `tgkill` returns, with the call's arguments still in their registers.
///
/// # Safety
/// `context` is the third argument of a signal handler.
unsafe fn has_just_signalled(tid: i32, context: *mut c_void) -> bool {
    let mut context = context.cast_const().cast();
    // SAFETY: K3, by the caller's promise. An outer context is in a frame that the kernel has just made.
    let [second, third] = unsafe {
        // Another signal may be delivered at the same moment, with this one on top of it.
        while let Some(outer) = arch::context_of_starting_handler(&*context) {
            context = outer;
        }
        arch::second_and_third_arguments(&*context)
    };
    (second as i32, third as i32) == (tid, SIGSETXID)
}
