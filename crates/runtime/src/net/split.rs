//! The two halves of a stream, for a reader and a writer that each own theirs.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::ops::Deref;
use std::sync::Arc;

use super::stream::StdStream;
use super::{Socket, Stream, TcpStream};

/// The half of a stream that reads. It dereferences to the stream, for `read_async` and the like.
#[derive(Debug)]
pub struct OwnedReadHalf<S: Stream = TcpStream>(Arc<S>);

/// The half of a stream that writes. It dereferences to the stream too. Dropping it shuts down
/// writing, so that the peer reads the end.
#[derive(Debug)]
pub struct OwnedWriteHalf<S: Stream = TcpStream>(Option<Arc<S>>);

impl<T: StdStream> Socket<T> {
    /// Splits the stream in two. For halves that may borrow, use two references to it.
    pub fn into_split(self) -> (OwnedReadHalf<Self>, OwnedWriteHalf<Self>) {
        let stream = Arc::new(self);
        (OwnedReadHalf(Arc::clone(&stream)), OwnedWriteHalf(Some(stream)))
    }

    /// Shuts down writing, as tokio's `AsyncWriteExt::shutdown` does.
    /// [`shutdown`](Self::shutdown) hides that method, so ported code calls this.
    pub async fn shutdown_async(&self) -> io::Result<()> {
        end_writing(self)
    }
}

/// `NotConnected` counts as success: the peer has gone, so nothing is left to close.
pub(crate) fn end_writing(stream: &impl Stream) -> io::Result<()> {
    match stream.socket().shutdown(Shutdown::Write) {
        Err(error) if error.kind() == ErrorKind::NotConnected => Ok(()),
        ended => ended,
    }
}

impl<S: Stream> OwnedReadHalf<S> {
    /// Puts the stream together again.
    ///
    /// # Errors
    /// Returns the halves if they are of different streams.
    pub fn reunite(self, writer: OwnedWriteHalf<S>) -> Result<S, (Self, OwnedWriteHalf<S>)> {
        if !std::ptr::eq::<S>(&*self, &*writer) {
            return Err((self, writer));
        }
        writer.forget();
        Ok(Arc::into_inner(self.0).expect("a stream has two halves"))
    }
}

impl<S: Stream> OwnedWriteHalf<S> {
    /// Drops this half without shutting down writing.
    pub fn forget(mut self) {
        self.0 = None;
    }
}

impl<S: Stream> Drop for OwnedWriteHalf<S> {
    fn drop(&mut self) {
        if let Some(stream) = &self.0 {
            let _ = end_writing(&**stream);
        }
    }
}

impl<S: Stream> Deref for OwnedReadHalf<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: Stream> Deref for OwnedWriteHalf<S> {
    type Target = S;

    fn deref(&self) -> &S {
        self.0.as_ref().expect("it is there until the drop")
    }
}

impl<S: Stream> Read for OwnedReadHalf<S> {
    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket().read(buffer)
    }

    #[track_caller]
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.socket().read_vectored(buffers)
    }
}

impl<S: Stream> Write for OwnedWriteHalf<S> {
    #[track_caller]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket().write(bytes)
    }

    #[track_caller]
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.socket().write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
