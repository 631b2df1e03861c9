//! The calls that only the `arachne-arbiter` program makes.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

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
