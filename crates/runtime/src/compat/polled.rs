//! What the three families of I/O traits have in common.

use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::task::{Context, Poll};

use socket2::SockRef;

use crate::driver::Direction;
use crate::net::{Stream, calls};

pub(super) type Count = Poll<io::Result<usize>>;

#[cfg(any(feature = "hyper", feature = "tokio-io"))]
pub(super) fn read_into(
    stream: &impl Stream,
    cx: &mut Context<'_>,
    buffer: &mut impl crate::sys::socket::Unfilled,
) -> Poll<io::Result<()>> {
    if buffer.room() == 0 {
        return Poll::Ready(Ok(()));
    }
    stream.socket().watched.poll(cx, Direction::Read, calls::read_into(buffer)).map_ok(drop)
}

pub(super) fn write(stream: &impl Stream, cx: &mut Context<'_>, bytes: &[u8]) -> Count {
    stream.socket().watched.poll(cx, Direction::Write, calls::write(bytes))
}

pub(super) fn write_vectored(
    stream: &impl Stream,
    cx: &mut Context<'_>,
    slices: &[IoSlice<'_>],
) -> Count {
    stream.socket().watched.poll(cx, Direction::Write, calls::write_vectored(slices))
}

/// A peer that has gone already leaves nothing to close.
pub(super) fn close(stream: &impl Stream) -> Poll<io::Result<()>> {
    Poll::Ready(match SockRef::from(stream).shutdown(Shutdown::Write) {
        Err(error) if error.kind() == ErrorKind::NotConnected => Ok(()),
        closed => closed,
    })
}

/// Implements `$trait`, with the methods in `$body`, for each stream type and for a reference to it.
macro_rules! impl_for_streams {
    ($trait:path, $body:tt) => {
        impl $trait for TcpStream $body
        impl $trait for &TcpStream $body
        impl $trait for UnixStream $body
        impl $trait for &UnixStream $body
    };
}
pub(super) use impl_for_streams;

/// Implements a library's trait for writing on the streams. The three traits differ only in the
/// name of the method that closes, `$close`, and in the extra methods in `$more`.
macro_rules! write_streams {
    ($trait:path, $close:ident, { $($more:item)* }) => {
        polled::impl_for_streams!($trait, {
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> polled::Count {
                polled::write(self.itself(), cx, bytes)
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[io::IoSlice<'_>],
            ) -> polled::Count {
                polled::write_vectored(self.itself(), cx, slices)
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn $close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                polled::close(self.itself())
            }

            $($more)*
        });
    };
}
pub(super) use write_streams;

/// Reaches a stream through any number of pins and references.
pub(super) trait Itself: Stream {
    fn itself(&self) -> &Self {
        self
    }
}

impl<S: Stream> Itself for S {}
