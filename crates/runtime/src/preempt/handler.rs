//! The signal that preempts a thread, and its handler.
//!
//! # Rules
//! - **P1.** The handler suspends only an independent thread that is in its own closure, on its own stack, and outside all
//!   other handlers. To such a thread that is no more than what the kernel does to a pthread.
//! - **P2.** It never does so while the thread has a pointer to its runner or worker, or is switching stacks.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, process, ptr};

use libc::{SA_ONSTACK, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, SIG_SETMASK, SIGURG};
use libc::{c_int, c_void, siginfo_t, ucontext_t};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};

use crate::context::current;
use crate::stack;
use crate::sys::affinity::Tid;
use crate::sys::arch::system_call;
use crate::sys::clock::Nanos;
use crate::sys::preemptible::{self, NoPreemption};
use crate::sys::signal::{action_of, call_handler, set_action};
use crate::sys::signal_frame::FrameMove;
use crate::sys::{donor, pin_mark};
use crate::worker::current::worker;

/// The kernel's form of a set of signals, with which libc's begins.
type Mask = u64;

/// In place of the sender's user id, it tells our signals from the program's.
const OURS: u32 = 0xA7AC_4E00;

/// A `siginfo_t` as `sigqueue` fills it.
#[derive(Default)]
#[repr(C)]
struct Message {
    signal: c_int,
    /// For the program's signals, how many of its handlers have passed this one on to ours.
    error: c_int,
    code: [c_int; 2],
    sender: [u32; 2],
    /// When the turn began that it is meant for.
    since: Nanos,
    unused: [u64; 12],
}

/// A handler of the program's, with those that it had before.
struct Replaced {
    action: libc::sigaction,
    earlier: Option<&'static Replaced>,
}

/// Its records are never freed.
static REPLACED: AtomicPtr<Replaced> = AtomicPtr::new(ptr::null_mut());

/// The threads that the caller starts afterwards can get the signal too.
pub(crate) fn unblock_signal() {
    let _ = SigSet::from(Signal::SIGURG).thread_unblock();
}

/// Asks a kernel thread of this process to suspend the turn that began at `since`.
pub(super) fn send(Tid(thread): Tid, since: Nanos) {
    install();
    let (process, code) = (process::id(), [libc::SI_QUEUE, 0]);
    let message =
        Message { signal: SIGURG, code, sender: [process, OURS], since, ..Message::default() };
    // SAFETY: K1; a message is as large as a `siginfo_t`, and the signal can reach no other process.
    unsafe {
        libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, thread, SIGURG, &raw const message)
    };
}

/// Ours must be the handler that the kernel calls, and the program may install its own at any time.
fn install() {
    let (mut action, ours) = (action_of(SIGURG), on_signal as *const () as usize);
    if action.sa_sigaction == ours {
        return;
    }
    let earlier = replaced(0);
    if earlier.is_none_or(|it| it.action.sa_sigaction != action.sa_sigaction) {
        REPLACED.store(Box::into_raw(Box::new(Replaced { action, earlier })), SeqCst);
    }
    (action.sa_sigaction, action.sa_flags) = (ours, SA_SIGINFO | SA_ONSTACK | SA_RESTART);
    action.sa_mask = *SigSet::all().as_ref();
    set_action(SIGURG, &action);
}

/// The program's latest handler but `skipped`.
fn replaced(skipped: usize) -> Option<&'static Replaced> {
    // SAFETY: K3; a record is complete before it is stored, and lives for ever.
    std::iter::successors(unsafe { REPLACED.load(SeqCst).as_ref() }, |it| it.earlier).nth(skipped)
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let message = info.cast::<Message>();
    // SAFETY: K3; the kernel passes a valid `info` and `context`. K8: this frame owns nothing.
    unsafe {
        if (*message).code[0] == libc::SI_QUEUE && (*message).sender[1] == OURS {
            let context = context.cast::<ucontext_t>();
            if may_suspend(
                (*message).since,
                (&raw const (*context).uc_sigmask).cast::<Mask>().read(),
            ) && let Some(frame) =
                stack::current_stack().and_then(|it| FrameMove::to(it, context))
            {
                frame.continue_in(suspend);
            }
        } else if let Some(Replaced { action, .. }) = replaced((*message).error as usize)
            && !matches!(action.sa_sigaction, SIG_DFL | SIG_IGN)
        {
            (*message).error += 1;
            call_handler(
                action.sa_sigaction,
                action.sa_flags & SA_SIGINFO != 0,
                signal,
                info,
                context,
            );
        }
    }
}

/// P1 and P2. `mask` is that of the interrupted code. Any but the runner's belongs to the kernel thread, or to another handler.
fn may_suspend(since: Nanos, mask: Mask) -> bool {
    // SAFETY: K1; libc's set begins with the kernel's.
    let bits = |set: SigSet| unsafe { ptr::from_ref(set.as_ref()).cast::<Mask>().read() };
    preemptible::get()
        && donor::is_borrower()
        && stack::uses_slow_path()
        && current::existing().is_some_and(|it| !it.is_task() && !it.is_kernel_thread())
        && worker().is_some_and(|worker| {
            let usual = worker.scheduler.settings.threads.signal_mask();
            (mask == bits(usual) || mask == bits(pin_mark::with(usual)))
                && worker.shared.status.is_in_period(since)
                && worker.shared.preempted.has_room()
        })
}

/// The rest of the handler, on the thread's own stack.
unsafe extern "C" fn suspend(context: *mut ucontext_t) {
    let (errno, _in_handler) = (Errno::last_raw(), NoPreemption::begin());
    // SAFETY: K1, K3 and K8. The context is the thread's own, and what is written there applies when this returns.
    unsafe {
        let mask = (&raw mut (*context).uc_sigmask).cast::<Mask>();
        replace_mask(mask);
        current::suspend_preempted();
        // This may be another kernel thread, which must keep its own mask and alternate stack.
        *mask = Mask::MAX;
        replace_mask(mask);
        libc::sigaltstack(ptr::null(), &raw mut (*context).uc_stack);
    }
    Errno::set_raw(errno);
}

/// Exchanges the kernel thread's mask with this one.
///
/// # Safety
/// K1.
unsafe fn replace_mask(mask: *mut Mask) {
    let (how, mask) = (SIG_SETMASK as usize, mask.expose_provenance());
    // SAFETY: K1, by the caller's promise.
    unsafe { system_call(libc::SYS_rt_sigprocmask, [how, mask, mask, mem::size_of::<Mask>()]) };
}
