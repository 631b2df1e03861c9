//! An HTTP server with graceful shutdown.

use std::convert::Infallible;
use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tower_service::Service;

use super::admitting::Admitting;
use super::shutdown_signal::ShutdownSignal;
use super::{Executor, Timer};
use crate::net::{TcpListener, TcpStream};
use crate::sync::channel;
use crate::{task, time};

type AnyError = Box<dyn Error + Send + Sync>;

/// How long a new connection may send nothing before it is closed, and the interval between HTTP/2
/// keep-alive pings. hyper's own timeout covers only the head of an HTTP/1 request.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// Serves an axum `Router`, or any tower service, over HTTP/1.1 and HTTP/2, with a task for each
/// connection and `TCP_NODELAY` set.
///
/// With [`shed_above`](crate::RuntimeBuilder::shed_above), it answers 503 to each request that
/// [`admit`](crate::admit) refuses.
///
/// When `shutdown` completes, the server stops listening, closes idle connections, and returns once
/// the requests in progress have been answered. If this future is dropped, its connections shut
/// down in the same graceful way.
///
/// ```no_run
/// use arachne::{compat::hyper::serve, net::TcpListener, signal::Signals};
///
/// let router = axum::Router::new().route("/", axum::routing::get(|| async { "hello" }));
/// let (listener, stop) = (TcpListener::bind("127.0.0.1:8080")?, Signals::termination()?);
/// let shutdown = async move { _ = stop.recv_async().await };
/// arachne::run(|| arachne::wait(serve(listener, router, shutdown)))?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
/// If the listener itself is unusable. An error on one connection, or a lack of descriptors, is
/// only logged.
///
/// # Panics
/// Outside a runtime.
pub async fn serve<S, B>(
    listener: TcpListener,
    service: S,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()>
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<AnyError>,
    B: Body<Data: Send, Error: Into<AnyError>> + Send + 'static,
{
    serve_each(listener, move |_| service.clone(), shutdown).await
}

/// As [`serve`], but calls `service_for` with the peer's address to make a service for each
/// connection.
pub async fn serve_each<S, B>(
    listener: TcpListener,
    mut service_for: impl FnMut(SocketAddr) -> S,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()>
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<AnyError>,
    B: Body<Data: Send, Error: Into<AnyError>> + Send + 'static,
{
    // Nothing is ever sent. Each connection holds a sender, so the channel disconnects when the
    // last one ends.
    let (alive, all_ended) = channel::unbounded::<Infallible>();
    let closing = ShutdownSignal::default();
    let mut shutdown = pin!(shutdown);
    let outcome = loop {
        match unless(shutdown.as_mut(), listener.accept_async()).await {
            None => break Ok(()),
            Some(Ok((stream, peer))) => {
                let connection = serve_connection(stream, service_for(peer), closing.listen());
                let alive = alive.clone();
                task::spawn(async move {
                    let _alive = alive;
                    if let Err(error) = connection.await {
                        tracing::debug!(%peer, %error, "an HTTP connection failed");
                    }
                });
            }
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidInput => break Err(error),
            Some(Err(error)) => tracing::warn!(%error, "could not accept a connection"),
        }
    };
    drop((listener, closing, alive));
    let _ = all_ended.recv_async().await;
    outcome
}

/// Serves one connection until it ends. Once `closing` completes, shuts it down gracefully.
async fn serve_connection<S, B>(
    stream: TcpStream,
    service: S,
    closing: impl Future<Output = ()>,
) -> Result<(), AnyError>
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<AnyError>,
    B: Body<Data: Send, Error: Into<AnyError>> + Send + 'static,
{
    stream.set_nodelay(true)?;
    let mut closing = pin!(closing);
    match unless(closing.as_mut(), time::timeout(IDLE_LIMIT, stream.readable_async())).await {
        Some(readable) => readable??,
        None => return Ok(()),
    }
    let mut builder = auto::Builder::new(Executor::current());
    builder
        .http1()
        .timer(Timer)
        .http2()
        .timer(Timer)
        .enable_connect_protocol()
        .keep_alive_interval(IDLE_LIMIT);
    let service = Admitting(TowerToHyperService::new(service));
    let mut connection = pin!(builder.serve_connection_with_upgrades(stream, service));
    if let Some(ended) = unless(closing, connection.as_mut()).await {
        return ended;
    }
    connection.as_mut().graceful_shutdown();
    connection.await
}

/// The output of `future`, or `None` if `stop` completes first.
async fn unless<T>(
    mut stop: Pin<&mut impl Future<Output = ()>>,
    future: impl Future<Output = T>,
) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|cx| match stop.as_mut().poll(cx) {
        Poll::Ready(()) => Poll::Ready(None),
        Poll::Pending => future.as_mut().poll(cx).map(Some),
    })
    .await
}
