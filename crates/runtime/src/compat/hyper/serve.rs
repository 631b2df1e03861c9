//! Accepting an HTTP server's connections, and shutting it down gracefully.

use std::future::{self, poll_fn};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use tower_service::Service;

use super::Server;
use super::connection::{self, AnyError, unless};
use super::link::Link;
use crate::net::{Drain, TcpListener, TcpStream};
use crate::sync::Semaphore;
use crate::task;

/// Serves an axum `Router`, or any tower service, over HTTP/1.1 and HTTP/2, with a task for each
/// connection and `TCP_NODELAY` set. [`Server`] has settings for timeouts, limits and TLS.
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
    Server::new().serve(listener, service, shutdown).await
}

impl Server {
    /// As [`serve`], with these settings.
    ///
    /// # Errors
    /// Also if a setting is out of range.
    pub async fn serve<S, B>(
        self,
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
        self.accept(listener, move |_| future::ready(Ok(service.clone())), shutdown).await
    }

    /// As [`serve`](Self::serve), but `make_service` is given each peer's address, and makes that
    /// connection's service. For axum's `ConnectInfo`, pass
    /// `router.into_make_service_with_connect_info::<SocketAddr>()`.
    pub async fn serve_with_connect_info<M, S, B>(
        self,
        listener: TcpListener,
        make_service: M,
        shutdown: impl Future<Output = ()>,
    ) -> io::Result<()>
    where
        S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
        S::Future: Send,
        S::Error: Into<AnyError>,
        B: Body<Data: Send, Error: Into<AnyError>> + Send + 'static,
        M: Service<SocketAddr, Response = S, Error: Into<AnyError>, Future: Send>,
        M: Clone + Send + 'static,
    {
        let service_for = move |peer| {
            let mut make_service = make_service.clone();
            async move {
                poll_fn(|cx| make_service.poll_ready(cx)).await.map_err(Into::<AnyError>::into)?;
                make_service.call(peer).await.map_err(Into::into)
            }
        };
        self.accept(listener, service_for, shutdown).await
    }

    async fn accept<F, S, B>(
        self,
        listener: TcpListener,
        mut service_for: impl FnMut(SocketAddr) -> F,
        shutdown: impl Future<Output = ()>,
    ) -> io::Result<()>
    where
        S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
        S::Future: Send,
        S::Error: Into<AnyError>,
        B: Body<Data: Send, Error: Into<AnyError>> + Send + 'static,
        F: Future<Output = Result<S, AnyError>> + Send + 'static,
    {
        self.validate()?;
        let room = self.max_connections.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        let (server, room) = (Arc::new(self), Arc::new(Semaphore::new(room)));
        let (drain, mut shutdown) = (Drain::new(), pin!(shutdown));
        let mut start = |link, peer: SocketAddr| {
            let (server, service) = (Arc::clone(&server), service_for(peer));
            let (closing, held) = drain.add();
            task::spawn(async move {
                if let Err(error) = connection::serve(&server, link, service, closing, held).await {
                    tracing::debug!(%peer, %error, "an HTTP connection failed");
                }
            });
        };
        let outcome = loop {
            let next = async {
                (Arc::clone(&room).acquire_owned_async().await, listener.accept_async().await)
            };
            match unless(shutdown.as_mut(), next).await {
                None => break Ok(()),
                Some((place, Ok((stream, peer)))) => start(Link::new(stream, place), peer),
                Some((_, Err(error))) if error.kind() == io::ErrorKind::InvalidInput => {
                    break Err(error);
                }
                Some((_, Err(error))) => tracing::warn!(%error, "could not accept a connection"),
            }
        };
        // Closing the listener would reset these, though their requests may have arrived.
        for (stream, peer) in queued_on(listener) {
            let Some(place) = Arc::clone(&room).try_acquire_owned() else { break };
            start(Link::new(stream, place), peer);
        }
        drain.finish_async().await;
        outcome
    }
}

/// The connections in the kernel's queue. The limit keeps a flood of new ones from holding up shutdown.
fn queued_on(listener: TcpListener) -> impl Iterator<Item = (TcpStream, SocketAddr)> {
    const MOST: usize = 4096;
    let listener = listener.into_std().and_then(|it| it.set_nonblocking(true).map(|()| it)).ok();
    let accept = move || {
        let (stream, peer) = listener.as_ref()?.accept().ok()?;
        Some((TcpStream::from_std(stream).ok()?, peer))
    };
    std::iter::from_fn(accept).take(MOST)
}
