//! Serving one connection, from its first byte to its graceful end.

use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::{Request, Response, rt};
use hyper_util::service::TowerToHyperService;
use tower_service::Service;

use super::Server;
use super::admitting::Admitting;
use crate::net::TcpStream;
use crate::time::{self, Elapsed};

pub(super) type AnyError = Box<dyn Error + Send + Sync>;

/// Serves `stream` until it ends. Once `closing` completes, shuts it down gracefully.
pub(super) async fn serve<S, B>(
    server: &Server,
    stream: TcpStream,
    service: impl Future<Output = Result<S, AnyError>>,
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
    // hyper's buffers are made only once there is something to read.
    let ready = async { Ok::<_, AnyError>((service.await?, stream.readable_async().await?).0) };
    let service = match unless(closing.as_mut(), within(server.idle_timeout, ready)).await {
        Some(service) => service??,
        None => return Ok(()),
    };
    #[cfg(feature = "rustls")]
    if let Some(config) = server.tls.clone() {
        // It is boxed so that a plain connection's future is no larger for it.
        return Box::pin(async move {
            let handshake = tokio_rustls::TlsAcceptor::from(config).accept(stream);
            let Some(stream) =
                unless(closing.as_mut(), within(server.idle_timeout, handshake)).await
            else {
                return Ok(());
            };
            speak_http(server, hyper_util::rt::TokioIo::new(stream??), service, closing).await
        })
        .await;
    }
    speak_http(server, stream, service, closing).await
}

async fn speak_http<S, B>(
    server: &Server,
    stream: impl rt::Read + rt::Write + Unpin + Send + 'static,
    service: S,
    closing: Pin<&mut impl Future<Output = ()>>,
) -> Result<(), AnyError>
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<AnyError>,
    B: Body<Data: Send, Error: Into<AnyError>> + Send + 'static,
{
    let protocols = server.protocols();
    let service =
        Admitting { service: TowerToHyperService::new(service), timeout: server.request_timeout };
    let mut connection = pin!(protocols.serve_connection_with_upgrades(stream, service));
    if let Some(ended) = unless(closing, connection.as_mut()).await {
        return ended;
    }
    connection.as_mut().graceful_shutdown();
    within(server.shutdown_timeout, connection).await?
}

async fn within<T>(limit: Option<Duration>, future: impl Future<Output = T>) -> Result<T, Elapsed> {
    match limit {
        Some(limit) => time::timeout(limit, future).await,
        None => Ok(future.await),
    }
}

/// The output of `future`, or `None` if `stop` completes first.
pub(super) async fn unless<T>(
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
