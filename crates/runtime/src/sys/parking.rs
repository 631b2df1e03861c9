//! Parking a kernel thread in a signal handler, so that it leaves its CPU to others.
//!
//! That is sound anywhere, since the kernel could preempt the thread there too. But it may hold a
//! lock that whoever would resume it needs, such as the allocator's. So it parks only for a limited
//! time.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use libc::{SA_ONSTACK, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, siginfo_t};
use nix::errno::Errno;

use super::affinity::Tid;
use super::atomics::lock;
use super::signal::{action_of, call_handler, set_action};

/// It is ignored by default, debuggers pass it on without stopping, and a spurious one does no harm.
pub(crate) const SIGNAL: c_int = libc::SIGURG;
pub(crate) const LONGEST_PARK: Duration = Duration::from_millis(4);

/// The high bits of the value that our signals carry. The low bits are the index of a [`Slot`].
const TAG: usize = 0xA7AC_0000;
pub(crate) const SLOTS: usize = 1 << 13;

const RUNNING: u32 = 0;
const REQUESTED: u32 = 1;
const PARKED: u32 = 2;

static STATES: [AtomicU32; SLOTS] = [const { AtomicU32::new(RUNNING) }; SLOTS];
static REPLACED: OnceLock<libc::sigaction> = OnceLock::new();
/// Held while the runtime changes the signal's action.
static INSTALLING: Mutex<()> = Mutex::new(());
/// The handler through which the signal is known to reach ours, without reaching the program's.
static TRUSTED_HANDLER: AtomicUsize = AtomicUsize::new(SIG_DFL);

/// One thread's parking state.
#[derive(Clone, Copy)]
pub(crate) struct Slot(pub(crate) usize);

impl Slot {
    /// Parks `thread` soon, until it is resumed or [`LONGEST_PARK`] has passed. It does nothing if the
    /// program has since installed a handler of its own.
    pub(crate) fn park(self, Tid(thread): Tid) {
        REPLACED.get().is_none().then(install_handler);
        if !is_handled()
            || STATES[self.0].compare_exchange(RUNNING, REQUESTED, SeqCst, SeqCst).is_err()
        {
            return;
        }
        let pid = std::process::id() as c_int;
        let info = Queued {
            signal: SIGNAL,
            code: libc::SI_QUEUE,
            pid,
            value: TAG | self.0,
            ..Queued::default()
        };
        // SAFETY: K1; the signal can reach no other process.
        if unsafe {
            libc::syscall(libc::SYS_rt_tgsigqueueinfo, pid, thread, SIGNAL, &raw const info)
        } != 0
        {
            self.resume();
        }
    }

    pub(crate) fn resume(self) {
        if STATES[self.0].swap(RUNNING, SeqCst) == PARKED {
            futex(&STATES[self.0], libc::FUTEX_WAKE, 1, ptr::null());
        }
    }

    pub(crate) fn is_asleep(self) -> bool {
        STATES[self.0].load(SeqCst) == PARKED
    }

    /// Whether the thread is parked, or has been asked to be. A request is lost if the same signal was
    /// already pending.
    pub(crate) fn is_parked(self) -> bool {
        STATES[self.0].load(SeqCst) != RUNNING
    }
}

/// The layout of a `siginfo_t` for a signal that carries a value.
#[derive(Default)]
#[repr(C)]
struct Queued {
    signal: c_int,
    errno: c_int,
    code: c_int,
    padding: c_int,
    pid: c_int,
    uid: u32,
    value: usize,
    rest: [usize; 12],
}

const _: () = assert!(size_of::<Queued>() == size_of::<siginfo_t>());

fn is_handled() -> bool {
    action_of(SIGNAL).sa_sigaction == TRUSTED_HANDLER.load(SeqCst)
}

/// Runs `install`, which may put a handler of the runtime's over this module's, and must chain to it.
#[cfg(feature = "backtrace")]
pub(super) fn chain<R>(install: impl FnOnce() -> R) -> R {
    let _installing = lock(&INSTALLING);
    let (was_handled, result) = (REPLACED.get().is_some() && is_handled(), install());
    was_handled.then(|| TRUSTED_HANDLER.store(action_of(SIGNAL).sa_sigaction, SeqCst));
    result
}

fn install_handler() {
    let _installing = lock(&INSTALLING);
    let replaced = *REPLACED.get_or_init(|| action_of(SIGNAL));
    // The program may rely on its own handler to interrupt system calls.
    let has_handler = !matches!(replaced.sa_sigaction, SIG_DFL | SIG_IGN);
    let restart = if has_handler { replaced.sa_flags & SA_RESTART } else { SA_RESTART };
    let (sa_sigaction, sa_flags) =
        (on_signal as *const () as usize, SA_SIGINFO | SA_ONSTACK | restart);
    set_action(SIGNAL, &libc::sigaction { sa_sigaction, sa_flags, ..replaced });
    TRUSTED_HANDLER.store(sa_sigaction, SeqCst);
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: K3; the kernel passes a whole `siginfo_t`. A handler that chains to this one may pass null.
    let queued = unsafe { info.cast::<Queued>().as_ref() }.filter(|it| it.code == libc::SI_QUEUE);
    if let Some(state) = queued.and_then(|queued| STATES.get(queued.value ^ TAG)) {
        if state.compare_exchange(REQUESTED, PARKED, SeqCst, SeqCst).is_ok() {
            let errno = Errno::last_raw();
            let limit = nix::sys::time::TimeSpec::from_duration(LONGEST_PARK);
            futex(state, libc::FUTEX_WAIT, PARKED, limit.as_ref());
            let _ = state.compare_exchange(PARKED, RUNNING, SeqCst, SeqCst);
            Errno::set_raw(errno);
        }
    } else if let Some(replaced) = REPLACED.get()
        && !matches!(replaced.sa_sigaction, SIG_DFL | SIG_IGN)
    {
        let takes_info = replaced.sa_flags & SA_SIGINFO != 0;
        // SAFETY: K3.
        unsafe { call_handler(replaced.sa_sigaction, takes_info, signal, info, context) };
    }
}

fn futex(word: &AtomicU32, operation: c_int, value: u32, timeout: *const libc::timespec) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: K1.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}
