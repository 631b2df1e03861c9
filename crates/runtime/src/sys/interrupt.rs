//! Has another kernel thread of this process walk its own stack, in a signal handler.

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;
use std::{io, mem, process, ptr};

use signal_hook_registry::{register, unregister};

use super::affinity::Tid;
use super::socket;

/// It is ignored by default, debuggers pass it on in silence, and a spurious one does no harm.
const SIGNAL: libc::c_int = libc::SIGURG;
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_FRAMES: usize = 128;

type Frames = [[u8; size_of::<usize>()]; MAX_FRAMES];
const NO_FRAMES: Frames = [[0; size_of::<usize>()]; MAX_FRAMES];

/// Innermost first. It fails if the thread has the signal blocked, or cannot be interrupted.
pub(crate) fn return_addresses(tid: i32) -> io::Result<Vec<usize>> {
    let (sender, receiver) = UnixDatagram::pair()?;
    sender.set_nonblocking(true)?;
    receiver.set_read_timeout(Some(REPLY_TIMEOUT))?;
    // The unwinder sets itself up on first use, which a handler must not do.
    walk(&mut { NO_FRAMES });
    let answer = move || {
        if Tid::current().number() == tid {
            let mut frames = NO_FRAMES;
            let count = walk(&mut frames);
            let _ = socket::send(sender.as_fd(), frames[..count].as_flattened());
        }
    };
    // SAFETY: K3 and K4; the action walks the stack into an array, and makes one `send`.
    let hook = unsafe { register(SIGNAL, answer) }?;
    use_signal_stacks();
    let mut frames = NO_FRAMES;
    // SAFETY: K1 asks nothing; the signal can reach no other process.
    let received = match unsafe { libc::syscall(libc::SYS_tgkill, process::id(), tid, SIGNAL) } {
        0 => receiver.recv(frames.as_flattened_mut()),
        _ => Err(io::Error::last_os_error()),
    };
    unregister(hook);
    Ok(frames[..received? / size_of::<usize>()]
        .iter()
        .map(|&it| usize::from_ne_bytes(it))
        .collect())
}

/// The thread's own stack may have no room for the handler.
fn use_signal_stacks() {
    // SAFETY: K1; all zeros is a valid `sigaction`, and only a flag is changed.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGNAL, ptr::null(), &mut action);
        action.sa_flags |= libc::SA_ONSTACK;
        libc::sigaction(SIGNAL, &action, ptr::null_mut());
    }
}

fn walk(frames: &mut Frames) -> usize {
    let mut count = 0;
    // SAFETY: K4.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            frames[count] = frame.ip().addr().to_ne_bytes();
            count += usize::from(!frame.ip().is_null());
            count < MAX_FRAMES
        });
    }
    count
}
