//! Serves the status as Prometheus text over HTTP.
//!
//! It asks the event loop as `status` does, from threads of its own. So no scraper can hold that up, and
//! an answer shows that the loop is running.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::Failure;
use super::status::Status;
use crate::Options;

/// Past this many, the oldest is closed, so that slow scrapers cannot fail a health check.
const MOST_CONNECTIONS: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: usize = 16 << 10;
/// However many scrapers there are, the event loop is asked at most this often.
const FRESH_FOR: Duration = Duration::from_millis(20);

pub(super) struct MetricsListener(TcpListener);

struct Source {
    daemon: Options,
    last: Mutex<Option<(Instant, Result<String, Failure>)>>,
}

impl MetricsListener {
    /// A port alone is on loopback, and one after a colon is on every IPv4 address.
    pub(super) fn bind(address: &str) -> Result<MetricsListener, Failure> {
        let full = match address.trim().trim_end_matches([',', ' ']).to_lowercase() {
            port if !port.contains(':') => format!("127.0.0.1:{port}"),
            port if port.starts_with(':') => format!("0.0.0.0{port}"),
            full => full,
        };
        let listener = TcpListener::bind(full).map(MetricsListener);
        listener.map_err(|error| {
            format!("invalid --metrics {address:?}: {error}. Give a free HOST:PORT")
        })
    }

    pub(super) fn serve(self, daemon: Options) -> io::Result<()> {
        tracing::info!(address = %self.0.local_addr()?, "serving metrics");
        let source = Arc::new(Source { daemon, last: Mutex::default() });
        thread::Builder::new().spawn(move || self.accept_all(&source)).map(drop)
    }

    fn accept_all(&self, source: &Arc<Source>) {
        let mut open = VecDeque::<Weak<TcpStream>>::new();
        for stream in self.0.incoming() {
            let Ok(stream) = stream.map(Arc::new) else {
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            open.retain(|stream| stream.strong_count() > 0);
            if open.len() >= MOST_CONNECTIONS {
                open.pop_front().and_then(|oldest| oldest.upgrade()?.shutdown(Shutdown::Both).ok());
                // Its thread may be waiting for a daemon that is slow, so new ones must not pile up.
                thread::sleep(Duration::from_millis(10));
            }
            open.push_back(Arc::downgrade(&stream));
            let source = Arc::clone(source);
            let _ = thread::Builder::new().spawn(move || answer(&stream, &source));
        }
    }
}

impl Source {
    fn text(&self) -> Result<String, Failure> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(at, _)| at.elapsed() >= FRESH_FOR);
        let fetch = || Status::fetch(&self.daemon).map(|status| status.to_prometheus());
        let (_, text) = last.get_or_insert_with(|| {
            let text = fetch();
            (Instant::now(), text)
        });
        text.clone()
    }
}

fn answer(mut stream: &TcpStream, source: &Source) -> io::Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let (method, target) = read_request(stream)?.unwrap_or_default();
    let (status, body) = match (&*method, target.split('?').next().unwrap_or_default()) {
        ("GET" | "HEAD", path @ ("/metrics" | "/healthz" | "/health")) => match source.text() {
            Ok(text) => ("200 OK", if path == "/metrics" { text } else { "ok\n".to_owned() }),
            Err(failure) => ("503 Service Unavailable", failure + "\n"),
        },
        ("GET" | "HEAD", _) => ("404 Not Found", "try /metrics or /healthz\n".to_owned()),
        _ => ("400 Bad Request", "send an HTTP GET of under 16 KiB\n".to_owned()),
    };
    let (length, body) = (body.len(), if method == "HEAD" { "" } else { &body });
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {length}\r\nConnection: close\r\n\r\n{body}"
    );
    stream.write_all(response.as_bytes())
}

/// Returns the method and the target, or `None` if the request is invalid or too long.
fn read_request(mut stream: &TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut bytes, mut length) = (vec![0; LONGEST_REQUEST], 0);
    while let count @ 1.. = stream.read(&mut bytes[length..])? {
        length += count;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Partial) => {}
            Ok(_) => {
                return Ok(request.method.map(str::to_owned).zip(request.path.map(str::to_owned)));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}
