//! The calls that only the `arachne-arbiter` program makes.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sys::signal::SigSet;

const SO_PEERPIDFD: libc::c_int = 77;
const SO_PASSRIGHTS: libc::c_int = 83;

/// Whether `thread` is a live thread of `process`. No signal is sent.
pub(crate) fn is_thread_of(process: i32, thread: i32) -> bool {
    // SAFETY: A1.
    let result = unsafe { libc::syscall(libc::SYS_tgkill, process, thread, 0) };
    result == 0 || io::Error::last_os_error().raw_os_error() == Some(libc::EPERM)
}

/// A descriptor that becomes readable when the peer exits. `None` before Linux 5.3.
pub(crate) fn peer_pidfd(socket: BorrowedFd<'_>, pid: i32) -> io::Result<Option<OwnedFd>> {
    let (mut file, mut size): (RawFd, _) = (-1, size_of::<RawFd>() as libc::socklen_t);
    // SAFETY: A1.
    unsafe {
        if libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_PEERPIDFD,
            (&raw mut file).cast(),
            &mut size,
        ) != 0
            && io::Error::last_os_error().raw_os_error() == Some(libc::ENOPROTOOPT)
        {
            file = libc::syscall(libc::SYS_pidfd_open, pid, 0) as RawFd;
        }
        match io::Error::last_os_error() {
            _ if file >= 0 => Ok(Some(OwnedFd::from_raw_fd(file))),
            error if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(None),
            error => Err(error),
        }
    }
}

/// A terminal's columns and rows, if it knows them.
pub(crate) fn terminal_size(terminal: BorrowedFd<'_>) -> Option<(usize, usize)> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: A1.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) };
    (size.ws_col > 0 && size.ws_row > 0).then_some((size.ws_col.into(), size.ws_row.into()))
}

/// Makes Linux 6.16 and later refuse descriptors that a peer sends. Earlier kernels close them
/// as the message is read.
pub(crate) fn refuse_files(socket: BorrowedFd<'_>) {
    let (off, size) = (0 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: A1.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_PASSRIGHTS,
            (&raw const off).cast(),
            size,
        )
    };
}

/// A descriptor that names the process for good, and becomes readable when it exits.
pub(crate) fn pidfd(pid: i32) -> io::Result<OwnedFd> {
    // SAFETY: A1.
    match unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: A1.
        file => Ok(unsafe { OwnedFd::from_raw_fd(file as RawFd) }),
    }
}

/// The descriptors that a service manager has passed to this process. Call it once.
pub(crate) fn passed_files() -> io::Result<Vec<OwnedFd>> {
    // SAFETY: A1; they are this process's by the protocol, and nothing else in it knows of them.
    Ok(sd_notify::listen_fds()?.map(|file| unsafe { OwnedFd::from_raw_fd(file) }).collect())
}

/// What `SIGPIPE` did when the process began. Rust's start-up overwrites that, so it is read earlier.
static FIRST_SIGPIPE_ACTION: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

// SAFETY: A1; the C library calls each pointer in this section once, before `main`.
#[unsafe(link_section = ".init_array")]
#[used]
static READ_FIRST_SIGPIPE_ACTION: extern "C" fn() = {
    extern "C" fn read() {
        // SAFETY: A1; zeroes are a valid `sigaction`.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            FIRST_SIGPIPE_ACTION.store(action.sa_sigaction, Relaxed);
        }
    }
    read
};

/// Has the child start with this signal mask, and ignore `SIGPIPE` if its parent began so, as services do.
pub(crate) fn start_with_signals(command: &mut Command, mask: SigSet) {
    let ignores_sigpipe = FIRST_SIGPIPE_ACTION.load(Relaxed) == libc::SIG_IGN;
    let prepare = move || {
        if ignores_sigpipe {
            // SAFETY: A1; no handler is installed.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        }
        Ok(mask.thread_set_mask()?)
    };
    // SAFETY: A3.
    unsafe { command.pre_exec(prepare) };
}

pub(crate) fn restore_default_action(signal: i32) {
    // SAFETY: A1; no handler is installed.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// It takes a number, since `nix` cannot name the real-time signals.
pub(crate) fn send_signal(pid: i32, signal: i32) {
    // SAFETY: A1.
    unsafe { libc::kill(pid, signal) };
}

/// The id and raw status of any child that has ended or stopped.
pub(crate) fn reap() -> Option<(i32, i32)> {
    let mut status = 0;
    // SAFETY: A1.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::WUNTRACED) };
    (pid > 0).then_some((pid, status))
}
