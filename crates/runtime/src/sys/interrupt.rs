//! Takes a backtrace of another kernel thread of this process, by sending it a signal whose handler
//! walks the stack.

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;
use std::{io, process};

use signal_hook_registry::{register, unregister};

use super::affinity::Tid;
use super::signal::{action_of, set_action};
use super::socket;

const SIGNAL: libc::c_int = libc::SIGURG;
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_FRAMES: usize = 128;

type Frames = [[u8; size_of::<usize>()]; MAX_FRAMES];
const NO_FRAMES: Frames = [[0; size_of::<usize>()]; MAX_FRAMES];

/// The return addresses on the stack of kernel thread `tid`, innermost first. Fails if the thread
/// has the signal blocked, or cannot be interrupted.
pub(crate) fn return_addresses(tid: i32) -> io::Result<Vec<usize>> {
    let (sender, receiver) = UnixDatagram::pair()?;
    sender.set_nonblocking(true)?;
    receiver.set_read_timeout(Some(REPLY_TIMEOUT))?;
    // The unwinder initialises itself on first use, which is not safe in a signal handler, so make
    // that first use here.
    walk(&mut { NO_FRAMES });
    let answer = move || {
        if Tid::current() == Tid(tid) {
            let mut frames = NO_FRAMES;
            let count = walk(&mut frames);
            let _ = socket::send(sender.as_fd(), frames[..count].as_flattened());
        }
    };
    // SAFETY: K3 and K4; the action walks the stack into an array, and makes one `send`.
    let hook = unsafe { register(SIGNAL, answer) }?;
    // The interrupted stack may be nearly full, so the handler must run on the alternate one.
    let action = action_of(SIGNAL);
    set_action(SIGNAL, &libc::sigaction { sa_flags: action.sa_flags | libc::SA_ONSTACK, ..action });
    let mut frames = NO_FRAMES;
    // SAFETY: K1; the call takes no pointers, and the signal can reach no other process.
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
