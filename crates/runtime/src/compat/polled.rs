//! The code that the streams' implementations of the futures, tokio and hyper I/O traits share.

use std::io::{self, IoSlice};
use std::task::{Context, Poll};

use crate::driver::Direction;
use crate::net::{Stream, calls};

/// The result of polling a read or a write: a number of bytes.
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

/// Implements `$trait`, with the methods in `$body`, for each stream type, its reference, and its
/// owned `$half`.
macro_rules! impl_for_streams {
    ($trait:path, $half:ident, $body:tt) => {
        impl $trait for TcpStream $body
        impl $trait for &TcpStream $body
        impl $trait for UnixStream $body
        impl $trait for &UnixStream $body
        impl<S: crate::net::Stream> $trait for crate::net::$half<S> $body
    };
}
pub(super) use impl_for_streams;

/// Implements a library's trait for writing on the streams. The three traits differ only in the
/// name of the method that closes, `$close`, and in the extra methods in `$more`.
macro_rules! write_streams {
    ($trait:path, $close:ident, { $($more:item)* }) => {
        polled::impl_for_streams!($trait, OwnedWriteHalf, {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bytes: &[u8],
            ) -> polled::Count {
                polled::write(self.as_stream(), cx, bytes)
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[io::IoSlice<'_>],
            ) -> polled::Count {
                polled::write_vectored(self.as_stream(), cx, slices)
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn $close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(crate::net::end_writing(self.as_stream()))
            }

            $($more)*
        });
    };
}
pub(super) use write_streams;

/// Lets one method body serve a stream, a reference and a half: in `self.as_stream()`, auto-deref
/// finds the stream in each.
pub(super) trait AsStream: Stream {
    fn as_stream(&self) -> &Self {
        self
    }
}

impl<S: Stream> AsStream for S {}
