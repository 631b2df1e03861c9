//! Calls on stream sockets. None of them blocks or raises `SIGPIPE`, whatever the socket's flags.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::sys::socket::{self, MsgFlags};
use socket2::SockRef;

const RECEIVE: MsgFlags = MsgFlags::MSG_DONTWAIT;
const SEND: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);
const SMALL_SEND: usize = 512;
/// The most slices that the kernel accepts in one vectored call.
pub(crate) const MOST_SLICES: usize = libc::UIO_MAXIOV as usize;

pub(crate) fn recv(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(socket::recv(fd.as_raw_fd(), buffer, RECEIVE)?)
}

pub(crate) fn peek(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(socket::recv(fd.as_raw_fd(), buffer, RECEIVE | MsgFlags::MSG_PEEK)?)
}

pub(crate) fn recv_vectored(
    fd: BorrowedFd<'_>,
    buffers: &mut [IoSliceMut<'_>],
) -> io::Result<usize> {
    Ok(socket::recvmsg::<()>(fd.as_raw_fd(), buffers, None, RECEIVE)?.bytes)
}

pub(crate) fn send(fd: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    Ok(socket::send(fd.as_raw_fd(), bytes, SEND)?)
}

pub(crate) fn send_vectored(fd: BorrowedFd<'_>, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    // For a small total, copying the slices together and calling `send` is faster than `sendmsg`.
    let mut joined = io::Cursor::new([0; SMALL_SEND]);
    if slices.iter().all(|slice| joined.write_all(slice).is_ok()) {
        return send(fd, &joined.get_ref()[..joined.position() as usize]);
    }
    let slices = &slices[..slices.len().min(MOST_SLICES)];
    SockRef::from(&fd).send_vectored_with_flags(slices, SEND.bits())
}

/// A buffer whose unfilled part need not be initialised.
pub(crate) trait Unfilled {
    fn room(&self) -> usize;

    /// Receives from `fd` into the unfilled part, and returns the number of bytes appended.
    fn recv_from(&mut self, fd: BorrowedFd<'_>) -> io::Result<usize>;
}

fn recv_uninit(fd: BorrowedFd<'_>, room: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    SockRef::from(&fd).recv_with_flags(room, RECEIVE.bits())
}

impl Unfilled for Vec<u8> {
    fn room(&self) -> usize {
        self.capacity() - self.len()
    }

    fn recv_from(&mut self, fd: BorrowedFd<'_>) -> io::Result<usize> {
        let count = recv_uninit(fd, self.spare_capacity_mut())?;
        // SAFETY: K2.
        unsafe { self.set_len(self.len() + count) };
        Ok(count)
    }
}

#[cfg(feature = "tokio-io")]
impl Unfilled for tokio::io::ReadBuf<'_> {
    fn room(&self) -> usize {
        self.remaining()
    }

    fn recv_from(&mut self, fd: BorrowedFd<'_>) -> io::Result<usize> {
        // SAFETY: K2.
        let count = unsafe {
            let count = recv_uninit(fd, self.unfilled_mut())?;
            self.assume_init(count);
            count
        };
        self.advance(count);
        Ok(count)
    }
}

#[cfg(feature = "hyper")]
impl Unfilled for hyper::rt::ReadBufCursor<'_> {
    fn room(&self) -> usize {
        self.remaining()
    }

    fn recv_from(&mut self, fd: BorrowedFd<'_>) -> io::Result<usize> {
        // SAFETY: K2.
        unsafe {
            let count = recv_uninit(fd, self.as_mut())?;
            self.advance(count);
            Ok(count)
        }
    }
}

/// Whether a close of `fd` may wait. A time of zero asks for a reset instead.
pub(crate) fn lingers(fd: BorrowedFd<'_>) -> bool {
    SockRef::from(&fd).linger().is_ok_and(|linger| linger.is_some_and(|time| !time.is_zero()))
}

/// Gives the reader of a socket or a pipe the end of its input. The descriptor stays open, and a write to it fails.
#[cfg(any(feature = "futures-io", feature = "tokio-io"))]
pub(crate) fn end_output(fd: BorrowedFd<'_>) -> io::Result<()> {
    use nix::errno::Errno;
    use nix::fcntl::{FcntlArg, OFlag, fcntl};
    let writes_only = fcntl(fd, FcntlArg::F_GETFL)? & libc::O_ACCMODE == libc::O_WRONLY;
    let ended = match nix::sys::stat::fstat(fd)?.st_mode & libc::S_IFMT {
        _ if fd.as_raw_fd() <= libc::STDERR_FILENO => Ok(()),
        libc::S_IFSOCK => {
            nix::sys::socket::shutdown(fd.as_raw_fd(), nix::sys::socket::Shutdown::Write)
        }
        libc::S_IFIFO if writes_only => {
            let (_, broken) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
            // SAFETY: K1; the descriptor stays open, and stays the writing end of a pipe.
            Errno::result(unsafe {
                libc::dup3(broken.as_raw_fd(), fd.as_raw_fd(), libc::O_CLOEXEC)
            })
            .map(drop)
        }
        _ => Ok(()),
    };
    ended.or_else(|errno| if errno == Errno::ENOTCONN { Ok(()) } else { Err(errno.into()) })
}
