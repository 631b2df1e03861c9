//! Turns signals into bytes on a socket.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::{io, mem, ptr};

use libc::c_int;
use signal_hook_registry::{SigId, register, unregister};

use super::atomics::lock;
use super::socket;

const SIGNALS: usize = 32;

/// The number of live [`Hook`]s for each signal.
static LISTENERS: [AtomicUsize; SIGNALS] = [const { AtomicUsize::new(0) }; SIGNALS];
static HAS_BEEN_HOOKED: Mutex<[bool; SIGNALS]> = Mutex::new([false; SIGNALS]);

/// While this lives, each arrival of its signal sends the signal's number to a socket.
pub(crate) struct Hook {
    signal: c_int,
    id: SigId,
    /// Set from an arrival until [`acknowledge`](Self::acknowledge). Arrivals meanwhile send
    /// nothing, so a flood of one signal cannot fill the socket and crowd out another.
    is_pending: Arc<AtomicBool>,
}

impl Hook {
    /// Starts to report `signal` to `socket`. The signal's default action must be to end the
    /// process, because that is the action which is emulated once the last hook has gone.
    pub(crate) fn new(signal: c_int, socket: Arc<OwnedFd>) -> io::Result<Hook> {
        let mut hooked = lock(&HAS_BEEN_HOOKED);
        let is_first = !mem::replace(&mut hooked[signal as usize], true);
        let is_fatal = is_first && has_default_action(signal);
        let is_pending = Arc::new(AtomicBool::new(false));
        let pending = Arc::clone(&is_pending);
        let report = move || {
            if !pending.swap(true, SeqCst) {
                let _ = socket::send(socket.as_fd(), &[signal as u8]);
            }
        };
        // SAFETY: K3; the action makes one `send`, and the registry preserves `errno`.
        let id = unsafe { register(signal, report) }?;
        LISTENERS[signal as usize].fetch_add(1, SeqCst);
        let hook = Hook { signal, id, is_pending };
        if is_fatal {
            keep_default_action(signal)?;
        }
        Ok(hook)
    }

    pub(crate) fn acknowledge(&self) {
        self.is_pending.store(false, SeqCst);
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        // `unregister` waits for any handler in progress, so it must come first. Otherwise that
        // handler could report the signal, then count no listeners and end the process.
        unregister(self.id);
        LISTENERS[self.signal as usize].fetch_sub(1, SeqCst);
    }
}

fn has_default_action(signal: c_int) -> bool {
    // SAFETY: K1; all zeros is a valid `sigaction`.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_DFL
    }
}

/// Makes `signal` end the process whenever it has no listener. The registry never uninstalls its
/// handler, so the signal would otherwise be ignored once the last [`Hook`] had gone.
fn keep_default_action(signal: c_int) -> io::Result<()> {
    let die_if_no_listener = move || {
        if LISTENERS[signal as usize].load(SeqCst) == 0 {
            // SAFETY: K3; both are async-signal-safe.
            unsafe {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
    };
    // SAFETY: K3, as above.
    unsafe { register(signal, die_if_no_listener) }.map(drop)
}
