//! The HTTP server's settings.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arachne::compat::hyper::Server;
use arachne::net::{TcpListener, TcpStream};
use arachne::sync::channel;
use arachne::{task, time, wait};
use axum::Router;
use axum::extract::{ConnectInfo, WebSocketUpgrade};
use axum::http::Version;
use axum::routing::{get, post};

use crate::http::Serving;

const HOUR: Duration = Duration::from_secs(3600);

pub(crate) fn start(server: Server) -> Serving {
    let router = Router::new()
        .route("/", get(async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string()))
        .route("/version", get(async |version: Version| format!("{version:?}")))
        .route("/large", get(async || vec![0u8; 32 << 20]))
        .route("/slow", get(|| time::sleep(Duration::from_millis(300))))
        .route("/length", post(async |body: String| body.len().to_string()))
        .route(
            "/socket",
            get(async |upgrade: WebSocketUpgrade| {
                upgrade
                    .on_upgrade(async |mut socket| while let Some(Ok(_)) = socket.recv().await {})
            }),
        )
        .route(
            "/unread",
            post(async |request: axum::extract::Request| {
                (std::future::pending::<()>().await, request).0
            }),
        )
        .route("/never", get(std::future::pending::<()>));
    let (listener, (stop, stopped)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), channel::oneshot());
    let (address, make) = (
        listener.local_addr().unwrap(),
        router.into_make_service_with_connect_info::<SocketAddr>(),
    );
    let server =
        task::spawn(server.serve_with_connect_info(listener, make, async { _ = stopped.await }));
    Serving { address, stop, server }
}

fn send(serving: &Serving, text: &str) -> TcpStream {
    let mut client = TcpStream::connect(serving.address).unwrap();
    client.write_all(text.as_bytes()).unwrap();
    client
}

pub(crate) fn request(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
}

#[arachne::test]
fn a_handler_sees_its_peers_address() {
    let serving = start(Server::new());
    let client = send(&serving, &request("/"));
    assert!(
        io::read_to_string(&client).unwrap().ends_with(&client.local_addr().unwrap().to_string())
    );
    serving.finish();
}

#[arachne::test]
fn a_client_that_stops_at_any_point_is_closed_after_the_idle_timeout() {
    let timeout = Duration::from_millis(20);
    let serving = start(Server::new().idle_timeout(Some(timeout)));
    for sent in ["", "P", "GET / HTTP/1.1\r\n", "GET / HTTP/1.1\r\nHost: x\r\n\r\n"] {
        let (began, client) = (time::now(), send(&serving, sent));
        // The default would take 30 s.
        client.set_read_timeout(Some(Duration::from_secs(25))).unwrap();
        let ended = io::read_to_string(client).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(_) | Err(io::ErrorKind::ConnectionReset)), "{sent:?}");
        assert!(began.elapsed() >= timeout);
    }
    serving.finish();
}

#[arachne::test(start_paused = true)]
fn the_idle_timeout_can_be_turned_off() {
    for timeout in [None, Some(Duration::MAX)] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let server = Server::new().idle_timeout(timeout);
        task::spawn(server.serve(
            TcpListener::from_std(listener).unwrap(),
            Router::new(),
            std::future::pending(),
        ));
        for _ in 0..2 {
            arachne::sleep(HOUR);
            client.write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
            assert!(arachne::run_blocking(|| client.read(&mut [0; 1000])).unwrap() > 0);
        }
    }
}

#[arachne::test]
fn a_slow_request_gets_503_and_a_large_head_431() {
    let serving =
        start(Server::new().request_timeout(Some(Duration::from_millis(5))).max_header_bytes(8192));
    for (path, status) in
        [("/never".to_owned(), b"HTTP/1.1 503"), ("/x".repeat(5000), b"HTTP/1.1 431")]
    {
        let mut answer = [0; 12];
        send(&serving, &request(&path)).read_exact(&mut answer).unwrap();
        assert_eq!(&answer, status);
    }
    serving.finish();
}

#[arachne::test]
fn connections_past_the_limit_wait_and_shutdown_gives_up_on_a_request() {
    let serving =
        start(Server::new().max_connections(1).shutdown_timeout(Some(Duration::from_millis(5))));
    let first = send(&serving, "");
    let mut second =
        send(&serving, &format!("GET / HTTP/1.1\r\nHost: x\r\n\r\n{}", request("/never")));
    second.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    assert_eq!(second.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    drop(first);
    second.set_read_timeout(None).and_then(|()| second.read_exact(&mut [0])).unwrap();
    serving.finish();
}

#[arachne::test]
fn a_bad_setting_is_named() {
    for (server, name) in [
        (Server::new().max_connections(0), "max_connections"),
        (Server::new().max_header_bytes(100), "max_header_bytes"),
        (Server::new().idle_timeout(Some(Duration::ZERO)), "idle_timeout"),
    ] {
        assert!(wait(start(server).server).unwrap().unwrap_err().to_string().contains(name));
    }
}

#[arachne::test]
fn curl_talks_https_in_both_versions_after_a_failed_handshake() {
    let (config, certificate) = crate::tls::server_config();
    let serving = start(Server::new().tls(Arc::new(config)));
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(certificate.pem().as_bytes()).unwrap();
    let _ = send(&serving, &request("/")).read_to_end(&mut Vec::new());
    for (flag, version) in [("--http1.1", "HTTP/1.1"), ("--http2", "HTTP/2.0")] {
        let (mut curl, port) = (support::tools::command("curl"), serving.address.port());
        curl.args([
            "-q",
            "-sS",
            "--noproxy",
            "*",
            flag,
            "--resolve",
            &format!("localhost:{port}:127.0.0.1"),
        ]);
        curl.arg("--cacert").arg(file.path()).arg(format!("https://localhost:{port}/version"));
        let output = arachne::process::output(&mut curl).unwrap();
        assert_eq!(
            output.stdout,
            version.as_bytes(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
    serving.finish();
}

#[arachne::test]
fn shutdown_does_not_wait_for_a_service_to_be_made() {
    let (listener, (asked, asks)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), channel::unbounded());
    let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let make = tower::service_fn(move |peer: SocketAddr| {
        asked.send(peer).unwrap();
        std::future::pending::<std::io::Result<Router>>()
    });
    let (server, stop) = (Server::new().idle_timeout(None), async { _ = asks.recv_async().await });
    arachne::wait(server.serve_with_connect_info(listener, make, stop)).unwrap();
}

#[arachne::test(start_paused = true)]
fn hypers_timer_reads_the_paused_clock() {
    use hyper::rt::Timer;
    arachne::sleep(HOUR);
    assert_eq!(arachne::compat::hyper::Timer::new().now(), arachne::time::now());
}

fn status(client: &mut TcpStream) -> String {
    let mut line = [0; 12];
    client.set_read_timeout(Some(Duration::from_secs(25))).unwrap();
    client.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line[9..]).into()
}

pub(crate) fn upload(path: &str, length: usize) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n")
}

#[arachne::test]
fn a_client_that_half_closes_is_answered_and_one_that_goes_frees_its_place() {
    let serving = start(Server::new().max_connections(1));
    drop(send(&serving, &request("/never")));
    let mut client = send(&serving, &request("/slow"));
    client.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(status(&mut client), "200");
    serving.finish();
}

#[arachne::test]
fn an_early_reply_reaches_a_client_that_is_still_uploading() {
    let serving = start(Server::new().max_header_bytes(10_000));
    let mut client = send(&serving, &upload("/", 8 << 13));
    for _ in 0..8 {
        client.write_all(&[b'x'; 1 << 13]).unwrap();
        arachne::sleep(Duration::from_millis(20));
    }
    assert_eq!(status(&mut client), "405");
    assert_eq!(status(&mut send(&serving, &request(&"/x".repeat(8000)))), "431");
    drop(client);
    serving.finish();
}

#[arachne::test]
fn a_request_that_came_before_shutdown_is_answered() {
    for _ in 0..20 {
        let (listener, (stop, stopped)) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), channel::unbounded());
        // The second is still in the kernel's queue.
        let mut clients =
            [(); 2].map(|()| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        clients.iter_mut().for_each(|it| it.write_all(request("/").as_bytes()).unwrap());
        let make = tower::service_fn(move |_| {
            std::future::ready(io::Result::Ok((stop.try_send(()), Router::new()).1))
        });
        let shutdown = async move { _ = stopped.recv_async().await };
        arachne::wait(Server::new().serve_with_connect_info(listener, make, shutdown)).unwrap();
        assert_eq!(clients.each_mut().map(status), ["404"; 2]);
    }
}

#[arachne::test]
fn under_http2_a_client_that_idles_or_holds_up_a_reply_loses_its_place_but_not_one_that_waits() {
    use arachne::compat::hyper::Executor;
    let serving =
        start(Server::new().idle_timeout(Some(Duration::from_millis(200))).max_connections(1));
    let ask = async |path: &str| {
        let stream = TcpStream::connect_async(serving.address).await.unwrap();
        let (mut client, connection) =
            hyper::client::conn::http2::handshake(Executor::current(), stream).await.unwrap();
        task::spawn(connection);
        let request = hyper::Request::get(format!("http://x{path}")).body(String::new());
        (client.send_request(request.unwrap()), client)
    };
    arachne::wait(async {
        let mut kept = Vec::new();
        for path in ["/", "/large", "/"] {
            let (response, client) = ask(path).await;
            kept.push((response.await.unwrap(), client));
        }
        let (response, _client) = ask("/never").await;
        assert!(time::timeout(Duration::from_secs(2), response).await.is_err());
        assert_eq!(arachne::Handle::current().metrics().http_connections(), 1);
    });
}
