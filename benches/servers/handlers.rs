//! HTTP handlers that block, beside an OS thread for each connection, axum with `spawn_blocking`, and Go. The server has one CPU, and its
//! client another.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, future, iter, net, thread};

use arachne::compat::hyper::{RequestBody, blocking, serve};
use arachne::net::TcpListener;
use axum::http::Uri;
use axum::serve::ListenerExt;
use hyper::Response;
use rusqlite::Connection;
use support::bench::go::{self, GO};
use support::bench::wrk::{has_wrk, wrk};
use support::bench::{is_selected, on_cpu, scaled, two_cpus};
use support::process::{memory_of, raise_descriptor_limit};
use support::server::Server;

use crate::arrivals::poisson;
use crate::http_clients::{Request, send_all};
use crate::report::{Report, Target, round_length};

const ROLE: &str = "HANDLERS_SERVER";
const CONNECTIONS: usize = 64;
const ROWS: u32 = 10_000;
const QUERY: &str = "SELECT name FROM items WHERE id = ?";

fn fill() -> String {
    format!(
        "CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT);
        WITH RECURSIVE ids(id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM ids WHERE id < {ROWS})
        INSERT INTO items SELECT id, 'item ' || id FROM ids"
    )
}

/// Reads one row, on any idle connection. Each has its own copy of the table, in memory.
fn handle(path: &str) -> String {
    static IDLE: Mutex<Vec<Connection>> = Mutex::new(Vec::new());
    if path == "/block" {
        thread::sleep(Duration::from_millis(20));
    }
    let idle = IDLE.lock().unwrap().pop();
    let database = idle.unwrap_or_else(|| {
        let database = Connection::open_in_memory().unwrap();
        database.execute_batch(&fill()).map(|()| database).unwrap()
    });
    let name = database
        .prepare_cached(QUERY)
        .unwrap()
        .query_row([fastrand::u32(..ROWS)], |row| row.get(0));
    IDLE.lock().unwrap().push(database);
    name.unwrap()
}

/// Serves for ever, if this process was started to.
pub fn play_server() {
    let Ok(role) = env::var(ROLE) else { return };
    let (listener, never) = (TcpListener::bind("127.0.0.1:0").unwrap(), future::pending());
    println!("{}", listener.local_addr().unwrap());
    let nothing = || Response::new("item".to_owned());
    let read = |request: hyper::Request<RequestBody>| Response::new(handle(request.uri().path()));
    match role.as_str() {
        "async" => arachne::run(|| {
            arachne::wait(serve(
                listener,
                tower::service_fn(move |_| future::ready(io::Result::Ok(nothing()))),
                never,
            ))
        }),
        "nothing" => {
            arachne::run(|| arachne::wait(serve(listener, blocking(move |_| nothing()), never)))
        }
        "Arachne" => arachne::run(|| arachne::wait(serve(listener, blocking(read), never))),
        "axum" => on_axum(listener.into_std().unwrap()),
        _ => listener
            .into_std()
            .unwrap()
            .incoming()
            .try_for_each(|stream| stream.map(|it| _ = thread::spawn(|| converse(it)))),
    }
    .unwrap();
}

fn on_axum(listener: net::TcpListener) -> io::Result<()> {
    let read = async |uri: Uri| {
        Response::new(tokio::task::spawn_blocking(move || handle(uri.path())).await.unwrap())
    };
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener =
            tokio::net::TcpListener::from_std(listener)?.tap_io(|it| it.set_nodelay(true).unwrap());
        axum::serve(listener, axum::handler::HandlerWithoutStateExt::into_make_service(read)).await
    })
}

/// It does far less parsing than the others.
fn converse(stream: net::TcpStream) -> io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(&stream), String::new());
    stream.set_nodelay(true)?;
    while reader.read_line(&mut head)? > 0 {
        if head.ends_with("\r\n\r\n") {
            let body = handle(head.split(' ').nth(1).unwrap());
            (&stream).write_all(
                format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                    .as_bytes(),
            )?;
            head.clear();
        }
    }
    Ok(())
}

fn start(role: &'static str) -> (&'static str, Server) {
    let mut command = if role == GO {
        Command::new(go::build("handlers"))
    } else {
        Command::new(env::current_exe().unwrap())
    };
    command.args([&fill(), QUERY, &ROWS.to_string()]).env("GOGC", "400").env(ROLE, role);
    (role, on_cpu(two_cpus()[1], || Server::start(&mut command)))
}

pub fn run(report: &mut Report) {
    if !is_selected("blocking handlers") || !has_wrk() {
        return;
    }
    let usual_rounds = std::mem::replace(&mut report.rounds, 11);
    let (whole, descriptors) = (|it| format!("{it:.0}"), raise_descriptor_limit());
    // Pipelining makes the server the limit.
    let rate = |server: &Server| wrk(server, CONNECTIONS, 16);
    let name = "blocking handlers that do nothing";
    let figures = report.comparison(name, &["nothing", "async"].map(start), rate);
    report.row(name, "requests a second", &figures, 0, whole, Target::AtLeast(0.9));
    if descriptors > scaled(10_000) + 100 {
        let name = "blocking handlers, 10,000 idle connections";
        let figures = report.comparison(name, &["nothing", "async"].map(|it| (it, it)), |role| {
            idle_cost(&start(role).1)
        });
        report.row(name, "bytes for each", &figures, 0, whole, Target::AtMost(1.0));
        report.row(name, "kernel threads", &figures, 1, whole, Target::None);
    }

    let (name, all) =
        ("blocking handlers that read SQLite", ["Arachne", "OS threads", GO, "axum"].map(start));
    let figures = report.comparison(name, &all, rate);
    report.row(name, "requests a second", &figures, 0, whole, Target::AtLeast(1.3));
    let length = 4 * round_length();
    let end = Instant::now() + length;
    let peak =
        offer(&all[3].1, iter::repeat(None).take_while(|_| Instant::now() < end), usize::MAX)[1]
            / length.as_secs_f64();
    let at_half_load = |one_in| {
        move |server: &Server| offer(server, poisson(peak / 2.0, length, 1).map(Some), one_in)
    };
    let figures = report.comparison(name, &all, at_half_load(usize::MAX));
    report.row_with_range(name, "p99 at half load", &figures, 0, Target::AtMost(0.7));
    let figures = report.comparison(name, &all, at_half_load(100));
    let peers = all[1..].iter().map(|(peer, _)| *peer);
    let best = peers.min_by(|a, b| figures.of(a)[0].total_cmp(&figures.of(b)[0])).unwrap();
    report.row_with_range(
        name,
        "p99 while 1 in 100 blocks for 20 ms",
        &figures.against(best),
        0,
        Target::AtMost(1.0),
    );
    report.rounds = usual_rounds;
}

/// Returns the p99 and the number of the requests that do not block.
fn offer(
    server: &Server,
    dues: impl Iterator<Item = Option<Instant>> + Send,
    blocks_one_in: usize,
) -> [f64; 2] {
    let request = |(due, number): (_, usize)| {
        let is_long = number % blocks_one_in == 0;
        Request {
            due,
            path: if is_long { "/block" } else { "/" }.into(),
            answer: "item".into(),
            is_long,
        }
    };
    let outcome =
        on_cpu(two_cpus()[0], || send_all(server.address, CONNECTIONS, dues.zip(1..).map(request)));
    [outcome.latency.percentile(99.0), outcome.latency.count() as f64]
}

/// Once each connection has had an answer, returns the bytes for each, and the server's kernel threads.
fn idle_cost(server: &Server) -> [f64; 2] {
    let connect = |_| {
        let mut stream = net::TcpStream::connect(server.address).unwrap();
        stream
            .write_all(b"GET / HTTP/1.1\r\n\r\n")
            .and_then(|()| stream.read(&mut [0; 1024]))
            .map(|_| stream)
            .unwrap()
    };
    let (_warm_up, before) = (connect(0), memory_of(server.pid()));
    let idle = Vec::from_iter((0..scaled(10_000)).map(connect));
    let threads = std::fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().count();
    [(memory_of(server.pid()) - before) as f64 / idle.len() as f64, threads as f64]
}
