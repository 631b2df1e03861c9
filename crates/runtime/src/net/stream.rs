//! What TCP and Unix streams share.

use std::os::fd::AsFd;

use super::socket::Socket;

/// A [`TcpStream`](super::TcpStream) or a [`UnixStream`](super::UnixStream).
pub trait Stream: Sealed + AsFd + std::io::Read + std::io::Write + Send + Sync + 'static {}

pub trait Sealed {
    #[doc(hidden)]
    type Std: Kind + Send + Sync;

    #[doc(hidden)]
    fn socket(&self) -> &Socket<Self::Std>;
}

pub trait Kind: AsFd {
    /// A Unix stream also stops short where the sender or its attachments change.
    const SHORT_READ_DRAINS: bool;
}

/// The calls behind every way to read and write a stream.
pub(crate) mod calls {
    use std::io::{IoSlice, IoSliceMut};

    use super::Kind;
    use crate::io::{Call, Progress};
    use crate::sys::socket::{self, MOST_SLICES, Unfilled};

    fn progress<T: Kind>(value: usize, room: usize) -> Progress<usize> {
        Progress { value, has_drained: T::SHORT_READ_DRAINS && (1..room).contains(&value) }
    }

    pub(crate) fn read<T: Kind>(buffer: &mut [u8]) -> impl Call<T, usize> {
        |it: &T| Ok(progress::<T>(socket::recv(it.as_fd(), buffer)?, buffer.len()))
    }

    pub(crate) fn read_into<T: Kind>(buffer: &mut impl Unfilled) -> impl Call<T, usize> {
        let room = buffer.room();
        move |it: &T| Ok(progress::<T>(buffer.recv_from(it.as_fd())?, room))
    }

    pub(crate) fn read_vectored<T: Kind>(buffers: &mut [IoSliceMut<'_>]) -> impl Call<T, usize> {
        let count = buffers.len().min(MOST_SLICES);
        let room = buffers[..count].iter().map(|buffer| buffer.len()).sum();
        move |it: &T| {
            Ok(progress::<T>(socket::recv_vectored(it.as_fd(), &mut buffers[..count])?, room))
        }
    }

    pub(crate) fn peek<T: Kind>(buffer: &mut [u8]) -> impl Call<T, usize> {
        |it: &T| socket::peek(it.as_fd(), buffer).map(Progress::from)
    }

    pub(crate) fn write<T: Kind>(bytes: &[u8]) -> impl Call<T, usize> {
        |it: &T| socket::send(it.as_fd(), bytes).map(Progress::from)
    }

    pub(crate) fn write_vectored<T: Kind>(slices: &[IoSlice<'_>]) -> impl Call<T, usize> {
        |it: &T| socket::send_vectored(it.as_fd(), slices).map(Progress::from)
    }
}

macro_rules! stream {
    ($name:ident($std:ty), short_read_drains: $drains:literal) => {
        carries_data!($name);
        io_by_reference!([] $name);

        impl super::stream::Kind for $std {
            const SHORT_READ_DRAINS: bool = $drains;
        }

        impl super::Stream for $name {}

        impl super::stream::Sealed for $name {
            type Std = $std;

            fn socket(&self) -> &Socket<$std> {
                &self.0
            }
        }

        impl $name {
            waits! {
                /// As a read, but the bytes stay to be read again.
                Read fn peek, peek_async(buffer: &mut [u8]) -> usize = calls::peek(buffer);
            }

            as_in_std! { $std:
                fn shutdown(how: std::net::Shutdown) -> ();
            }

            /// [`Read::read`](io::Read::read) as a future.
            pub async fn read_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
                if buffer.is_empty() {
                    return Ok(0);
                }
                self.0.watched.future(Direction::Read, calls::read(buffer)).await
            }

            /// [`Read::read_vectored`](io::Read::read_vectored) as a future.
            pub async fn read_vectored_async(&self, buffers: &mut [io::IoSliceMut<'_>]) -> io::Result<usize> {
                if buffers.iter().all(|buffer| buffer.is_empty()) {
                    return Ok(0);
                }
                self.0.watched.future(Direction::Read, calls::read_vectored(buffers)).await
            }

            /// [`Read::read_exact`](io::Read::read_exact) as a future.
            pub async fn read_exact_async(&self, mut buffer: &mut [u8]) -> io::Result<()> {
                while !buffer.is_empty() {
                    match self.read_async(buffer).await? {
                        0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                        count => buffer = &mut buffer[count..],
                    }
                }
                Ok(())
            }

            /// [`Read::read_to_end`](io::Read::read_to_end) as a future. If it is dropped, what it
            /// has read is in `bytes`.
            pub async fn read_to_end_async(&self, bytes: &mut Vec<u8>) -> io::Result<usize> {
                let before = bytes.len();
                loop {
                    bytes.reserve(1024);
                    if self.0.watched.future(Direction::Read, calls::read_into(bytes)).await? == 0 {
                        return Ok(bytes.len() - before);
                    }
                }
            }

            /// [`Write::write`](io::Write::write) as a future.
            pub async fn write_async(&self, bytes: &[u8]) -> io::Result<usize> {
                self.0.watched.future(Direction::Write, calls::write(bytes)).await
            }

            /// [`Write::write_vectored`](io::Write::write_vectored) as a future.
            pub async fn write_vectored_async(&self, slices: &[io::IoSlice<'_>]) -> io::Result<usize> {
                self.0.watched.future(Direction::Write, calls::write_vectored(slices)).await
            }

            /// [`Write::write_all`](io::Write::write_all) as a future.
            pub async fn write_all_async(&self, mut bytes: &[u8]) -> io::Result<()> {
                while !bytes.is_empty() {
                    bytes = &bytes[self.write_async(bytes).await?..];
                }
                Ok(())
            }
        }

        impl io::Read for &$name {
            #[track_caller]
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                if buffer.is_empty() {
                    return Ok(0);
                }
                self.0.block(names!(read), Direction::Read, calls::read(buffer))
            }

            #[track_caller]
            fn read_vectored(&mut self, buffers: &mut [io::IoSliceMut<'_>]) -> io::Result<usize> {
                if buffers.iter().all(|buffer| buffer.is_empty()) {
                    return Ok(0);
                }
                self.0.block(names!(read_vectored), Direction::Read, calls::read_vectored(buffers))
            }
        }

        impl io::Write for &$name {
            #[track_caller]
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.block(names!(write), Direction::Write, calls::write(bytes))
            }

            #[track_caller]
            fn write_vectored(&mut self, slices: &[io::IoSlice<'_>]) -> io::Result<usize> {
                self.0.block(names!(write_vectored), Direction::Write, calls::write_vectored(slices))
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
    };
}
