//! The settings of an HTTP server.

use std::io;
use std::time::Duration;

use arachne_policy::InvalidSetting;
use hyper_util::server::conn::auto;

use super::activity::WINDOW;
use super::{Executor, Timer};

const USUAL_TIMEOUT: Duration = Duration::from_secs(30);
/// hyper's smallest buffer.
const FEWEST_HEADER_BYTES: u32 = 8192;

/// An HTTP server's timeouts, limits and TLS. `None` turns a timeout off.
///
/// ```no_run
/// use std::{future, time::Duration};
/// use arachne::{compat::hyper::Server, net::TcpListener};
///
/// async fn serve_http() -> std::io::Result<()> {
///     let router = axum::Router::new().route("/", axum::routing::get(async || "hello"));
///     let server = Server::new().idle_timeout(Some(Duration::from_secs(75))).max_connections(10_000);
///     server.serve(TcpListener::bind_async("127.0.0.1:8080").await?, router, future::pending()).await
/// }
/// ```
///
/// A connection that has been upgraded, as to a WebSocket, belongs to its handler. It still counts against
/// [`max_connections`](Self::max_connections), but may be quiet for any time, and shutdown does not wait for it. The size of a body is for the service to limit.
#[derive(Clone, Debug)]
#[must_use = "a server does nothing until it serves"]
pub struct Server {
    pub(super) idle_timeout: Option<Duration>,
    ping_interval: Option<Duration>,
    pub(super) request_timeout: Option<Duration>,
    pub(super) shutdown_timeout: Option<Duration>,
    pub(super) max_connections: Option<usize>,
    max_streams: Option<u32>,
    pub(super) max_header_bytes: Option<u32>,
    #[cfg(feature = "rustls")]
    pub(super) tls: Option<std::sync::Arc<tokio_rustls::rustls::ServerConfig>>,
}

impl Default for Server {
    fn default() -> Server {
        Server {
            idle_timeout: Some(USUAL_TIMEOUT),
            ping_interval: Some(USUAL_TIMEOUT),
            request_timeout: None,
            shutdown_timeout: None,
            max_connections: None,
            max_streams: None,
            max_header_bytes: None,
            #[cfg(feature = "rustls")]
            tls: None,
        }
    }
}

impl Server {
    /// The settings that [`serve`](super::serve) uses.
    pub fn new() -> Server {
        Server::default()
    }

    /// How long a client may take over a TLS handshake or the head of its next request, send none of a body, or take none of a
    /// reply. Its connection is then closed, though under HTTP/2 not while the service is at work on another of its requests.
    /// The default is 30 s.
    pub fn idle_timeout(self, timeout: Option<Duration>) -> Server {
        Server { idle_timeout: timeout, ..self }
    }

    /// How often a quiet HTTP/2 connection is pinged. It is closed if no answer comes in 20 s. The default
    /// is 30 s.
    pub fn ping_interval(self, interval: Option<Duration>) -> Server {
        Server { ping_interval: interval, ..self }
    }

    /// How long the service may take to give the head of its response. Its future is then dropped, and
    /// the answer is 503. By default there is no limit.
    pub fn request_timeout(self, timeout: Option<Duration>) -> Server {
        Server { request_timeout: timeout, ..self }
    }

    /// How long shutdown waits for the requests in progress, before it closes their connections. By
    /// default there is no limit.
    pub fn shutdown_timeout(self, timeout: Option<Duration>) -> Server {
        Server { shutdown_timeout: timeout, ..self }
    }

    /// The most connections to serve at once. Further ones wait in the kernel's queue. By default there
    /// is no limit.
    pub fn max_connections(self, connections: usize) -> Server {
        Server { max_connections: Some(connections), ..self }
    }

    /// The most requests at once on an HTTP/2 connection. The default is hyper's, 200.
    pub fn max_streams(self, streams: u32) -> Server {
        Server { max_streams: Some(streams), ..self }
    }

    /// The largest head of a request, which must be at least 8 KiB. A larger one gets 431. The defaults
    /// are hyper's: about 400 KiB for HTTP/1, and 16 KiB for HTTP/2.
    pub fn max_header_bytes(self, bytes: u32) -> Server {
        Server { max_header_bytes: Some(bytes), ..self }
    }

    /// Serves HTTPS. If `config` names no ALPN protocols, it offers HTTP/2 and HTTP/1.1. It needs the
    /// feature `rustls`, and rustls 0.23.
    #[cfg(feature = "rustls")]
    pub fn tls(
        self,
        config: impl Into<std::sync::Arc<tokio_rustls::rustls::ServerConfig>>,
    ) -> Server {
        let mut config = config.into();
        if config.alpn_protocols.is_empty() {
            std::sync::Arc::make_mut(&mut config).alpn_protocols =
                vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        }
        Server { tls: Some(config), ..self }
    }

    pub(super) fn validate(&self) -> io::Result<()> {
        let is_zero = |timeout| timeout == Some(Duration::ZERO);
        let zeros = [
            ("idle_timeout", is_zero(self.idle_timeout)),
            ("ping_interval", is_zero(self.ping_interval)),
            ("request_timeout", is_zero(self.request_timeout)),
            ("max_connections", self.max_connections == Some(0)),
            ("max_streams", self.max_streams == Some(0)),
        ];
        let invalid = if let Some((name, _)) = zeros.into_iter().find(|&(_, is_zero)| is_zero) {
            InvalidSetting::new(name, 0, "it must be above zero")
        } else if let Some(bytes) = self.max_header_bytes.filter(|&it| it < FEWEST_HEADER_BYTES) {
            let reason = format!("it must be at least {FEWEST_HEADER_BYTES}");
            InvalidSetting::new("max_header_bytes", bytes, reason)
        } else {
            return Ok(());
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, invalid))
    }

    pub(super) fn protocols(&self) -> auto::Builder<Executor> {
        // hyper adds these to an `Instant`, which would overflow.
        let capped = |timeout: Option<Duration>| timeout.map(|it| it.min(crate::time::CENTURY));
        let mut builder = auto::Builder::new(Executor::current());
        builder
            .http1()
            .timer(Timer)
            .half_close(true)
            .header_read_timeout(capped(self.idle_timeout));
        builder.http2().timer(Timer).enable_connect_protocol();
        builder.http2().initial_connection_window_size(WINDOW).initial_stream_window_size(WINDOW);
        builder.http2().keep_alive_interval(capped(self.ping_interval));
        if let Some(streams) = self.max_streams {
            builder.http2().max_concurrent_streams(streams);
        }
        if let Some(bytes) = self.max_header_bytes {
            builder.http1().max_buf_size(bytes as usize).http2().max_header_list_size(bytes);
        }
        builder
    }
}
