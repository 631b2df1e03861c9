//! An HTTP/1.1 server in blocking style, with a thread for each request.
//!
//! `cargo run --release --example http [ADDRESS]`, and then `curl 127.0.0.1:8080/sleep/250`.

use std::io::{self, BufRead, Read, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use arachne::net::{Connection, TcpListener, TcpStream, thread_per_request};
use arachne::signal::Signals;

const LONGEST_HEAD: u64 = 16 << 10;
const LONGEST_BODY: u64 = 1 << 20;

fn main() -> io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:8080".to_owned());
    let (listener, stop) = (TcpListener::bind(address)?, Signals::termination()?);
    println!("listening on http://{}", listener.local_addr()?);
    let runtime = arachne::Runtime::new().map_err(io::Error::other)?;
    runtime.spawn(move || {
        for connection in listener.incoming() {
            if let Err(error) = connection.and_then(serve) {
                eprintln!("could not accept: {error}");
            }
        }
    });
    eprintln!("stopping on {}", stop.recv()?);
    Ok(())
}

fn serve(stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    stream.set_write_timeout(Some(Duration::from_secs(60)))?;
    thread_per_request(stream, answer);
    Ok(())
}

fn answer(connection: &mut Connection<TcpStream>) -> io::Result<ControlFlow<()>> {
    let (status, body, stays_open) = match Request::read(connection)? {
        Ok(request) => {
            let (status, body) = route(&request.method, &request.path, request.body);
            (status, body, request.stays_open)
        }
        Err(status) => (status, Vec::new(), false),
    };
    let closing = if stays_open { "" } else { "Connection: close\r\n" };
    write!(connection, "HTTP/1.1 {status}\r\n{closing}Content-Length: {}\r\n\r\n", body.len())?;
    connection.write_all(&body)?;
    Ok(if stays_open { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
}

fn route(method: &str, path: &str, body: Vec<u8>) -> (&'static str, Vec<u8>) {
    match (method, path, path.strip_prefix("/sleep/").map(str::parse::<u16>)) {
        ("GET", "/", _) => ("200 OK", "Hello from Arachne\n".into()),
        ("POST", "/echo", _) => ("200 OK", body),
        ("GET", _, Some(Ok(milliseconds))) => {
            // It blocks this request alone.
            arachne::sleep(Duration::from_millis(milliseconds.into()));
            ("200 OK", format!("slept for {milliseconds} ms\n").into())
        }
        _ => ("404 Not Found", Vec::new()),
    }
}

struct Request {
    method: String,
    path: String,
    body: Vec<u8>,
    stays_open: bool,
}

impl Request {
    /// The inner error is the status with which to refuse it.
    fn read(input: &mut impl BufRead) -> io::Result<Result<Request, &'static str>> {
        let (mut head, mut limited) = (Vec::new(), input.take(LONGEST_HEAD));
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            if limited.read_until(b'\n', &mut head)? == 0 {
                return Ok(Err("400 Bad Request"));
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut headers);
        if !parsed.parse(&head).is_ok_and(|status| status.is_complete()) {
            return Ok(Err("400 Bad Request"));
        }
        let header = |name: &str| {
            let header =
                parsed.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            header.map(|header| String::from_utf8_lossy(header.value))
        };
        let length = match header("content-length").map_or(Ok(0), |text| text.parse()) {
            _ if header("transfer-encoding").is_some() => return Ok(Err("411 Length Required")),
            Ok(length @ ..=LONGEST_BODY) => length,
            Ok(_) => return Ok(Err("413 Content Too Large")),
            Err(_) => return Ok(Err("400 Bad Request")),
        };
        let mut body = vec![0; length as usize];
        input.read_exact(&mut body)?;
        let closes = header("connection").is_some_and(|text| text.eq_ignore_ascii_case("close"));
        Ok(Ok(Request {
            method: parsed.method.unwrap_or_default().to_owned(),
            path: parsed.path.unwrap_or_default().to_owned(),
            body,
            stays_open: parsed.version == Some(1) && !closes,
        }))
    }
}
