//! Reading and writing, for both TCP and Unix streams.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::AsFd;

use super::socket::{Socket, StdEndpoint};
use crate::driver::Direction;

/// A [`TcpStream`](super::TcpStream) or a [`UnixStream`](super::UnixStream).
pub trait Stream: Sealed + AsFd + io::Read + io::Write + Send + Sync + 'static {}

/// Keeps other crates from implementing [`Stream`], and gives generic code the socket inside one.
pub trait Sealed {
    #[doc(hidden)]
    type Std: StdStream;

    #[doc(hidden)]
    fn socket(&self) -> &Socket<Self::Std>;
}

impl<T: StdStream> Stream for Socket<T> {}

impl<T: StdStream> Sealed for Socket<T> {
    type Std = T;

    fn socket(&self) -> &Socket<T> {
        self
    }
}

/// The std type inside a [`Stream`].
pub trait StdStream: StdEndpoint {
    /// Whether a read that does not fill its buffer proves that the socket is now empty. That holds
    /// for TCP. A Unix stream's read also stops early where the sender or the ancillary data
    /// changes.
    const SHORT_READ_DRAINS: bool;
}

/// The nonblocking system calls that a stream's blocking methods, futures and `poll_` methods
/// share.
pub(crate) mod calls {
    use std::io::{IoSlice, IoSliceMut};

    use super::StdStream;
    use crate::io::{Call, Progress};
    use crate::sys::socket::{self, MOST_SLICES, Unfilled};

    /// The result of reading `value` bytes into a buffer with `room` for that many or more.
    fn progress<T: StdStream>(value: usize, room: usize) -> Progress<usize> {
        Progress { value, has_drained: T::SHORT_READ_DRAINS && (1..room).contains(&value) }
    }

    pub(crate) fn read<T: StdStream>(buffer: &mut [u8]) -> impl Call<T, usize> {
        |it: &T| Ok(progress::<T>(socket::recv(it.as_fd(), buffer)?, buffer.len()))
    }

    /// Appends to `buffer`, whose spare room need not be initialised.
    pub(crate) fn read_into<T: StdStream>(buffer: &mut impl Unfilled) -> impl Call<T, usize> {
        let room = buffer.room();
        move |it: &T| Ok(progress::<T>(buffer.recv_from(it.as_fd())?, room))
    }

    pub(crate) fn read_vectored<T: StdStream>(
        buffers: &mut [IoSliceMut<'_>],
    ) -> impl Call<T, usize> {
        let count = buffers.len().min(MOST_SLICES);
        let room = buffers[..count].iter().map(|buffer| buffer.len()).sum();
        move |it: &T| {
            Ok(progress::<T>(socket::recv_vectored(it.as_fd(), &mut buffers[..count])?, room))
        }
    }

    pub(crate) fn write<T: StdStream>(bytes: &[u8]) -> impl Call<T, usize> {
        |it: &T| socket::send(it.as_fd(), bytes).map(Progress::from)
    }

    pub(crate) fn write_vectored<T: StdStream>(slices: &[IoSlice<'_>]) -> impl Call<T, usize> {
        |it: &T| socket::send_vectored(it.as_fd(), slices).map(Progress::from)
    }
}

/// A read into an empty buffer returns at once, without waiting for the socket to be readable.
impl<T: StdStream> Read for &Socket<T> {
    #[inline]
    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        self.block("read", Direction::Read, calls::read(buffer))
    }

    #[inline]
    #[track_caller]
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if buffers.iter().all(|buffer| buffer.is_empty()) {
            return Ok(0);
        }
        let call = calls::read_vectored(buffers);
        self.block("read_vectored", Direction::Read, call)
    }
}

impl<T: StdStream> Write for &Socket<T> {
    #[inline]
    #[track_caller]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.block("write", Direction::Write, calls::write(bytes))
    }

    #[inline]
    #[track_caller]
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let call = calls::write_vectored(slices);
        self.block("write_vectored", Direction::Write, call)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

io_by_reference!([T: StdStream] Socket<T>);

impl<T: StdStream> Socket<T> {
    /// [`Write::write`] as a future.
    pub async fn write_async(&self, bytes: &[u8]) -> io::Result<usize> {
        self.watched.future(Direction::Write, calls::write(bytes)).await
    }

    /// [`Write::write_vectored`] as a future.
    pub async fn write_vectored_async(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.watched.future(Direction::Write, calls::write_vectored(slices)).await
    }

    /// [`Read::read`] as a future.
    pub async fn read_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        self.watched.future(Direction::Read, calls::read(buffer)).await
    }

    /// [`Read::read_vectored`] as a future.
    pub async fn read_vectored_async(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if buffers.iter().all(|buffer| buffer.is_empty()) {
            return Ok(0);
        }
        self.watched.future(Direction::Read, calls::read_vectored(buffers)).await
    }

    /// [`Read::read_exact`] as a future.
    pub async fn read_exact_async(&self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            match self.read_async(buffer).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => buffer = &mut buffer[count..],
            }
        }
        Ok(())
    }

    /// [`Read::read_to_end`] as a future. If the future is dropped, what it has read so far is in `bytes`.
    pub async fn read_to_end_async(&self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let before = bytes.len();
        loop {
            bytes.reserve(1024);
            if self.watched.future(Direction::Read, calls::read_into(bytes)).await? == 0 {
                return Ok(bytes.len() - before);
            }
        }
    }

    /// [`Write::write_all`] as a future.
    pub async fn write_all_async(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let sent = self.watched.future(Direction::Write, calls::write(bytes)).await?;
            bytes = &bytes[sent..];
        }
        Ok(())
    }
}
