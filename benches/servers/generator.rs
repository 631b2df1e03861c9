//! A load generator for memcached's text protocol. Each of its threads has a CPU to itself.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use support::PATIENCE;
use support::process::{confine_to, cpu_time_of};

use crate::arrivals::{Outcome, poisson};
use crate::caches::Cache;

const KEYS: usize = 10_000;
const VALUE: [u8; 100] = [b'v'; 100];
const SET_SHARE: f64 = 0.03;
/// With skew, one connection in this many is hot. Stock memcached deals connections to its workers
/// in turn, so these all go to a few.
const HOT_STRIDE: usize = 16;

#[derive(Clone, Copy)]
pub enum Pace {
    /// Poisson arrivals, whatever the server does. `skew` of them go to the hot connections.
    Open { per_second: f64, skew: f64 },
    /// Each connection sends when its last request is answered.
    Closed,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub connections: usize,
    pub pace: Pace,
    pub length: Duration,
}

/// Stores every key, so that each `get` is a hit.
pub fn filled(cache: Cache) -> Cache {
    let mut client = Client::connect(cache.address, 1, 0);
    for key in 0..KEYS {
        client.send_to(0, Instant::now(), key, true);
        client.drain();
    }
    cache
}

pub fn offer(cache: &Cache, cpus: &[usize], load: Load) -> Outcome {
    let ready = Barrier::new(cpus.len());
    let part = |cpu: usize| {
        confine_to(&[cpu]);
        let mut client =
            Client::connect(cache.address, load.connections.div_ceil(cpus.len()), cpu as u64);
        client.run_closed(load.length / 10);
        client.outcome = Outcome::default();
        ready.wait();
        let (began, used) = (Instant::now(), cpu_time_of(cache.process.pid() as u32));
        match load.pace {
            Pace::Open { per_second, skew } => {
                client.run_open(per_second / cpus.len() as f64, skew, load.length);
            }
            Pace::Closed => client.run_closed(load.length),
        }
        let servers_cpu = cpu_time_of(cache.process.pid() as u32) - used;
        Outcome { took: began.elapsed(), servers_cpu, ..client.outcome }
    };
    thread::scope(|scope| {
        let parts: Vec<_> = cpus.iter().map(|&cpu| scope.spawn(move || part(cpu))).collect();
        let mut whole = Outcome::default();
        for outcome in parts.into_iter().map(|part| part.join().unwrap()) {
            whole.latency.merge(&outcome.latency);
            whole.lateness.merge(&outcome.lateness);
            whole.generators_idle += outcome.generators_idle;
            (whole.took, whole.servers_cpu) = (outcome.took, outcome.servers_cpu);
        }
        whole
    })
}

struct Connection {
    stream: TcpStream,
    /// When each unanswered request was due, and which reply it must get.
    awaited: VecDeque<(Instant, Option<usize>)>,
    /// How much of the first reply has come.
    received: usize,
}

/// For one key, each request and the reply to its `get`.
struct Texts {
    set: Vec<u8>,
    get: Vec<u8>,
    hit: Vec<u8>,
}

impl Texts {
    fn of(key: usize) -> Texts {
        let (key, size) = (format!("key:{key:026}"), VALUE.len());
        Texts {
            set: [format!("set {key} 0 0 {size}\r\n").as_bytes(), &VALUE, b"\r\n"].concat(),
            get: format!("get {key}\r\n").into(),
            hit: [format!("VALUE {key} 0 {size}\r\n").as_bytes(), &VALUE, b"\r\nEND\r\n"].concat(),
        }
    }
}

struct Client {
    connections: Vec<Connection>,
    epoll: Epoll,
    texts: Vec<Texts>,
    random: fastrand::Rng,
    unanswered: usize,
    /// Answers that come later than this are not counted.
    count_until: Option<Instant>,
    outcome: Outcome,
    buffer: Vec<u8>,
}

impl Client {
    fn connect(address: SocketAddr, count: usize, seed: u64) -> Client {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        let connect = |at: usize| {
            let stream = TcpStream::connect(address).unwrap();
            stream.set_nodelay(true).unwrap();
            // Closing with a reset frees the port at once, for the next round.
            socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
            epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, at as u64)).unwrap();
            Connection { stream, awaited: VecDeque::new(), received: 0 }
        };
        Client {
            connections: (0..count).map(connect).collect(),
            epoll,
            texts: (0..KEYS).map(Texts::of).collect(),
            random: fastrand::Rng::with_seed(seed),
            unanswered: 0,
            count_until: None,
            outcome: Outcome::default(),
            buffer: vec![0; 16 << 10],
        }
    }

    fn run_open(&mut self, per_second: f64, skew: f64, length: Duration) {
        for due in poisson(per_second, length, self.random.u64(..)) {
            // It looks at least once, so that replies are read even when it is behind.
            self.receive(|_, _| ());
            while Instant::now() < due {
                self.receive(|_, _| ());
            }
            let any = self.random.usize(..self.connections.len());
            let at = if self.random.f64() < skew { any - any % HOT_STRIDE } else { any };
            self.outcome.lateness.add(due.elapsed());
            self.send(at, due);
        }
        self.drain();
    }

    fn run_closed(&mut self, length: Duration) {
        (0..self.connections.len()).for_each(|at| self.send(at, Instant::now()));
        let end = Instant::now() + length;
        self.count_until = Some(end);
        while Instant::now() < end {
            self.receive(|client, at| client.send(at, Instant::now()));
        }
        self.drain();
        self.count_until = None;
    }

    fn drain(&mut self) {
        let began = Instant::now();
        while self.unanswered > 0 {
            self.receive(|_, _| ());
            assert!(began.elapsed() < PATIENCE, "{} requests got no answer", self.unanswered);
        }
    }

    fn send(&mut self, at: usize, due: Instant) {
        let (key, is_set) = (self.random.usize(..KEYS), self.random.f64() < SET_SHARE);
        self.send_to(at, due, key, is_set);
    }

    fn send_to(&mut self, at: usize, due: Instant, key: usize, is_set: bool) {
        let (connection, texts) = (&mut self.connections[at], &self.texts[key]);
        connection.stream.write_all(if is_set { &texts.set } else { &texts.get }).unwrap();
        connection.awaited.push_back((due, (!is_set).then_some(key)));
        self.unanswered += 1;
    }

    /// Reads what has come, and calls `on_idle` for each connection that then awaits nothing.
    fn receive(&mut self, on_idle: impl Fn(&mut Client, usize)) {
        let mut events = [EpollEvent::empty(); 32];
        let (began, count) =
            (Instant::now(), self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap());
        if count == 0 {
            self.outcome.generators_idle += began.elapsed();
        }
        for at in events[..count].iter().map(|event| event.data() as usize) {
            self.check_replies(at);
            if self.connections[at].awaited.is_empty() {
                on_idle(self, at);
            }
        }
    }

    fn check_replies(&mut self, at: usize) {
        let Connection { stream, awaited, received } = &mut self.connections[at];
        let count = stream.read(&mut self.buffer).unwrap();
        assert!(count > 0, "the server closed a connection");
        let (mut arrived, now) = (&self.buffer[..count], Instant::now());
        while !arrived.is_empty() {
            let (due, key) = awaited[0];
            let reply = key.map_or(&b"STORED\r\n"[..], |key| &self.texts[key].hit);
            let part;
            (part, arrived) = arrived.split_at(arrived.len().min(reply.len() - *received));
            assert!(reply[*received..].starts_with(part), "wrong reply: {}", part.escape_ascii());
            *received = (*received + part.len()) % reply.len();
            if *received == 0 {
                awaited.pop_front();
                self.unanswered -= 1;
                if self.count_until.is_none_or(|end| now < end) {
                    self.outcome.latency.add(now - due);
                }
            }
        }
    }
}
