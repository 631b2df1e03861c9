//! Serving a connection with a new thread for each request. Between requests a task waits for
//! input, so an idle connection holds no stack.

use std::cell::Cell;
use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::{fmt, future, panic};

use super::Stream;
use super::stream::calls;
use crate::context::Origin;
use crate::driver::Direction;
use crate::ops::admission;
use crate::sys::socket;
use crate::thread::spawn_continuation;
use crate::{Error, task, time};

const BUFFER: usize = 8 << 10;

thread_local! {
    /// The start of a request is read into this buffer, and then copied to one of its own size.
    /// That way a request that is waiting for its thread does not hold `BUFFER` bytes.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Serves a connection by calling `handler`, in a new thread, whenever a request has begun to
/// arrive.
///
/// The handler reads one request, blocking for the rest of it if need be, and writes the reply.
/// Calls for one connection never overlap, so the closure can keep that connection's state in what
/// it captures. Between calls, the connection holds no stack and no buffer.
///
/// Serving ends when the peer closes the connection, or when the handler returns `Break`, fails or
/// panics. If the stream has a read timeout, serving also ends, with `TimedOut`, after that long
/// without a request. The returned handle gives the outcome. Dropping it does not stop the serving: for
/// that, use a [`Drain`](super::Drain).
///
/// ```
/// use std::io::{BufRead, Write};
/// use std::ops::ControlFlow;
/// use arachne::net::{UnixStream, thread_per_request};
///
/// arachne::run(|| {
///     let (mut client, stream) = UnixStream::pair()?;
///     let mut count = 0;
///     thread_per_request(stream, move |connection| {
///         let mut line = String::new();
///         connection.read_line(&mut line)?;
///         count += 1;
///         write!(connection, "{count}: {line}")?;
///         Ok(if count < 2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
///     });
///     client.write_all(b"warp\nweft\n")?;
///     assert_eq!(std::io::read_to_string(client)?, "1: warp\n2: weft\n");
///     Ok::<(), std::io::Error>(())
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Panics
/// Outside a runtime.
#[track_caller]
pub fn thread_per_request<S, F>(stream: S, handler: F) -> task::JoinHandle<io::Result<()>>
where
    S: Stream,
    F: FnMut(&mut Connection<S>) -> io::Result<ControlFlow<()>> + Send + 'static,
{
    serve_until(stream, handler, future::pending(), ())
}

/// Once `closing` completes, it serves only what has arrived. `held` is dropped at the end.
#[track_caller]
pub(super) fn serve_until<S, F>(
    stream: S,
    handler: F,
    closing: impl Future<Output = ()> + Send + 'static,
    held: impl Send + 'static,
) -> task::JoinHandle<io::Result<()>>
where
    S: Stream,
    F: FnMut(&mut Connection<S>) -> io::Result<ControlFlow<()>> + Send + 'static,
{
    let connection =
        Connection { stream, input: Vec::new(), read: 0, has_consumed: false, output: Vec::new() };
    let (session, caller) = (Box::new((connection, handler)), panic::Location::caller());
    task::spawn(async move {
        let (_held, mut closing) = (held, pin!(Some(closing)));
        // The connection must be closed before `held` is dropped.
        let mut session = session;
        while session.0.await_request(closing.as_mut()).await? {
            let input_age = admission::input_age();
            let thread = spawn_continuation(Origin::at(caller), move || {
                admission::inherit_input_age(input_age);
                let (connection, handler) = &mut *session;
                (connection.run_handler(handler), session)
            });
            let flow;
            (flow, session) = match thread.await {
                Ok(ended) => ended,
                Err(cause) => match cause.downcast::<Error>() {
                    Ok(error) => return Err(io::Error::other(*error)),
                    Err(payload) => panic::resume_unwind(payload),
                },
            };
            if flow?.is_break() {
                break;
            }
        }
        Ok(())
    })
}

/// As [`thread_per_request`], but calls `on_overload` in place of `handler` for each request that
/// [`admit`](crate::admit) refuses. It should read the request and answer cheaply, or return `Break`.
#[track_caller]
pub fn thread_per_request_or<S, F, G>(
    stream: S,
    mut handler: F,
    mut on_overload: G,
) -> task::JoinHandle<io::Result<()>>
where
    S: Stream,
    F: FnMut(&mut Connection<S>) -> io::Result<ControlFlow<()>> + Send + 'static,
    G: FnMut(&mut Connection<S>) -> io::Result<ControlFlow<()>> + Send + 'static,
{
    thread_per_request(stream, move |connection| match crate::admit() {
        Ok(()) => handler(connection),
        Err(_) => on_overload(connection),
    })
}

/// The stream that the handler of [`thread_per_request`] is given. Reads and writes are buffered.
///
/// Buffered output is sent when the handler returns, and before any read that has to go to the
/// socket.
pub struct Connection<S> {
    stream: S,
    input: Vec<u8>,
    /// How many bytes of `input` have been consumed.
    read: usize,
    /// Whether the current call of the handler has consumed any input.
    has_consumed: bool,
    output: Vec<u8>,
}

impl<S: Stream> Connection<S> {
    /// The underlying stream, for its addresses and options. Reading or writing it directly
    /// bypasses the buffers.
    pub fn stream(&self) -> &S {
        &self.stream
    }

    /// The input that has arrived and not been consumed. While there is any, a handler may go on to
    /// the next request without returning, so that the replies are sent together.
    pub fn buffer(&self) -> &[u8] {
        &self.input[self.read..]
    }

    /// Waits until there is input, and frees both buffers meanwhile. Returns false if the peer has
    /// closed the connection, or there is none when `closing` completes. That is then cleared, and nothing more is read here.
    async fn await_request(
        &mut self,
        mut closing: Pin<&mut Option<impl Future<Output = ()>>>,
    ) -> io::Result<bool> {
        if !self.buffer().is_empty() || closing.is_none() {
            return Ok(!self.buffer().is_empty());
        }
        self.output = Vec::new();
        let limit = self.stream.socket().timeout(Direction::Read);
        let arrival = future::poll_fn(|cx| {
            if closing.as_mut().as_pin_mut().is_some_and(|it| it.poll(cx).is_ready()) {
                closing.set(None);
            }
            // The driver may not have seen the last input yet, so the socket is asked.
            if closing.is_none()
                && !matches!(
                    socket::peek(self.stream.socket().watched.get().as_fd(), &mut [0]),
                    Ok(1..)
                )
            {
                return Poll::Ready(Ok(false));
            }
            self.poll_input(cx)
        });
        match limit {
            Some(limit) => Box::pin(time::timeout(limit, arrival)).await?,
            None => arrival.await,
        }
    }

    fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        (self.input, self.read) = (Vec::new(), 0);
        let input = &mut self.input;
        let count =
            ready!(self.stream.socket().watched.poll(cx, Direction::Read, |socket: &_| {
                let mut arrived = SCRATCH.try_with(Cell::take).unwrap_or_default();
                arrived.clear();
                arrived.reserve(BUFFER);
                let progress = calls::read_into(&mut arrived)(socket);
                input.extend_from_slice(&arrived);
                _ = SCRATCH.try_with(|scratch| scratch.set(arrived));
                progress
            }))?;
        Poll::Ready(Ok(count > 0))
    }

    /// Calls `handler` for one request, and sends what it wrote.
    fn run_handler(
        &mut self,
        handler: impl FnOnce(&mut Self) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<ControlFlow<()>> {
        self.has_consumed = false;
        let flow = handler(self);
        // Flush even if the handler failed, since it may have written an error reply.
        let flushed = self.flush();
        let flow = flow?;
        flushed?;
        if flow.is_continue() && !self.has_consumed {
            let reason = "the handler read none of its request, so it would be called for ever";
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        Ok(flow)
    }
}

impl<S: Stream> BufRead for Connection<S> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.buffer().is_empty() {
            self.flush()?;
            self.input.clear();
            self.input.reserve(BUFFER);
            self.read = 0;
            let call = calls::read_into(&mut self.input);
            self.stream.socket().block("read", Direction::Read, call)?;
        }
        Ok(self.buffer())
    }

    fn consume(&mut self, count: usize) {
        self.read += count.min(self.buffer().len());
        self.has_consumed |= count > 0;
    }
}

impl<S: Stream> Read for Connection<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.buffer().is_empty() && !(1..BUFFER).contains(&buffer.len()) {
            self.flush()?;
            return self.stream.read(buffer);
        }
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl<S: Stream> Write for Connection<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        while self.output.len() + bytes.len() > 2 * BUFFER {
            let slices = [IoSlice::new(&self.output), IoSlice::new(bytes)];
            let (sent, waiting) = (self.stream.write_vectored(&slices)?, self.output.len());
            self.output.drain(..sent.min(waiting));
            if sent > waiting {
                return Ok(sent - waiting);
            }
        }
        self.output.reserve(if self.output.is_empty() { 1024 } else { 0 });
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            let sent = self.stream.write(&self.output)?;
            self.output.drain(..sent);
        }
        Ok(())
    }
}

debug_as!([S: fmt::Debug] Connection<S>, |it| stream = it.stream);
