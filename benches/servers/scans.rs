//! The example `scans` on one CPU, beside the same store on OS threads, and on tokio with `spawn_blocking` for the scans.

#[path = "../../examples/scans/store.rs"]
mod store;

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Instant;
use std::{env, io, thread};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use store::{KEYS, Store};
use support::PATIENCE;
use support::bench::{is_quick, is_selected, on_cpus, show_nanos, two_cpus};
use support::server::Server;
use support::subprocess::FLAG;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use crate::arrivals::{Outcome, poisson};
use crate::chart::Chart;
use crate::report::{Report, Target, round_length};
use crate::service::{ARACHNE, OS_THREADS, PREEMPTING, TOKIO};

const ROLE: &str = "scans";
const SCAN_SHARE: f64 = 0.01;
/// A scan of so many takes 0.5 to 1 ms.
const SCANNED: u64 = 500_000;
/// Each kind of request has this many connections, so that no read is behind a scan on its own.
const CONNECTIONS: usize = 32;
const P99_LIMIT: f64 = 500e3;

pub fn run(report: &mut Report) {
    if !is_selected("scans") {
        return;
    }
    let [generator, cpu] = two_cpus();
    let peers = [PREEMPTING, ARACHNE, OS_THREADS, TOKIO].map(|it| (it, start_server(it, cpu)));
    let mut chart =
        Chart::new("scans", "thousands of requests a second", "p99 of reads, µs").log_y();
    let (mut most_served, mut is_within) = ([0; 4], [true; 4]);
    for thousands in
        [1, 2, 5, 10, 15, 20, 25, 30, 40].into_iter().step_by(if is_quick() { 8 } else { 1 })
    {
        let name = format!("scans, {thousands},000 requests a second");
        let figures = report.comparison(&name, &peers, |server| {
            let outcome =
                on_cpus(&[generator], || offer(server.address, f64::from(thousands) * 1e3));
            [outcome.latency.percentile(99.0), outcome.long_latency.percentile(50.0)]
        });
        report.row(&name, "p99 of reads", &figures, 0, show_nanos, Target::None);
        report.row(&name, "p50 of scans", &figures, 1, show_nanos, Target::None);
        chart.add(thousands.into(), figures.scaled(0, 1e-3));
        for (at, (peer, _)) in peers.iter().enumerate() {
            is_within[at] &= figures.of(peer)[0] <= P99_LIMIT;
            if is_within[at] {
                most_served[at] = thousands * 1000;
            }
        }
    }
    report.save(&chart);
    let most = [0, 1, 2, 3].map(|at| (peers[at].0, f64::from(most_served[at])));
    let most = report.comparison("scans", &most, |&it| [it]);
    report.row(
        "scans",
        "most load within a p99 of 500 µs",
        &most,
        0,
        |it| format!("{it}"),
        Target::None,
    );
}

fn start_server(peer: &str, cpu: usize) -> Server {
    let is_example = matches!(peer, PREEMPTING | ARACHNE);
    let mut command =
        Command::new(if is_example { crate::example(ROLE) } else { env::current_exe().unwrap() });
    match peer {
        PREEMPTING => command.arg("127.0.0.1:0"),
        ARACHNE => command.args(["127.0.0.1:0", "--no-preemption"]),
        _ => command.args([FLAG, ROLE, peer]),
    };
    on_cpus(&[cpu], || Server::start(&mut command))
}

/// If this process was started to be a peer's server, serves for ever.
pub fn play_server() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [FLAG, ROLE, peer] = arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] else {
        return;
    };
    let store: &Store = Box::leak(Box::new(Store::filled()));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    println!("{}", listener.local_addr().unwrap());
    let tokio = (peer == TOKIO).then(|| tokio::runtime::Runtime::new().unwrap());
    for stream in listener.incoming().flatten() {
        stream.set_nodelay(true).unwrap();
        match &tokio {
            Some(tokio) => drop(tokio.spawn(serve_async(store, stream))),
            None => drop(thread::spawn(move || store.serve(&stream))),
        }
    }
}

async fn serve_async(store: &'static Store, stream: TcpStream) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    let mut lines = tokio::io::BufReader::new(tokio::net::TcpStream::from_std(stream)?).lines();
    while let Some(request) = lines.next_line().await? {
        let answer = match request.starts_with("sum") {
            true => tokio::task::spawn_blocking(move || store.answer(&request)).await?,
            false => store.answer(&request),
        };
        lines.get_mut().write_all(answer.as_bytes()).await?;
    }
    Ok(())
}

/// When each unanswered request was due, and its right answer.
type Awaited = VecDeque<(Instant, u64)>;

struct Client {
    epoll: Epoll,
    /// Those for reads come first.
    connections: Vec<(BufReader<TcpStream>, Awaited)>,
    outcome: Outcome,
}

fn offer(address: SocketAddr, per_second: f64) -> Outcome {
    let (mut client, mut random) = (Client::connect(address), fastrand::Rng::with_seed(1));
    let sum_below = |end: u64| end * end.saturating_sub(1) * (2 * end).saturating_sub(1) / 6;
    for due in poisson(per_second, 3 * round_length(), 2) {
        client.receive();
        while Instant::now() < due {
            client.receive();
        }
        let (at, from) = (random.usize(..CONNECTIONS), random.u64(..KEYS - SCANNED));
        let to = from + SCANNED;
        match random.f64() < SCAN_SHARE {
            true => client.send(
                CONNECTIONS + at,
                &format!("sum {from} {to}\n"),
                due,
                sum_below(to) - sum_below(from),
            ),
            false => client.send(at, &format!("get {from}\n"), due, from * from),
        }
    }
    let began = Instant::now();
    while client.connections.iter().any(|(_, awaited)| !awaited.is_empty()) {
        assert!(began.elapsed() < PATIENCE, "some requests got no answer");
        client.receive();
    }
    client.outcome
}

impl Client {
    fn connect(address: SocketAddr) -> Client {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        let connect = |at| {
            let mut stream = BufReader::new(TcpStream::connect(address).unwrap());
            stream.get_ref().set_nodelay(true).unwrap();
            // So the server has started its thread or task before the round begins.
            stream.get_mut().write_all(b"get 0\n").and_then(|()| stream.skip_until(b'\n')).unwrap();
            epoll.add(stream.get_ref(), EpollEvent::new(EpollFlags::EPOLLIN, at as u64)).unwrap();
            (stream, VecDeque::new())
        };
        let connections = (0..2 * CONNECTIONS).map(connect).collect();
        Client { epoll, connections, outcome: Outcome::default() }
    }

    fn send(&mut self, at: usize, request: &str, due: Instant, answer: u64) {
        let (stream, awaited) = &mut self.connections[at];
        stream.get_mut().write_all(request.as_bytes()).unwrap();
        awaited.push_back((due, answer));
    }

    fn receive(&mut self) {
        let (mut events, mut line) = ([EpollEvent::empty(); 32], String::new());
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap();
        for at in events[..count].iter().map(|event| event.data() as usize) {
            let ((stream, awaited), all) = (&mut self.connections[at], &mut self.outcome);
            let delays = if at < CONNECTIONS { &mut all.latency } else { &mut all.long_latency };
            loop {
                line.clear();
                stream.read_line(&mut line).unwrap();
                let (due, answer) = awaited.pop_front().unwrap();
                assert_eq!(line.trim_end().parse(), Ok(answer));
                delays.add(due.elapsed());
                if stream.buffer().is_empty() {
                    break;
                }
            }
        }
    }
}
