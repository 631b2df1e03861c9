//! The I/O traits of the futures crates.

use std::io::{self, SeekFrom};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncSeek, AsyncWrite};

use super::polled::{self, AsStream, Count, impl_for_streams, write_streams};
use crate::driver::Direction;
use crate::fs::File;
use crate::io::Waitable;
use crate::net::{Stream, TcpStream, UnixStream, calls};
use crate::sys::socket::end_output;

fn read(stream: &impl Stream, cx: &mut Context<'_>, buffer: &mut [u8]) -> Count {
    if buffer.is_empty() {
        return Poll::Ready(Ok(0));
    }
    stream.socket().watched.poll(cx, Direction::Read, calls::read(buffer))
}

impl_for_streams!(AsyncRead, OwnedReadHalf, {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Count {
        read(self.as_stream(), cx, buffer)
    }
});

write_streams!(AsyncWrite, poll_close, {});

impl<T: AsFd> AsyncRead for Waitable<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Count {
        self.poll_read_with(cx, |inner| Ok(nix::unistd::read(inner, buffer)?))
    }
}

/// Closing gives the reader of a pipe or a socket the end of its input. The process's standard output and error stay open.
impl<T: AsFd> AsyncWrite for Waitable<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Count {
        self.poll_write_with(cx, |inner| Ok(nix::unistd::write(inner, bytes)?))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(end_output(self.get_ref().as_fd()))
    }
}

impl AsyncRead for File {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Count {
        let (polled, file) = self.get_mut().polled();
        polled.poll_read(file, cx, buffer.len(), |read| buffer[..read.len()].copy_from_slice(read))
    }
}

impl AsyncWrite for File {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Count {
        let (polled, file) = self.get_mut().polled();
        polled.poll_write(file, cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (polled, file) = self.get_mut().polled();
        polled.poll_idle(file, cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl AsyncSeek for File {
    fn poll_seek(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        position: SeekFrom,
    ) -> Poll<io::Result<u64>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Poll::Ready(io::Seek::seek(self.get_mut(), position))
    }
}
