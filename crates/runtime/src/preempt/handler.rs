//! The signal that preempts a thread, and its handler.
//!
//! # Rules
//! - **P1.** The handler suspends only an independent thread that is in its own closure, on its own stack, and has its
//!   runner's signal mask. To such a thread that is no more than what the kernel does to a pthread.
//! - **P2.** It never does so while the thread has a pointer to its runner or worker, or is switching stacks.

#![allow(unsafe_code)]

use std::num::NonZero;
use std::sync::OnceLock;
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
use crate::sys::donor::setxid;
use crate::sys::preemptible::{self, NoPreemption};
use crate::sys::signal::{action_of, call_handler, set_action};
use crate::sys::signal_frame::{FrameMove, adopt_frames, continue_in};
use crate::sys::{donor, pin_mark};
use crate::worker::current::{with_runner, worker};

/// The kernel's form of a set of signals, with which libc's begins.
type Mask = u64;

/// In place of the sender's user id, it tells our signals from the program's.
const OURS: u32 = 0xA7AC_4E00;

/// A `siginfo_t` as `sigqueue` fills it.
#[derive(Default)]
#[repr(C)]
struct Message {
    signal: c_int,
    error: c_int,
    code: [c_int; 2],
    sender: [u32; 2],
    /// When the turn began that it is meant for.
    since: Nanos,
    unused: [u64; 12],
}

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The program may install a handler over ours, and then call ours from it, or put ours back. So each action that ours replaces
/// has an entry point of its own, which passes the program's signals on to that one.
const ENTRIES: [Handler; 6] = [
    on_signal::<0>,
    on_signal::<1>,
    on_signal::<2>,
    on_signal::<3>,
    on_signal::<4>,
    on_signal::<5>,
];
static REPLACED: [OnceLock<libc::sigaction>; ENTRIES.len()] =
    [const { OnceLock::new() }; ENTRIES.len()];

/// Unblocks the signal on the caller, and so on the threads that it starts afterwards.
pub(crate) fn prepare() {
    setxid::find_setuid_flags();
    let _ = SigSet::from(Signal::SIGURG).thread_unblock();
}

/// Asks a kernel thread of this process to suspend the turn that began at `since`.
pub(super) fn send(Tid(thread): Tid, since: Nanos) {
    if !install() {
        return;
    }
    let (process, code) = (process::id(), [libc::SI_QUEUE, 0]);
    let message =
        Message { signal: SIGURG, code, sender: [process, OURS], since, ..Message::default() };
    // SAFETY: K1; a message is as large as a `siginfo_t`, and the signal can reach no other process.
    unsafe {
        libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, thread, SIGURG, &raw const message)
    };
}

/// Ours must be the handler that the kernel calls. Fails if the program has had too many of its own.
fn install() -> bool {
    let mut action = action_of(SIGURG);
    if ENTRIES.iter().any(|&entry| entry as usize == action.sa_sigaction) {
        return true;
    }
    let is_for_it = |it: &OnceLock<libc::sigaction>| {
        it.get_or_init(|| action).sa_sigaction == action.sa_sigaction
    };
    let Some(at) = REPLACED.iter().position(is_for_it) else { return false };
    let restart = if is_handler(&action) { action.sa_flags & SA_RESTART } else { SA_RESTART };
    (action.sa_sigaction, action.sa_flags) =
        (ENTRIES[at] as usize, SA_SIGINFO | SA_ONSTACK | restart);
    action.sa_mask = *SigSet::all().as_ref();
    set_action(SIGURG, &action);
    true
}

fn is_handler(action: &libc::sigaction) -> bool {
    !matches!(action.sa_sigaction, SIG_DFL | SIG_IGN)
}

unsafe extern "C" fn on_signal<const AT: usize>(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: K3; the arguments are the kernel's. K8: this frame has no variable in memory, so it may be left behind.
    unsafe {
        if let Some(frame) = handle(&REPLACED[AT], signal, info, context) {
            continue_in(frame.get(), suspend);
        }
    }
}

/// Passes on a signal of the program's. For one of ours that may suspend the thread, gives the frame's copy on its stack.
///
/// # Safety
/// K3, and as for [`FrameMove::copy`].
unsafe fn handle(
    replaced: &OnceLock<libc::sigaction>,
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) -> Option<NonZero<usize>> {
    let message = info.cast::<Message>();
    // SAFETY: K3 and K8, by the caller's promise.
    unsafe {
        if (*message).code[0] == libc::SI_QUEUE && (*message).sender[1] == OURS {
            let context = context.cast::<ucontext_t>();
            let mask = (&raw const (*context).uc_sigmask).cast::<Mask>().read();
            if may_suspend((*message).since, mask) {
                return Some(FrameMove::to(stack::current_stack()?, context)?.copy());
            }
        } else if let Some(action) = replaced.get().filter(|it| is_handler(it)) {
            let wants_info = action.sa_flags & SA_SIGINFO != 0;
            call_handler(action.sa_sigaction, wants_info, signal, info, context);
        }
    }
    None
}

/// P1 and P2. `mask` is that of the interrupted code. Any but the runner's belongs to the kernel thread, or to another handler.
fn may_suspend(since: Nanos, mask: Mask) -> bool {
    // SAFETY: K1; libc's set begins with the kernel's.
    let bits = |set: SigSet| unsafe { ptr::from_ref(set.as_ref()).cast::<Mask>().read() };
    preemptible::get()
        && donor::is_borrower()
        && !setxid::may_be_in_setuid(since)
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
    // SAFETY: K1, K3, K5 and K8. The context is the thread's own, and what is written there applies when this returns.
    unsafe {
        let mask = (&raw mut (*context).uc_sigmask).cast::<Mask>();
        replace_mask(mask);
        with_runner(|runner| runner.scheduler.settings.float_mode.replace_current());
        current::suspend_preempted();
        // This may be another kernel thread, which must keep its own mask and alternate stack.
        *mask = Mask::MAX;
        replace_mask(mask);
        adopt_frames(context, stack::current_stack().map_or(0, |it| it.end));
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
