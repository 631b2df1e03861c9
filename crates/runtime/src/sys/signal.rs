//! Counts signals, and announces each on an eventfd.
//!
//! A signal has this module's handler only while something listens for it. Afterwards it gets back
//! the action that it had, so that child processes inherit what they would have.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, mem, ptr};

use libc::{SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, c_int, c_void, siginfo_t};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, Signal};

use super::atomics::lock;
use super::fork::PerProcess;

const SIGNALS: usize = 32;

/// It is never read, so edge-triggered epoll reports each write to every listener. It is never
/// closed, because a handler may be about to write to it.
static ANNOUNCER: OnceLock<EventFd> = OnceLock::new();
/// How many signals of any kind have arrived.
static ARRIVALS: AtomicU64 = AtomicU64::new(0);
static STATES: [State; SIGNALS] = [const { State::new() }; SIGNALS];

struct State {
    /// The value of [`ARRIVALS`] after this signal last came.
    last_arrival: AtomicU64,
    listeners: AtomicUsize,
    /// The action that our handler replaced, for as long as the handler may be called.
    replaced: Mutex<Option<libc::sigaction>>,
    /// Copies from `replaced`, for the handler, which cannot take a lock.
    replaced_handler: AtomicUsize,
    replaced_takes_info: AtomicBool,
}

impl State {
    const fn new() -> State {
        State {
            last_arrival: AtomicU64::new(0),
            listeners: AtomicUsize::new(0),
            replaced: Mutex::new(None),
            replaced_handler: AtomicUsize::new(SIG_DFL),
            replaced_takes_info: AtomicBool::new(false),
        }
    }
}

/// A new descriptor on which epoll reports an edge whenever a signal that is listened for arrives.
pub(crate) fn announcements() -> io::Result<OwnedFd> {
    let announcer = match ANNOUNCER.get() {
        Some(announcer) => announcer,
        None => {
            let made = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            ANNOUNCER.get_or_init(|| made)
        }
    };
    announcer.as_fd().try_clone_to_owned()
}

/// Hears one signal for as long as it lives.
pub(crate) struct Listener {
    signal: c_int,
    /// The latest arrival that has been taken.
    taken: AtomicU64,
    receiver: PerProcess<Receiver>,
}

/// A thread that has a signal unblocked, for a program that was started with it blocked. No other thread's mask changes.
struct Receiver(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Receiver {
    fn start(signal: SigSet) -> io::Result<Receiver> {
        let (stop, stopped) = mpsc::channel();
        let receive = move || _ = (signal.thread_unblock(), stopped.recv(), signal.thread_block());
        Ok(Receiver(Some((
            stop,
            thread::Builder::new().name("arachne-signal".to_owned()).spawn(receive)?,
        ))))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = self.0.take().map(|(stop, thread)| (drop(stop), thread.join()));
    }
}

impl Listener {
    pub(crate) fn new(signal: c_int) -> io::Result<Listener> {
        // The handler comes first, since the signal may be pending.
        let (listener, name) = (Listener::install(signal), Signal::try_from(signal)?);
        if SigSet::thread_get_mask()?.contains(name) {
            let receiver = Receiver::start(name.into())?;
            listener.receiver.get_or_init(|| receiver);
        }
        Ok(listener)
    }

    fn install(signal: c_int) -> Listener {
        let state = &STATES[signal as usize];
        let mut replaced = lock(&state.replaced);
        let listener = Listener {
            signal,
            taken: state.last_arrival.load(SeqCst).into(),
            receiver: PerProcess::new(),
        };
        state.listeners.fetch_add(1, SeqCst);
        let current = action_of(signal);
        // A handler that was installed over ours is taken to call ours, as ours calls the one before.
        if replaced.is_none() || matches!(current.sa_sigaction, SIG_DFL | SIG_IGN) {
            state.replaced_takes_info.store(current.sa_flags & SA_SIGINFO != 0, SeqCst);
            state.replaced_handler.store(current.sa_sigaction, SeqCst);
            *replaced = Some(current);
            let sa_flags = SA_SIGINFO | SA_RESTART | current.sa_flags & libc::SA_ONSTACK;
            set_action(
                signal,
                &libc::sigaction { sa_sigaction: handler_address(), sa_flags, ..current },
            );
        }
        listener
    }

    /// If the signal has come since it was last taken, a number that is lower for earlier signals.
    pub(crate) fn pending(&self) -> Option<u64> {
        let arrival = STATES[self.signal as usize].last_arrival.load(SeqCst);
        (arrival > self.taken.load(SeqCst)).then_some(arrival)
    }

    /// Takes what [`pending`](Self::pending) returned. Returns false if another caller was first.
    pub(crate) fn take(&self, arrival: u64) -> bool {
        self.taken.fetch_max(arrival, SeqCst) < arrival
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.receiver = PerProcess::new();
        let state = &STATES[self.signal as usize];
        let mut replaced = lock(&state.replaced);
        let is_last = state.listeners.fetch_sub(1, SeqCst) == 1;
        if is_last
            && action_of(self.signal).sa_sigaction == handler_address()
            && let Some(action) = replaced.take()
        {
            set_action(self.signal, &action);
        }
    }
}

fn handler_address() -> usize {
    on_signal as *const () as usize
}

extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let (state, errno) = (&STATES[signal as usize], Errno::last_raw());
    state.last_arrival.fetch_max(ARRIVALS.fetch_add(1, SeqCst) + 1, SeqCst);
    if let Some(announcer) = ANNOUNCER.get() {
        let _ = announcer.write(1);
    }
    Errno::set_raw(errno);
    // SAFETY: K3.
    unsafe {
        match state.replaced_handler.load(SeqCst) {
            // This happens if a handler that was installed over ours has put ours back.
            SIG_DFL
                if state.listeners.load(SeqCst) == 0
                    && action_of(signal).sa_sigaction == handler_address() =>
            {
                libc::signal(signal, SIG_DFL);
                libc::raise(signal);
            }
            SIG_DFL | SIG_IGN => {}
            handler => {
                call_handler(handler, state.replaced_takes_info.load(SeqCst), signal, info, context)
            }
        }
    }
}

/// Passes a signal on to the handler that ours replaced.
///
/// # Safety
/// K3: `handler` is from a `sigaction`, and `takes_info` says whether that had `SA_SIGINFO`.
pub(crate) unsafe fn call_handler(
    handler: usize,
    takes_info: bool,
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    type WithInfo = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
    // SAFETY: K3, by the caller's promise.
    unsafe {
        if takes_info {
            mem::transmute::<usize, WithInfo>(handler)(signal, info, context);
        } else {
            mem::transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal);
        }
    }
}

pub(crate) fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: K1; all zeros is a valid `sigaction`.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

pub(crate) fn set_action(signal: c_int, action: &libc::sigaction) {
    // SAFETY: K1 and K3; the action is ours, or one that the signal had before.
    unsafe { libc::sigaction(signal, action, ptr::null_mut()) };
}
