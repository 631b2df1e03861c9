//! A service whose handler is a plain function that may block.

use std::convert::Infallible;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body, Bytes};
use hyper::{Request, Response, StatusCode};
use tower_service::Service;

use super::admitting::MaybeBody;
use super::bodies::{CancelOnDrop, RequestBody};
use super::connection::AnyError;
use crate::Error;
use crate::context::{Origin, in_span};
use crate::ops::interrupt::Interrupt;
use crate::thread::spawn_continuation;
use crate::time::{self, Sleep};

/// Makes a tower service that calls `handler` on a new thread for each request. Pass it to [`Server::serve`](super::Server::serve),
/// or to `route_service` on an axum `Router`.
///
/// The handler reads the request's body with `Read`, and can stream its reply with [`streamed`](super::streamed). If it panics, the
/// answer is 500. If the client goes away, the thread is [cancelled](crate::JoinHandle::cancel). It runs in a `tracing` span named `request`, which has the method and path.
///
/// ```no_run
/// use arachne::compat::hyper::{RequestBody, Server, blocking};
/// use hyper::{Request, Response};
///
/// fn shout(request: Request<RequestBody>) -> Response<String> {
///     let text = std::io::read_to_string(request.into_body()).unwrap_or_default();
///     Response::new(text.to_uppercase())
/// }
///
/// let listener = arachne::net::TcpListener::bind("127.0.0.1:8080")?;
/// let serving = Server::new().serve(listener, blocking(shout), std::future::pending());
/// arachne::run(|| arachne::wait(serving))?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[track_caller]
pub fn blocking<F, B>(handler: F) -> Blocking<F>
where
    F: Fn(Request<RequestBody>) -> Response<B> + Send + Sync + 'static,
{
    Blocking { handler: Arc::new(handler), timeout: None, site: Location::caller() }
}

/// The service that [`blocking()`] makes.
pub struct Blocking<F> {
    handler: Arc<F>,
    timeout: Option<Duration>,
    site: &'static Location<'static>,
}

impl<F> Blocking<F> {
    /// Gives each handler a [deadline](crate::with_deadline), this long after its request came. Once that passes, the answer is 503, even
    /// if the thread is in a call that cannot be cancelled.
    pub fn timeout(self, timeout: Duration) -> Blocking<F> {
        Blocking { timeout: Some(timeout), ..self }
    }
}

impl<F, In, B> Service<Request<In>> for Blocking<F>
where
    F: Fn(Request<RequestBody>) -> Response<B> + Send + Sync + 'static,
    In: Body<Data = Bytes, Error: Into<AnyError>> + Send + 'static,
    B: Send + 'static,
{
    type Response = Response<MaybeBody<B>>;
    type Error = Infallible;
    type Future = Handling<B>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Handling<B> {
        let (handler, request) = (Arc::clone(&self.handler), request.map(RequestBody::new));
        let span = tracing::info_span!("request", method = %request.method(), path = ?request.uri().path());
        let limit = self.timeout.map(time::sleep);
        let (span, deadline) = (span.or_current(), limit.as_ref().map(Sleep::deadline));
        let handle = move || {
            let respond = || in_span(span, || handler(request));
            match deadline {
                Some(deadline) => crate::with_deadline(deadline, respond).ok(),
                None => Some(respond()),
            }
        };
        Handling { thread: CancelOnDrop(spawn_continuation(Origin::at(self.site), handle)), limit }
    }
}

/// The future of a [`Blocking`] service. Dropping it cancels the handler.
pub struct Handling<B> {
    thread: CancelOnDrop<Option<Response<B>>>,
    limit: Option<Sleep>,
}

impl<B> Future for Handling<B> {
    type Output = Result<Response<MaybeBody<B>>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let status = match Pin::new(&mut self.thread.0).poll(cx) {
            Poll::Ready(Ok(Some(response))) => return Poll::Ready(Ok(response.map(MaybeBody::of))),
            Poll::Ready(Err(cause)) if !cause.is::<Error>() && Interrupt::of(&*cause).is_none() => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            Poll::Pending
                if self.limit.as_mut().is_none_or(|it| it.poll_deadline(cx).is_pending()) =>
            {
                return Poll::Pending;
            }
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Poll::Ready(Ok(MaybeBody::only(status)))
    }
}

impl<F> Clone for Blocking<F> {
    fn clone(&self) -> Blocking<F> {
        Blocking { handler: Arc::clone(&self.handler), ..*self }
    }
}

debug_as!([F] Blocking<F>, |it| timeout = it.timeout);
