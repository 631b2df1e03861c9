//! HTTP/1.1 clients on one thread, which sleeps between events, for a server that shares its CPUs.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::arrivals::Outcome;

const TIMER: u64 = u64::MAX;

pub struct Request {
    /// `None` sends it as soon as a connection is free.
    pub due: Option<Instant>,
    pub path: String,
    /// What the answer's body must begin with.
    pub answer: String,
    /// Its latency is kept apart.
    pub is_long: bool,
}

struct Connection {
    stream: TcpStream,
    awaited: Option<(Request, Instant)>,
    received: Vec<u8>,
}

/// Sends each request on whichever connection has been free for the shortest time.
pub fn send_all(
    address: SocketAddr,
    connections: usize,
    requests: impl Iterator<Item = Request>,
) -> Outcome {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).unwrap();
    epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER)).unwrap();
    let connect = |at| {
        let stream = TcpStream::connect(address).unwrap();
        epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, at as u64)).unwrap();
        Connection { stream, awaited: None, received: Vec::new() }
    };
    let mut all: Vec<_> = (0..connections).map(connect).collect();
    let (mut free, mut requests) = (Vec::from_iter(0..connections), requests.peekable());
    let (mut outcome, mut events) = (Outcome::default(), [EpollEvent::empty(); 64]);
    while requests.peek().is_some() || free.len() < connections {
        if let (Some(&at), Some(next)) = (free.last(), requests.peek()) {
            let now = Instant::now();
            let due = next.due.unwrap_or(now);
            if due <= now {
                outcome.lateness.add(now - due);
                all[at].send(requests.next().unwrap(), due);
                free.pop();
                continue;
            }
            timer.set(Expiration::OneShot((due - now).into()), TimerSetTimeFlags::empty()).unwrap();
        }
        let count = epoll.wait(&mut events, EpollTimeout::NONE).unwrap();
        for at in events[..count].iter().map(EpollEvent::data).filter(|&at| at != TIMER) {
            if let Some((request, due)) = all[at as usize].receive() {
                if request.is_long { &mut outcome.long_latency } else { &mut outcome.latency }
                    .add(due.elapsed());
                free.push(at as usize);
            }
        }
    }
    outcome
}

impl Connection {
    fn send(&mut self, request: Request, due: Instant) {
        let text = format!("GET {} HTTP/1.1\r\nHost: x\r\n\r\n", request.path);
        self.stream.write_all(text.as_bytes()).unwrap();
        self.awaited = Some((request, due));
    }

    /// Returns the request once its whole answer has come.
    fn receive(&mut self) -> Option<(Request, Instant)> {
        let mut bytes = [0; 1024];
        let count = self.stream.read(&mut bytes).unwrap();
        assert!(count > 0, "the server closed a connection");
        self.received.extend(&bytes[..count]);
        let (head, body) = str::from_utf8(&self.received).unwrap().split_once("\r\n\r\n")?;
        let length = head.lines().find_map(|line| {
            line.split_once(": ").filter(|it| it.0.eq_ignore_ascii_case("content-length"))
        });
        let (request, due) =
            self.awaited.take_if(|_| length.unwrap().1.parse() == Ok(body.len()))?;
        assert!(
            head.starts_with("HTTP/1.1 200") && body.starts_with(&request.answer),
            "{head}{body}"
        );
        self.received.clear();
        Some((request, due))
    }
}
