//! Each state of an HTTP connection, under each protocol, against each thing that a client or a shutdown can do.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arachne::compat::hyper::Server;
use arachne::net::TcpStream;
use rustls::{ClientConnection, StreamOwned};
use support::PATIENCE;

use crate::http::Serving;
use crate::server::{request, start, upload};

/// It is long enough that a busy machine does not make a trickle look like a stall.
const TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);
const UPLOAD: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Connected,
    InHead,
    Idle,
    Uploading,
    Handling,
    Downloading,
    Upgraded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Stall,
    Trickle,
    HalfClose,
    Reset,
    ShutDown,
}

trait Duplex: Read + Write + Send {}

impl<T: Read + Write + Send> Duplex for T {}

struct Client {
    socket: TcpStream,
    stream: Box<dyn Duplex>,
    is_http2: bool,
}

fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
}

/// The `HEADERS` of a request on stream 1, with no compression.
fn headers(method: &str, path: &str, more: &[(&str, &str)]) -> Vec<u8> {
    let usual = [(":method", method), (":scheme", "http"), (":authority", "x"), (":path", path)];
    let field = |(name, value): &(&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    frame(
        1,
        4 | u8::from(method == "GET"),
        1,
        &Vec::from_iter(usual.iter().chain(more).flat_map(field)),
    )
}

impl Client {
    fn connect(
        serving: &Serving,
        is_http2: bool,
        tls: Option<&Arc<rustls::ClientConfig>>,
    ) -> Client {
        let socket = TcpStream::connect(serving.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let clone = socket.try_clone().unwrap();
        let stream: Box<dyn Duplex> = match tls
            .map(|it| ClientConnection::new(Arc::clone(it), "localhost".try_into().unwrap()))
        {
            Some(session) => Box::new(StreamOwned::new(session.unwrap(), clone)),
            None => Box::new(clone),
        };
        Client { socket, stream, is_http2 }
    }

    fn send(&mut self, http1: impl AsRef<[u8]>, http2: Vec<u8>) -> io::Result<()> {
        self.stream.write_all(if self.is_http2 { &http2 } else { http1.as_ref() })
    }

    fn get(&mut self, path: &str) -> io::Result<()> {
        self.send(request(path).replace("close", "keep-alive"), headers("GET", path, &[]))
    }

    fn read(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Returns the kind and payload of the next frame of the request's stream.
    fn read_frame(&mut self) -> io::Result<(u8, Vec<u8>)> {
        loop {
            let header = self.read(9)?;
            let payload = self.read(usize::from(header[1]) << 8 | usize::from(header[2]))?;
            if header[8] == 1 && header[3] <= 1 {
                return Ok((header[3], payload));
            }
        }
    }

    fn expect_success(&mut self) -> io::Result<()> {
        // The byte is HPACK's for the status 200.
        let is_success =
            if self.is_http2 { self.read_frame()?.1[0] == 0x88 } else { self.read(10)?[9] <= b'2' };
        is_success.then_some(()).ok_or(ErrorKind::InvalidData.into())
    }

    fn enter(&mut self, state: State) -> io::Result<()> {
        if state != State::Connected {
            self.send(
                "",
                [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(4, 0, 0, &[])[..]].concat(),
            )?;
        }
        match state {
            State::Connected => Ok(()),
            State::InHead => self.send("GET /", frame(1, 0, 1, &[0; 10_000])[..10].to_vec()),
            State::Idle => self.get("/").and_then(|()| self.expect_success()),
            State::Uploading => {
                self.send(upload("/length", UPLOAD), headers("POST", "/length", &[]))
            }
            State::Handling => self.get("/slow"),
            State::Downloading => self.get("/large").and_then(|()| self.expect_success()),
            State::Upgraded => {
                let http1 = "GET /socket HTTP/1.1\r\nHost: x\r\nConnection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: x\r\n\r\n";
                self.send(
                    http1,
                    headers(
                        "CONNECT",
                        "/socket",
                        &[(":protocol", "websocket"), ("sec-websocket-version", "13")],
                    ),
                )?;
                self.expect_success()
            }
        }
    }

    /// Makes a little progress. Under HTTP/2, a client in any other state shows that it is alive.
    fn step(&mut self, state: State, is_last: bool) -> io::Result<()> {
        arachne::sleep(PAUSE);
        match state {
            State::InHead => self.send("x", vec![0]),
            State::Uploading => self.send("x", frame(0, is_last.into(), 1, b"x")),
            State::Downloading if self.is_http2 => {
                let more = (self.read_frame()?.1.len() as u32).to_be_bytes();
                self.send("", [0, 1].map(|stream| frame(8, 0, stream, &more)).concat())
            }
            State::Downloading => self.read(256 << 10).map(drop),
            // A WebSocket's pong, which needs no answer.
            State::Upgraded => self.send(b"\x8a\x80\0\0\0\0", frame(0, 0, 1, b"\x8a\x80\0\0\0\0")),
            _ => self.send("", frame(6, 0, 0, &[0; 8])),
        }
    }

    /// Keeps up `step` in the given state until `is_done`.
    fn go_on(&mut self, state: State, is_done: impl Fn() -> bool) {
        let began = Instant::now();
        while !is_done() {
            assert!(began.elapsed() < PATIENCE, "the client holds the server up");
            let _ = self.step(state, false);
        }
    }
}

fn check(state: State, event: Event, is_http2: bool, has_tls: bool) {
    let (config, certificate) = crate::tls::server_config();
    let tls = has_tls.then(|| crate::tls::client_config(&certificate));
    let server = Server::new().idle_timeout(Some(TIMEOUT)).max_connections(1);
    let serving = start(if has_tls { server.tls(config) } else { server });
    let mut client = loop {
        let (began, mut client) =
            (Instant::now(), Client::connect(&serving, is_http2, tls.as_ref()));
        match client.enter(state) {
            Ok(()) => break client,
            // On a busy machine the client may be so slow that the server is right to drop it.
            Err(error) => assert!(began.elapsed() >= TIMEOUT, "{error}"),
        }
    };
    // A stalled client shows signs of life, but none that moves its request on.
    let stalled =
        if matches!(state, State::InHead | State::Upgraded) { state } else { State::Idle };
    if event == Event::ShutDown {
        arachne::sleep(PAUSE);
        serving.stop.send(()).unwrap();
        if state == State::Handling {
            client.expect_success().unwrap();
        }
        client.go_on(stalled, || serving.server.is_finished());
        return arachne::wait(serving.server).unwrap().unwrap();
    }
    let mut next = Client::connect(&serving, false, tls.as_ref());
    let next = arachne::spawn(move || next.enter(State::Idle));
    let mut ends = state != State::Upgraded;
    match (event, state) {
        (Event::Trickle, State::Uploading | State::Downloading)
        | (Event::Stall | Event::Trickle, State::Upgraded) => {
            let state = if event == Event::Stall { State::Idle } else { state };
            (1..=UPLOAD).for_each(|it| client.step(state, it == UPLOAD).unwrap());
            assert!(!next.is_finished(), "the connection was cut, or has lost its place");
            if state == State::Uploading {
                client.expect_success().unwrap();
            }
            ends = false;
        }
        (Event::HalfClose, _) => {
            client.socket.shutdown(Shutdown::Write).unwrap();
            if state == State::Handling {
                client.expect_success().unwrap();
            }
            ends = true;
        }
        (Event::Reset, _) => ends = false,
        _ => {}
    }
    if ends {
        client.go_on(stalled, || next.is_finished());
    }
    socket2::SockRef::from(&client.socket).set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    next.join().unwrap().unwrap();
    serving.finish();
}

#[arachne::test]
fn no_client_holds_the_server_up_or_loses_its_answer() {
    use {Event::*, State::*};
    let mut cases = Vec::new();
    for state in [Connected, InHead, Idle, Uploading, Handling, Downloading, Upgraded] {
        for event in [Stall, Trickle, HalfClose, Reset, ShutDown] {
            for (is_http2, has_tls) in [(false, false), (false, true), (true, false), (true, true)]
            {
                let name = format!("{state:?} {event:?} http2={is_http2} tls={has_tls}");
                cases.push((name, arachne::spawn(move || check(state, event, is_http2, has_tls))));
                arachne::sleep(PAUSE / 4);
            }
        }
    }
    let failed = Vec::from_iter(
        cases.into_iter().filter_map(|(name, case)| case.join().err().map(|_| name)),
    );
    assert!(failed.is_empty(), "{failed:#?}");
}

#[arachne::test]
fn under_http2_an_upload_that_the_service_holds_back_is_not_a_stall() {
    let serving = start(Server::new().idle_timeout(Some(TIMEOUT / 4)));
    let mut client = Client::connect(&serving, true, None);
    client.enter(State::Handling).and_then(|()| client.expect_success()).unwrap();
    let on_stream_3 = |mut frame: Vec<u8>| (frame[8] = 3, frame).1;
    // The first accepts the server's window.
    client
        .send("", [frame(4, 1, 0, &[]), on_stream_3(headers("POST", "/unread", &[]))].concat())
        .unwrap();
    (0..64).for_each(|_| client.send("", frame(0, 0, 3, &[0; 1 << 14])).unwrap());
    (0..UPLOAD).for_each(|_| client.step(State::Idle, false).unwrap());
    assert_eq!(arachne::Handle::current().metrics().http_connections(), 1);
}
