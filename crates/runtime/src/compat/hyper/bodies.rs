//! Bodies that a thread reads with `Read`, and writes with `Write`.

use std::future::poll_fn;
use std::io::{self, BufRead, BufWriter, ErrorKind, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Buf, Bytes, Frame};

use super::connection::AnyError;
use crate::JoinHandle;
use crate::context::current;
use crate::ops::wait::BlockingScope;
use crate::ops::{interrupt, request};
use crate::sync::channel::{self, Receiver, Sender};
use crate::thread::wait_for_io;

/// A reply is sent in chunks of up to this, and its writer waits while one is queued.
const CHUNK_BYTES: usize = 16 << 10;

type PollChunk = Box<dyn FnMut(&mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> + Send>;

/// The body of a request to a [`blocking`](super::blocking()) handler. The client is held back until it is read. A read fails if the client
/// stalls, or goes away before it has sent all.
pub struct RequestBody {
    chunk: Bytes,
    /// `None` once it has ended, or failed.
    rest: Option<PollChunk>,
    has_failed: bool,
}

impl RequestBody {
    pub(super) fn new(
        body: impl Body<Data = Bytes, Error: Into<AnyError>> + Send + 'static,
    ) -> RequestBody {
        let rest = (!body.is_end_stream()).then(|| {
            let mut body = Box::pin(body);
            // Trailers count as an empty chunk.
            let data = |frame: Frame<Bytes>| frame.into_data().unwrap_or_default();
            Box::new(move |cx: &mut Context<'_>| {
                body.as_mut()
                    .poll_frame(cx)
                    .map_ok(data)
                    .map_err(io::Error::other)
                    .map(Option::transpose)
            }) as PollChunk
        });
        RequestBody { chunk: Bytes::new(), rest, has_failed: false }
    }
}

impl BufRead for RequestBody {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while let Some(rest) = self.rest.as_mut().filter(|_| self.chunk.is_empty()) {
            match wait_for_io(BlockingScope::enter_or("read", "a thread"), poll_fn(rest)) {
                Ok(Some(chunk)) => self.chunk = chunk,
                ended => {
                    (self.rest, self.has_failed) = (None, ended.is_err());
                    ended?;
                }
            }
        }
        if self.has_failed { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(&self.chunk) }
    }

    fn consume(&mut self, count: usize) {
        self.chunk.advance(count.min(self.chunk.len()));
    }
}

impl Read for RequestBody {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = if buffer.is_empty() { 0 } else { self.fill_buf()?.read(buffer)? };
        self.consume(count);
        Ok(count)
    }
}

/// Makes the body of a reply from what `write` writes, on a new thread. Its writes wait for the client, and `flush` sends what has
/// been written so far.
///
/// If `write` fails or panics, the client sees that the reply was cut short. If the client goes away, the thread is cancelled.
///
/// ```
/// let count = || arachne::compat::hyper::streamed(|out| (0..1000).try_for_each(|it| writeln!(out, "{it}")));
/// arachne::run(|| drop(hyper::Response::new(count())));
/// ```
///
/// # Panics
/// Outside a runtime.
#[track_caller]
pub fn streamed(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Streamed {
    let (sender, chunks) = channel::bounded(1);
    let thread = crate::spawn(request::carry(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, Chunks(sender));
        write(&mut out)?;
        out.flush()
    }));
    Streamed { next: Some(next_of(chunks)), thread: Some(CancelOnDrop(thread)) }
}

struct Chunks(Sender<Bytes>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(CHUNK_BYTES);
        let send = || {
            self.0
                .send(Bytes::copy_from_slice(&bytes[..count]))
                .map_err(|_| ErrorKind::BrokenPipe.into())
        };
        interrupt::io_call(current::get(), send).map(|()| count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

type Next = Pin<Box<dyn Future<Output = Option<(Bytes, Receiver<Bytes>)>> + Send>>;

fn next_of(chunks: Receiver<Bytes>) -> Next {
    Box::pin(async { Some((chunks.recv_async().await.ok()?, chunks)) })
}

/// The body that [`streamed`] makes.
pub struct Streamed {
    next: Option<Next>,
    thread: Option<CancelOnDrop<io::Result<()>>>,
}

impl Body for Streamed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Some(next) = &mut self.next {
            let (chunk, rest) = ready!(next.as_mut().poll(cx)).unzip();
            self.next = rest.map(next_of);
            if let Some(chunk) = chunk {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
        }
        let Some(CancelOnDrop(thread)) = &mut self.thread else { return Poll::Ready(None) };
        let ended = ready!(Pin::new(thread).poll(cx));
        self.thread = None;
        let ended =
            ended.unwrap_or_else(|_| Err(io::Error::other("the body's writer did not finish")));
        Poll::Ready(ended.err().map(Err))
    }
}

pub(super) struct CancelOnDrop<T>(pub(super) JoinHandle<T>);

impl<T> Drop for CancelOnDrop<T> {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

debug_as!(RequestBody);
debug_as!(Streamed);
