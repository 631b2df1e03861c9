//! Handlers that block, over both protocols.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use arachne::compat::hyper::{RequestBody, Server, Streamed, blocking, streamed};
use arachne::net::{TcpListener, TcpStream};
use arachne::sync::channel;
use arachne::{run_blocking, task};
use axum::Router;
use hyper::{Request, Response};
use support::{PATIENCE, tools};

use crate::http::Serving;

const PROTOCOLS: [&str; 2] = ["--http1.1", "--http2-prior-knowledge"];

/// What curl prints, with the status after it, and whether it succeeded.
fn curl(serving: &Serving, path: &str, flags: &[&str]) -> (String, bool) {
    let mut curl = tools::command("curl");
    curl.args(["-q", "-s", "--noproxy", "*", "-w", " %{http_code}"]).args(flags);
    curl.arg(format!("http://{}{path}", serving.address));
    let output = run_blocking(|| curl.output()).unwrap();
    (String::from_utf8(output.stdout).unwrap(), output.status.success())
}

fn respond(request: Request<RequestBody>) -> Response<String> {
    Response::new(match request.uri().path() {
        "/panic" => std::panic::resume_unwind(Box::new("on purpose")),
        _ => io::read_to_string(request.into_body()).unwrap().to_uppercase(),
    })
}

struct SendOnDrop(mpsc::Sender<()>);

impl Drop for SendOnDrop {
    fn drop(&mut self) {
        let _ = self.0.send(());
    }
}

#[arachne::test]
fn it_is_a_whole_server_and_a_panic_answers_500() {
    let (listener, (stop, stopped)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), channel::oneshot());
    let address = listener.local_addr().unwrap();
    let server =
        task::spawn(Server::new().serve(listener, blocking(respond), async { _ = stopped.await }));
    let serving = Serving { address, stop, server };
    for protocol in PROTOCOLS {
        assert_eq!(curl(&serving, "/", &[protocol, "-d", "silk"]).0, "SILK 200");
        assert_eq!(curl(&serving, "/panic", &[protocol]).0, " 500");
        assert_eq!(curl(&serving, "/", &[protocol]).0, " 200");
    }
    serving.finish();
}

#[arachne::test]
fn as_a_route_it_streams_both_ways_and_a_failure_cuts_the_reply_short() {
    let echo = |request: Request<RequestBody>| {
        Response::new(streamed(|out| io::copy(&mut request.into_body(), out).map(drop)))
    };
    let fail = |_| -> Response<Streamed> {
        Response::new(streamed(|out| out.write_all(b"half").and(Err(io::ErrorKind::Other.into()))))
    };
    let serving = Serving::start(
        Router::new().route_service("/echo", blocking(echo)).route_service("/fail", blocking(fail)),
    );
    let (mut file, text) = (tempfile::NamedTempFile::new().unwrap(), "silk".repeat(200_000));
    file.write_all(text.as_bytes()).unwrap();
    for protocol in PROTOCOLS {
        let upload =
            [protocol, "-H", "Expect:", "--data-binary", &format!("@{}", file.path().display())];
        assert!(curl(&serving, "/echo", &upload) == (format!("{text} 200"), true), "{protocol}");
        assert!(!curl(&serving, "/fail", &[protocol]).1, "{protocol}");
    }
    serving.finish();
}

#[arachne::test]
fn a_client_that_goes_away_or_a_deadline_cancels_the_thread() {
    let (ended, has_ended) = mpsc::channel();
    let wait = move |_| -> Response<String> {
        let _ended = SendOnDrop(ended.clone());
        loop {
            arachne::sleep(Duration::MAX);
        }
    };
    let limited = blocking(wait.clone()).timeout(Duration::from_millis(200));
    let serving = Serving::start(
        Router::new().route_service("/", blocking(wait)).route_service("/limited", limited),
    );
    for protocol in PROTOCOLS {
        assert_eq!(curl(&serving, "/", &[protocol, "--max-time", "1"]), (" 000".into(), false));
        has_ended.recv_timeout(PATIENCE).unwrap();
        assert_eq!(curl(&serving, "/limited", &[protocol]).0, " 503");
        has_ended.recv_timeout(PATIENCE).unwrap();
    }
    // At the deadline, the thread may notice that or its cancellation first.
    let metrics = arachne::Handle::current().metrics();
    assert!(
        metrics.cancellations() >= 2 && metrics.cancellations() + metrics.expired_deadlines() == 4
    );
    serving.finish();
}

#[arachne::test]
fn a_writer_waits_for_its_client_and_ends_when_that_goes() {
    let ((ended, has_ended), megabytes) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)));
    let written = Arc::clone(&megabytes);
    let flood = move |_| {
        let (ended, written) = (SendOnDrop(ended.clone()), Arc::clone(&written));
        Response::new(streamed(move |out| {
            let _ended = ended;
            loop {
                out.write_all(&vec![0; 1 << 20])?;
                written.fetch_add(1, SeqCst);
            }
        }))
    };
    let serving = Serving::start(Router::new().route_service("/", blocking(flood)));
    let mut client = TcpStream::connect(serving.address).unwrap();
    client.write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    client.read_exact(&mut [0]).unwrap();
    arachne::sleep(Duration::from_millis(300));
    assert!(megabytes.load(SeqCst) < 64);
    drop(client);
    has_ended.recv_timeout(PATIENCE).unwrap();
    serving.finish();
}
