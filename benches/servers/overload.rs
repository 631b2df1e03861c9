//! Twice the load that one core can serve. The figure is the share of its capacity that goes to requests
//! which are answered in time. Capacity is the rate at which the same server works off a backlog.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::FutureExt;
use hyper::server::conn::http1;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use support::bench::{is_selected, on_cpu, two_cpus};
use support::{compute_for, hold_until};
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, ServiceExt};

use crate::arrivals::poisson;
use crate::report::{Report, Target, round_length, show_share};
use crate::service::{ARACHNE, Service, TOKIO};

const HTTP_WORK: Duration = Duration::from_micros(200);
const TARGET: Duration = Duration::from_millis(5);
/// In process, where requests may be longer than this, each also gets three times its own length.
const IN_TIME: Duration = Duration::from_millis(15);
const CONNECTIONS: usize = 256;
const NO_SHEDDING: &str = "no shedding";
const TOWER: &str = "tokio with tower";

pub fn run(report: &mut Report) {
    let peers = [ARACHNE, NO_SHEDDING, TOWER].map(|peer| (peer, peer));
    let mut row = |name: &str, measure: &(dyn Fn(&'static str) -> f64 + Sync), least| {
        if is_selected(name) {
            let figures =
                report.comparison(name, &peers, |peer| [on_cpu(two_cpus()[0], || measure(peer))]);
            report.row(
                name,
                "capacity used in time",
                &figures,
                0,
                show_share,
                Target::Above(least),
            );
        }
    };
    for work in [100, 2000, 10_000].map(Duration::from_micros) {
        row(&format!("overload, in process, {work:?}"), &|peer| in_process(peer, work), 0.85);
    }
    row("overload, HTTP", &over_http, 0.8);
}

fn length() -> Duration {
    5 * round_length()
}

fn start(peer: &str) -> Service {
    let cpu = two_cpus()[1];
    match peer {
        ARACHNE => on_cpu(cpu, || {
            Service::Arachne(arachne::Runtime::builder().shed_above(TARGET).build().unwrap())
        }),
        _ => Service::start(if peer == TOWER { TOKIO } else { peer }, &[cpu]),
    }
}

/// A limit of as many requests as make a queue of `TARGET`. It counts only requests that are pending, so
/// each yields before it works.
fn limited(
    service: &Service,
    length: Duration,
) -> Option<BoxCloneSyncService<(), (), tower::BoxError>> {
    let work = move |()| async move {
        tokio::task::yield_now().await;
        compute_for(length);
        Ok::<_, Infallible>(())
    };
    let most = TARGET.div_duration_f64(length).max(2.0) as usize;
    let limited = ServiceBuilder::new().load_shed().concurrency_limit(most).service_fn(work);
    matches!(service, Service::Tokio(_)).then(|| BoxCloneSyncService::new(limited))
}

fn in_process(peer: &'static str, work: Duration) -> f64 {
    let (service, counts) = (start(peer), Arc::new([(); 2].map(|()| AtomicUsize::new(0))));
    let (limited, mut sent) = (limited(&service, work), 0);
    let end = Instant::now() + length();
    for due in poisson(2.0 / work.as_secs_f64(), length(), 1) {
        while Instant::now() < due {}
        let counts = Arc::clone(&counts);
        let answer = move |is_served: bool| {
            let is_in_time =
                is_served && due.elapsed() <= IN_TIME + 3 * work && Instant::now() <= end;
            counts[0].fetch_add(is_in_time.into(), Relaxed);
            counts[1].fetch_add(1, Relaxed);
        };
        match (&service, limited.clone()) {
            (Service::Tokio(runtime), Some(limited)) => {
                let mut reply = Box::pin(limited.oneshot(()));
                match reply.as_mut().now_or_never() {
                    Some(reply) => answer(reply.is_ok()),
                    None => drop(runtime.spawn(reply.map(move |reply| answer(reply.is_ok())))),
                }
            }
            _ => service.spawn(move || {
                answer(
                    Instant::now() < end && arachne::admit().map(|()| compute_for(work)).is_ok(),
                );
            }),
        }
        sent += 1;
    }
    hold_until("all are answered", || counts[1].load(Relaxed) == sent);
    counts[0].load(Relaxed) as f64 / length().div_duration_f64(work)
}

fn serve(service: &Service) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    match (service, limited(service, HTTP_WORK)) {
        (Service::Arachne(runtime), _) => drop(runtime.spawn_task(async {
            let handler = async |_| {
                Ok::<_, Infallible>((compute_for(HTTP_WORK), Response::new(String::new())).1)
            };
            let listener = arachne::net::TcpListener::from_std(listener)?;
            arachne::compat::hyper::serve(
                listener,
                tower::service_fn(handler),
                std::future::pending(),
            )
            .await
        })),
        (Service::Tokio(runtime), Some(limited)) => drop(runtime.spawn(async move {
            let handler = hyper::service::service_fn(move |_| {
                limited.clone().oneshot(()).map(|reply| {
                    let status = reply.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::OK);
                    Response::builder().status(status).body(String::new())
                })
            });
            listener.set_nonblocking(true).unwrap();
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                tokio::spawn(
                    http1::Builder::new().serve_connection(TokioIo::new(stream), handler.clone()),
                );
            }
        })),
        _ => unreachable!("no other peer serves HTTP"),
    }
    address
}

fn over_http(peer: &'static str) -> f64 {
    let service = start(peer);
    let mut client = Client::connect(serve(&service));
    // Few enough requests at a time that none is refused, and enough that the server never waits.
    let (began, warm_up) = (Instant::now(), length() / 8);
    while began.elapsed() < warm_up {
        (client.unanswered..8).for_each(|_| client.send(Instant::now()));
        client.receive();
    }
    let capacity = std::mem::take(&mut client.in_time) as f64 / warm_up.as_secs_f64();
    for due in poisson(2.0 * capacity, length(), 1) {
        client.receive();
        while Instant::now() < due {
            client.receive();
        }
        client.send(due);
    }
    client.in_time as f64 / (capacity * length().as_secs_f64())
}

/// Sends on each connection in turn, whether or not its last request has been answered.
struct Client {
    /// Each with the times at which its unanswered requests were due.
    connections: Vec<(TcpStream, VecDeque<Instant>)>,
    epoll: Epoll,
    sent: usize,
    unanswered: usize,
    in_time: usize,
}

impl Client {
    fn connect(address: SocketAddr) -> Client {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        let connect = |at| {
            let stream = TcpStream::connect(address).unwrap();
            stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true)).unwrap();
            epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, at as u64)).unwrap();
            // So that the listener's queue does not overflow.
            std::thread::yield_now();
            (stream, VecDeque::new())
        };
        let connections = (0..CONNECTIONS).map(connect).collect();
        Client { connections, epoll, sent: 0, unanswered: 0, in_time: 0 }
    }

    fn send(&mut self, due: Instant) {
        let (stream, awaited) = &mut self.connections[self.sent % CONNECTIONS];
        stream.write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        awaited.push_back(due);
        (self.sent, self.unanswered) = (self.sent + 1, self.unanswered + 1);
    }

    fn receive(&mut self) {
        let (mut events, mut buffer) = ([EpollEvent::empty(); 32], [0; 16 << 10]);
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap();
        for event in &events[..count] {
            let (stream, awaited) = &mut self.connections[event.data() as usize];
            let length = match stream.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                length => length.unwrap(),
            };
            for at in memchr::memmem::find_iter(&buffer[..length], b"HTTP/1.1 ") {
                let is_in_time = awaited.pop_front().unwrap().elapsed() <= IN_TIME;
                self.in_time += usize::from(is_in_time && buffer[at + 9..].starts_with(b"200"));
                self.unanswered -= 1;
            }
        }
    }
}
