//! axum, tonic and reqwest.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use arachne::compat::hyper::{Executor, Timer, serve};
use arachne::compat::tokio::bridge;
use arachne::net::{TcpListener, TcpStream};
use arachne::sync::channel;
use arachne::{task, wait};
use axum::Router;
use axum::http::Version;
use axum::routing::{get, post};
use hyper::client::conn::http2;
use support::{fixed, message};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};

pub(crate) struct Serving {
    pub(crate) address: SocketAddr,
    pub(crate) stop: channel::OneshotSender<()>,
    pub(crate) server: task::JoinHandle<io::Result<()>>,
}

impl Serving {
    pub(crate) fn start(router: Router) -> Serving {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (listener, (stop, stopped)) =
            (TcpListener::from_std(listener).unwrap(), channel::oneshot());
        let address = listener.local_addr().unwrap();
        Serving {
            address,
            stop,
            server: task::spawn(serve(listener, router, async { _ = stopped.await })),
        }
    }

    pub(crate) fn finish(self) {
        self.stop.send(()).unwrap();
        wait(self.server).unwrap().unwrap();
    }
}

fn router() -> Router {
    Router::new()
        .route("/version", get(async |version: Version| format!("{version:?}")))
        .route("/echo", post(async |body: String| arachne::spawn(|| body).await.unwrap()))
}

#[test]
fn curl_talks_to_axum_over_both_versions_of_http() {
    support::tools::require("curl");
    fixed(2).run(|| {
        let (serving, body) = (Serving::start(router()), "silk ".repeat(20_000));
        for (flag, version) in [("--http1.1", "HTTP/1.1"), ("--http2-prior-knowledge", "HTTP/2.0")]
        {
            let curl = |path: &str, more: &[&str]| {
                let mut curl = Command::new("curl");
                curl.args(["-q", "-sSf", "--noproxy", "*", flag]).args(more);
                let output =
                    arachne::process::output(curl.arg(format!("http://{}{path}", serving.address)));
                let output = output.unwrap();
                assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
                String::from_utf8(output.stdout).unwrap()
            };
            assert_eq!(curl("/version", &[]), version);
            assert!(curl("/echo", &["--data-binary", &body]) == body);
        }
        serving.finish();
    });
}

#[test]
fn shutdown_closes_idle_connections_and_waits_for_requests_in_progress() {
    fixed(2).run(|| {
        let ((began, has_begun), (go_on, may_go_on)) = (channel::unbounded(), channel::unbounded());
        let slow =
            async move || began.send(()).map(|()| may_go_on).unwrap().recv_async().await.unwrap();
        let Serving { address, stop, server } = Serving::start(router().route("/", get(slow)));
        let [silent, mut idle, mut busy] = [(); 3].map(|()| TcpStream::connect(address).unwrap());
        idle.write_all(b"GET /version HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        idle.read_exact(&mut [0]).unwrap();
        busy.write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        has_begun.recv().unwrap();

        stop.send(()).unwrap();
        assert_eq!(io::read_to_string(silent).unwrap(), "");
        assert!(io::read_to_string(idle).unwrap().ends_with("HTTP/1.1"));
        assert!(!server.is_finished());
        go_on.send("answered").unwrap();
        assert!(io::read_to_string(busy).unwrap().ends_with("answered"));
        wait(server).unwrap().unwrap();
    });
}

#[test]
fn an_overloaded_server_answers_503() {
    const MANY: usize = 2000;
    let runtime = support::cores(1, 1).shed_above(Duration::from_millis(1)).build().unwrap();
    let work = async || support::spin_for(Duration::from_micros(200));
    let serving = runtime.run(|| Serving::start(Router::new().route("/", get(work))));
    let client = std::net::TcpStream::connect(serving.address).unwrap();
    let requests = "GET / HTTP/1.1\r\nHost: x\r\n\r\n".repeat(MANY)
        + "GET /last HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n";
    let replies = std::thread::scope(|scope| {
        scope.spawn(|| (&client).write_all(requests.as_bytes()).unwrap());
        io::read_to_string(&client).unwrap()
    });
    let refused = replies.matches("HTTP/1.1 503").count();
    assert!(refused > MANY / 2 && replies.matches("HTTP/1.1").count() == MANY + 1, "{refused}");
    assert_eq!(runtime.metrics().refusals(), refused as u64);
    serving.finish();
}

#[test]
fn a_tonic_client_calls_a_tonic_server_with_no_tokio_runtime() {
    fixed(2).run(|| {
        let (_reporter, health) = tonic_health::server::health_reporter();
        let serving = Serving::start(Router::new().fallback_service(health));
        let stream = TcpStream::connect(serving.address).unwrap();
        let mut builder = http2::Builder::new(Executor::current());
        builder.timer(Timer::new()).keep_alive_interval(Duration::from_millis(1));
        let (sender, connection) = wait(builder.handshake(stream)).unwrap();
        task::spawn(connection);
        let channel = tower::service_fn(move |request| sender.clone().send_request(request));
        let origin = format!("http://{}", serving.address).parse().unwrap();
        let mut client = HealthClient::with_origin(channel, origin);
        let mut check =
            |name: &str| wait(client.check(HealthCheckRequest { service: name.into() }));
        assert_eq!(check("").unwrap().into_inner().status(), ServingStatus::Serving);
        assert_eq!(check("loom").unwrap_err().code(), tonic::Code::NotFound);
        serving.finish();
    });
}

#[test]
fn reqwest_works_through_the_bridge_from_threads_and_tasks() {
    fixed(2).run(|| {
        let serving = Serving::start(router());
        let client =
            reqwest::Client::builder().no_proxy().timeout(support::PATIENCE).build().unwrap();
        let echo = |number: u32| {
            let request =
                client.post(format!("http://{}/echo", serving.address)).body(number.to_string());
            bridge(async { request.send().await?.text().await })
        };
        let threads = [0, 1, 2].map(echo).map(|call| arachne::spawn(|| wait(call).unwrap()));
        let tasks = [3, 4, 5].map(echo).map(task::spawn);
        assert_eq!(threads.map(|it| it.join().unwrap()), ["0", "1", "2"]);
        assert_eq!(tasks.map(|it| wait(it).unwrap().unwrap()), ["3", "4", "5"]);
        serving.finish();
    });
}

#[test]
fn tokios_context_never_crosses_a_switch() {
    fixed(1).run(|| {
        for block in [arachne::yield_now, || arachne::sleep(Duration::ZERO)] {
            let panic = std::panic::catch_unwind(|| wait(bridge(async { block() }))).unwrap_err();
            assert!(message(&*panic).contains("may block"));
            assert!(tokio::runtime::Handle::try_current().is_err());
            block();
        }
    });
}
