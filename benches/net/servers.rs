//! The servers. Arachne has its default settings, and tokio its current-thread runtime, which is
//! its best on one CPU.

use std::convert::Infallible;
use std::io::{self, BufRead, Read, Write};
use std::iter::{RepeatN, repeat_n};
use std::ops::ControlFlow;
use std::process::Command;
use std::{env, net};

use arachne::net::{TcpListener, TcpStream, thread_per_request};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::{Response, rt};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use support::bench::{go, on_cpu, two_cpus};
use support::server::Server;

const REQUEST: &str = "NET_SERVER";
const BUFFER: usize = 512;
pub const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello\n";

pub fn start(name: &str) -> Server {
    let own = || Command::new(env::current_exe().unwrap());
    let mut command = name.strip_prefix("Go ").map_or_else(own, go::command);
    on_cpu(two_cpus()[1], || Server::start(command.env(REQUEST, name)))
}

/// Returns whether this process was started by [`start`].
pub fn serve_as_child() -> bool {
    let Ok(name) = env::var(REQUEST) else { return false };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap().into_std().unwrap();
    println!("{}", listener.local_addr().unwrap());
    match name.as_str() {
        "echo threads" => on_arachne(listener, |stream| arachne::spawn(|| converse(stream, Echo))),
        "http threads" => {
            on_arachne(listener, |stream| arachne::spawn(|| converse(stream, Http(0))))
        }
        "http requests" => on_arachne(listener, answer_each_request),
        "hyper tasks" => on_arachne(listener, |stream| arachne::task::spawn(hello(stream))),
        "echo tokio" => on_tokio(listener, |stream| converse_async(stream, Echo)),
        "http tokio" => on_tokio(listener, |stream| converse_async(stream, Http(0))),
        "hyper tokio" => on_tokio(listener, |stream| hello(hyper_util::rt::TokioIo::new(stream))),
        "echo bare" => spin_on_epoll(&listener).unwrap(),
        _ => unreachable!("no server is named {name}"),
    }
    true
}

fn on_arachne<H>(listener: net::TcpListener, start: impl Fn(TcpStream) -> H + Send + Sync) {
    let listener = TcpListener::from_std(listener).unwrap();
    arachne::run(|| {
        for stream in listener.incoming().map(Result::unwrap) {
            stream.set_nodelay(true).unwrap();
            start(stream);
        }
    });
}

fn on_tokio<F>(listener: net::TcpListener, serve: fn(tokio::net::TcpStream) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    listener.set_nonblocking(true).unwrap();
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            tokio::spawn(serve(stream));
        }
    });
}

trait Protocol {
    fn replies<'a>(&mut self, input: &'a [u8]) -> RepeatN<&'a [u8]>;
}

struct Echo;

impl Protocol for Echo {
    fn replies<'a>(&mut self, input: &'a [u8]) -> RepeatN<&'a [u8]> {
        repeat_n(input, 1)
    }
}

/// Holds the last four bytes.
struct Http(u32);

impl Protocol for Http {
    fn replies<'a>(&mut self, input: &'a [u8]) -> RepeatN<&'a [u8]> {
        let ends_request = |&&byte: &&u8| {
            self.0 = self.0 << 8 | u32::from(byte);
            self.0.to_be_bytes() == *b"\r\n\r\n"
        };
        repeat_n(REPLY, input.iter().filter(ends_request).count())
    }
}

fn converse(mut stream: TcpStream, mut protocol: impl Protocol) -> io::Result<()> {
    let mut buffer = [0; BUFFER];
    while let count @ 1.. = stream.read(&mut buffer)? {
        for reply in protocol.replies(&buffer[..count]) {
            stream.write_all(reply)?;
        }
    }
    Ok(())
}

async fn converse_async(
    mut stream: tokio::net::TcpStream,
    mut protocol: impl Protocol,
) -> io::Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let mut buffer = [0; BUFFER];
    while let count @ 1.. = stream.read(&mut buffer).await? {
        for reply in protocol.replies(&buffer[..count]) {
            stream.write_all(reply).await?;
        }
    }
    Ok(())
}

fn answer_each_request(stream: TcpStream) {
    let mut protocol = Http(0);
    thread_per_request(stream, move |connection| {
        let count = protocol.replies(connection.buffer()).len();
        connection.consume(usize::MAX);
        // It could send them together, but the others do not.
        let answer = |_| connection.write_all(REPLY).and_then(|()| connection.flush());
        (0..count).try_for_each(answer).map(ControlFlow::Continue)
    });
}

async fn hello(stream: impl rt::Read + rt::Write + Unpin) -> hyper::Result<()> {
    let service = hyper::service::service_fn(async |_| {
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from_static(b"hello\n"))))
    });
    http1::Builder::new().serve_connection(stream, service).await
}

/// The least that a server which uses epoll can do for one client.
fn spin_on_epoll(listener: &net::TcpListener) -> io::Result<()> {
    let (mut stream, epoll) = (listener.accept()?.0, Epoll::new(EpollCreateFlags::empty())?);
    stream.set_nodelay(true)?;
    epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
    let mut buffer = [0; BUFFER];
    loop {
        while epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO)? == 0 {}
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            count => stream.write_all(&buffer[..count])?,
        }
    }
}
