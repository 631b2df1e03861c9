//! tokio's I/O traits. Using them does not need a tokio runtime.

use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncSeek, AsyncWrite, ReadBuf};

use super::polled::{self, AsStream, Count, impl_for_streams, write_streams};
use crate::fs::File;
use crate::io::Waitable;
use crate::net::{TcpStream, UnixStream};
use crate::sys::socket::end_output;

type Done = Poll<io::Result<()>>;

impl_for_streams!(AsyncRead, OwnedReadHalf, {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Done {
        polled::read_into(self.as_stream(), cx, buffer)
    }
});

write_streams!(AsyncWrite, poll_shutdown, {
    fn is_write_vectored(&self) -> bool {
        true
    }
});

impl<T: AsFd> AsyncRead for Waitable<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Done {
        self.poll_read_with(cx, |inner| Ok(nix::unistd::read(inner, buffer.initialize_unfilled())?))
            .map_ok(|count| buffer.advance(count))
    }
}

/// Shutting down gives the reader of a pipe or a socket the end of its input. The process's standard output and error stay open.
impl<T: AsFd> AsyncWrite for Waitable<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Count {
        self.poll_write_with(cx, |inner| Ok(nix::unistd::write(inner, bytes)?))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Done {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Done {
        Poll::Ready(end_output(self.get_ref().as_fd()))
    }
}

impl AsyncRead for File {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Done {
        let (polled, file) = self.get_mut().polled();
        polled.poll_read(file, cx, buffer.remaining(), |bytes| buffer.put_slice(bytes)).map_ok(drop)
    }
}

impl AsyncWrite for File {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Count {
        let (polled, file) = self.get_mut().polled();
        polled.poll_write(file, cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Done {
        let (polled, file) = self.get_mut().polled();
        polled.poll_idle(file, cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Done {
        self.poll_flush(cx)
    }
}

/// Callers await `poll_complete` before `start_seek`, so no call is on the pool then.
impl AsyncSeek for File {
    fn start_seek(self: Pin<&mut Self>, position: SeekFrom) -> io::Result<()> {
        self.get_mut().seek(position).map(drop)
    }

    fn poll_complete(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Poll::Ready(self.get_mut().stream_position())
    }
}
