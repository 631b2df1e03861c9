//! What a pthread inherits and keeps, and a thread pointer does not carry: its floating-point mode, its signal
//! mask, and its credentials.
//!
//! An independent thread puts the first two in place at the start of each turn, and its worker's at the end.
//! The mask takes system calls, so that is done only for a thread that may have changed it.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use arachne::Handle;
use arachne::internal::{self, Credentials, FloatMode, system_call};

use crate::boundary::{Errno, Result, misuse};
use crate::runtime::HANDLE;

/// The kernel's form of a set of signals.
type Mask = u64;

/// The mode of a thread that inherits no other.
static USUAL_MODE: OnceLock<FloatMode> = OnceLock::new();

thread_local! {
    /// The mode that the current turn found.
    static WORKERS_MODE: Cell<Option<FloatMode>> = const { Cell::new(None) };
    static MAY_HAVE_OWN_MASK: Cell<bool> = const { Cell::new(false) };
}

/// Call it before the runtime is built.
pub(crate) fn install_hook() {
    USUAL_MODE.get_or_init(FloatMode::current);
    internal::around_independent_switch(around_switch);
}

/// Call it before the caller changes its signal mask. It is async-signal-safe.
pub(crate) fn note_change_of_mask() {
    if internal::is_independent() {
        MAY_HAVE_OWN_MASK.set(true);
    }
}

/// What a new independent thread takes from its creator, if that is anything unusual.
pub(crate) struct Inherited {
    mode: FloatMode,
    mask: Option<Mask>,
    credentials: Option<Credentials>,
}

impl Inherited {
    #[inline(never)]
    pub(crate) fn from_caller(handle: &Handle) -> Result<Option<Box<Inherited>>> {
        let may_differ = !internal::is_independent() || MAY_HAVE_OWN_MASK.get();
        let mask = may_differ.then(mask_to_inherit).flatten();
        let credentials = Credentials::are_callers_own().then(|| Credentials::of_caller(handle));
        let credentials = credentials.transpose().map_err(|error| match Errno::from(error) {
            Errno(libc::ENOTSUP) => misuse(
                libc::ENOTSUP,
                "where threads run on OS threads of their own, one that has changed its credentials \
                 or namespaces cannot pass them on",
            ),
            errno => errno,
        })?;
        let mode = FloatMode::current();
        let is_usual = USUAL_MODE.get() == Some(&mode) && mask.is_none() && credentials.is_none();
        Ok((!is_usual).then(|| Box::new(Inherited { mode, mask, credentials })))
    }
}

/// The caller's mask, unless that is the workers'. It gains their mark, if they are pinned, which a caller on an OS
/// thread lacks. Otherwise every switch would change the mask, and what the thread starts would keep its pin.
fn mask_to_inherit() -> Option<Mask> {
    let workers = workers_mask()?;
    Some(current_mask() | workers & 1 << (internal::PIN_MARK as c_int - 1))
        .filter(|&mask| mask != workers)
}

/// An independent thread calls this first.
#[inline(never)]
pub(crate) fn begin(inherited: Option<Box<Inherited>>) {
    let Some(Inherited { mode, mask, credentials }) = inherited.map(|it| *it) else {
        return enter_mode(USUAL_MODE.get().copied());
    };
    enter_mode(Some(mode));
    if let Some(credentials) = credentials {
        credentials.adopt();
    }
    if let Some(mask) = mask {
        MAY_HAVE_OWN_MASK.set(true);
        set_mask(mask);
    }
}

/// And this last. The signals that are still pending for it end with it.
#[inline(never)]
pub(crate) fn end() {
    // In a forked child, there is no worker to return to.
    if internal::is_independent() {
        internal::end_preemption();
        drop(leave_mask());
        leave_mode();
    }
}

fn around_switch(switch: &mut dyn FnMut()) {
    let (mode, signals) = (leave_mode(), leave_mask());
    switch();
    enter_mode(mode);
    if let Some(Signals { mask, pending }) = signals {
        MAY_HAVE_OWN_MASK.set(true);
        set_mask(mask);
        pending.iter().for_each(send_to_caller);
    }
}

fn enter_mode(own: Option<FloatMode>) {
    // SAFETY: F6.
    WORKERS_MODE.set(own.map(|mode| unsafe { mode.replace_current() }));
}

/// Returns the thread's own, unless it is before [`begin`] or after [`end`].
fn leave_mode() -> Option<FloatMode> {
    // SAFETY: F6.
    WORKERS_MODE.take().map(|mode| unsafe { mode.replace_current() })
}

/// The signal state of a thread that is not running.
struct Signals {
    mask: Mask,
    pending: Vec<libc::siginfo_t>,
}

/// Puts the worker's mask back. Returns `None` if that was the thread's too.
fn leave_mask() -> Option<Signals> {
    let workers = MAY_HAVE_OWN_MASK.take().then(workers_mask)??;
    let mask = Some(current_mask()).filter(|&mask| mask != workers)?;
    // A signal that is pending for this thread would be delivered as soon as the worker's mask was in place.
    let (mut pending, mut for_process) = (Vec::new(), Vec::new());
    while let Some(signal) = take_pending(mask & !workers) {
        let is_own = signal.si_code == libc::SI_TKILL
            || matches!(signal.si_signo, libc::SIGPIPE | libc::SIGXFSZ);
        if is_own { pending.push(signal) } else { for_process.push(signal) }
    }
    set_mask(workers);
    for_process.iter().for_each(send_to_caller);
    Some(Signals { mask, pending })
}

fn workers_mask() -> Option<Mask> {
    let set = internal::worker_signal_mask(HANDLE.get()?);
    // SAFETY: F2; libc's set begins with the kernel's.
    Some(unsafe { ptr::from_ref(&set).cast::<Mask>().read() })
}

fn current_mask() -> Mask {
    let mut mask: Mask = 0;
    change_mask(libc::SIG_BLOCK, ptr::null(), &raw mut mask);
    mask
}

fn set_mask(mask: Mask) {
    change_mask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut());
}

fn change_mask(how: c_int, new: *const Mask, old: *mut Mask) {
    let arguments =
        [how as usize, new.expose_provenance(), old.expose_provenance(), size_of::<Mask>()];
    // SAFETY: F2; the two callers pass a live mask or null.
    unsafe { system_call(libc::SYS_rt_sigprocmask, arguments) };
}

fn take_pending(wanted: Mask) -> Option<libc::siginfo_t> {
    let (mut signal, no_wait) = (MaybeUninit::uninit(), libc::timespec { tv_sec: 0, tv_nsec: 0 });
    let arguments = [
        ptr::from_ref(&wanted).expose_provenance(),
        ptr::from_mut(&mut signal).expose_provenance(),
        ptr::from_ref(&no_wait).expose_provenance(),
        size_of::<Mask>(),
    ];
    // SAFETY: F2; the kernel fills the record if it returns a signal.
    unsafe { (system_call(libc::SYS_rt_sigtimedwait, arguments) > 0).then(|| signal.assume_init()) }
}

fn send_to_caller(signal: &libc::siginfo_t) {
    // SAFETY: F2; the signal can reach only the calling kernel thread.
    unsafe {
        let [process, thread] =
            [libc::SYS_getpid, libc::SYS_gettid].map(|id| system_call(id, []) as usize);
        let record = ptr::from_ref(signal).expose_provenance();
        system_call(
            libc::SYS_rt_tgsigqueueinfo,
            [process, thread, signal.si_signo as usize, record],
        );
    }
}
