//! Serving one connection, from its first byte to its graceful end.

use std::error::Error;
use std::future::poll_fn;
use std::os::fd::AsFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tower_service::Service;

use super::Server;
use super::admitting::Admitting;
use super::frames::Followed;
use super::link::{Io, Link};
use crate::sys::poller;
use crate::time::{self, Elapsed};

pub(super) type AnyError = Box<dyn Error + Send + Sync>;

/// At shutdown, input that has arrived has this long to be read.
const LAST_READ: Duration = Duration::from_secs(1);
/// Most requests are answered before this, and so need no watch on their clients.
const WATCH_AFTER: Duration = Duration::from_millis(50);
/// A client that has only stopped sending looks like one that has gone. It gets its answer if some of that comes this often.
const HALF_CLOSED_WAIT: Duration = Duration::from_secs(1);

/// Serves the connection until it ends. Once `closing` completes, shuts it down gracefully. Shutdown waits for
/// `awaited` to be dropped.
pub(super) async fn serve<S, B>(
    server: &Server,
    link: Arc<Link>,
    service: impl Future<Output = Result<S, AnyError>>,
    closing: impl Future<Output = ()>,
    awaited: impl Send,
) -> Result<(), AnyError>
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<AnyError>,
    B: Body<Data: Send, Error: Into<AnyError>> + Send + 'static,
{
    link.stream.set_nodelay(true)?;
    let timeout = server
        .idle_timeout
        .map(|it| it.clamp(Duration::from_secs(1), Duration::from_millis(i32::MAX as u64)));
    // The kernel knows best whether a client is taking its reply. It must be left time to retransmit.
    socket2::SockRef::from(&link.stream).set_tcp_user_timeout(timeout)?;
    let (mut closing, stream) = (pin!(closing), Io::new(&link, server.idle_timeout));
    // hyper's buffers are made only once there is something to read.
    let ready =
        async { Ok::<_, AnyError>((service.await?, link.stream.readable_async().await?).0) };
    let ready = within(server.idle_timeout, ready);
    let Some(service) = until_closed(&link, closing.as_mut(), pin!(ready)).await else {
        return Ok(());
    };
    let service = service??;
    #[cfg(feature = "rustls")]
    if let Some(config) = server.tls.clone() {
        // It is boxed so that a plain connection's future is no larger for it.
        return Box::pin(async {
            let handshake = tokio_rustls::TlsAcceptor::from(config).accept(stream);
            let handshake = within(server.idle_timeout, handshake);
            let Some(stream) = until_closed(&link, closing.as_mut(), pin!(handshake)).await else {
                return Ok(());
            };
            speak_http(server, &link, stream??, service, closing, awaited).await
        })
        .await;
    }
    speak_http(server, &link, stream, service, closing, awaited).await
}

async fn speak_http<S, B>(
    server: &Server,
    link: &Arc<Link>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    service: S,
    closing: Pin<&mut impl Future<Output = ()>>,
    awaited: impl Send,
) -> Result<(), AnyError>
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<AnyError>,
    B: Body<Data: Send, Error: Into<AnyError>> + Send + 'static,
{
    let protocols = server.protocols();
    let (timeout, max_header_bytes) = (server.request_timeout, server.max_header_bytes);
    let service = Admitting {
        service: TowerToHyperService::new(service),
        timeout,
        max_header_bytes,
        link: Arc::clone(link),
    };
    let mut awaited = Some(awaited);
    let ended = {
        let stream = TokioIo::new(Followed::new(stream, &link.activity));
        let mut connection = pin!(protocols.serve_connection_with_upgrades(stream, service));
        let stalled = |is_closing| link.activity.stalled_for(server.idle_timeout, is_closing);
        let serving = first_of(until_abandoned(link, connection.as_mut()), stalled(false));
        let first = until_closed(link, closing, pin!(serving)).await.flatten();
        match first {
            Some(ended) => ended,
            // It is boxed so that an open connection's future is no larger for it.
            None => {
                Box::pin(async {
                    connection.as_mut().graceful_shutdown();
                    let stalled = async {
                        time::sleep(LAST_READ).await;
                        stalled(true).await
                    };
                    let tunnels = poll_fn(|_| {
                        if link.activity.has_only_tunnels() {
                            Poll::Ready(())
                        } else {
                            Poll::Pending
                        }
                    });
                    let rest = first_of(
                        first_of(until_abandoned(link, connection.as_mut()), stalled),
                        tunnels,
                    );
                    if let Some(ended) = within(server.shutdown_timeout, rest).await? {
                        return ended.unwrap_or(Ok(()));
                    }
                    // They belong to their handlers, as an upgraded connection does under HTTP/1.
                    awaited = None;
                    connection.await
                })
                .await
            }
        }
    };
    let is_upgraded = Arc::strong_count(link) > 1;
    if (link.awaits_body.swap(false, Relaxed) || link.has_input()) && !is_upgraded {
        Box::pin(link.linger()).await;
    }
    drop(awaited);
    ended
}

/// The output of `future`, or `None` once `closing` has completed and the input that had come by then has been read.
async fn until_closed<T>(
    link: &Link,
    closing: Pin<&mut impl Future<Output = ()>>,
    mut future: Pin<&mut impl Future<Output = T>>,
) -> Option<T> {
    if let Some(output) = unless(closing, future.as_mut()).await {
        return Some(output);
    }
    let read_input = poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Pending if !link.has_input() => Poll::Ready(None),
        polled => polled.map(Some),
    });
    time::timeout(LAST_READ, read_input).await.ok().flatten()
}

/// Fails if the client goes while `connection` waits for the service, and so is not reading.
async fn until_abandoned(
    link: &Link,
    mut connection: Pin<&mut impl Future<Output = Result<(), AnyError>>>,
) -> Result<(), AnyError> {
    let has_gone = || async {
        time::sleep(WATCH_AFTER).await;
        // Unread input hides the end, which must then be asked after.
        Box::pin(async {
            while link.stream.peek_async(&mut [0]).await? > 0
                && !poller::has_hung_up(link.stream.as_fd()).unwrap_or(false)
            {
                time::sleep(HALF_CLOSED_WAIT).await;
            }
            time::sleep(HALF_CLOSED_WAIT).await;
            std::io::Result::Ok(())
        })
        .await
    };
    let mut watch = pin!(None);
    poll_fn(|cx| {
        // TLS may have read ahead in the last poll, when hyper itself wanted no more.
        link.is_reading.store(false, Relaxed);
        let polled = connection.as_mut().poll(cx);
        if polled.is_ready() || !link.awaits_service() || link.has_moved.swap(false, Relaxed) {
            watch.set(None);
        }
        if polled.is_pending() && link.awaits_service() && watch.is_none() {
            watch.set(Some(has_gone()));
        }
        match watch.as_mut().as_pin_mut().map(|watch| watch.poll(cx)) {
            Some(Poll::Ready(_)) => Poll::Ready(Err("the client has gone".into())),
            _ => polled,
        }
    })
    .await
}

async fn within<T>(limit: Option<Duration>, future: impl Future<Output = T>) -> Result<T, Elapsed> {
    match limit {
        Some(limit) => time::timeout(limit, future).await,
        None => Ok(future.await),
    }
}

/// As [`unless`], but `stop` is polled second, and so sees what `future` has done.
async fn first_of<T>(future: impl Future<Output = T>, stop: impl Future<Output = ()>) -> Option<T> {
    let (mut future, mut stop) = (pin!(future), pin!(stop));
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Pending => stop.as_mut().poll(cx).map(|()| None),
        ready => ready.map(Some),
    })
    .await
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
