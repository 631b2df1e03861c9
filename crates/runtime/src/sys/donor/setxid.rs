//! Keeps `setuid` and its kin working while thread pointers are lent.
//!
//! Linux keeps credentials for each kernel thread. So glibc sends a signal of its own to every other
//! pthread, whose handler makes the call, and marks that pthread as done. It finds the pthread through
//! the thread pointer, so a worker that is borrowing one would mark the donor, and be signalled again
//! for ever. This module wraps that handler.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Shared;
use crate::sys::affinity::Tid;
use crate::sys::arch::{self, set_thread_pointer, thread_pointer};
use crate::sys::signal::call_handler;
use crate::sys::thread_word::ThreadWord;

const SIGSETXID: c_int = 33;

static GLIBCS_HANDLER: AtomicUsize = AtomicUsize::new(0);

/// Call it after a pthread has been created, which makes glibc install its own handler.
pub(super) fn install_handler() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // The kernel's `struct sigaction`, which begins with the handler. glibc's function refuses
        // this signal.
        let mut action = [0usize; 4];
        let (none, mask_bytes) = (ptr::null::<()>(), size_of::<u64>());
        // SAFETY: K1 and K3; only the handler changes, and it has the signature of the old one.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, SIGSETXID, none, &raw mut action, mask_bytes);
            if !matches!(action[0], libc::SIG_DFL | libc::SIG_IGN) {
                GLIBCS_HANDLER.store(action[0], SeqCst);
                action[0] = on_signal as *const () as usize;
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

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let (found, tid) = (thread_pointer(), Tid::current().0);
    // SAFETY: T4; the word is cleared before the donor's thread drops its reference.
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
            donor.answers_for.store(donor.borrower.load(Relaxed), SeqCst);
            // SAFETY: K1.
            unsafe {
                libc::syscall(libc::SYS_tgkill, libc::getpid(), donor.tid.load(Relaxed), signal)
            };
            return;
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
