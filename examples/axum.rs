//! An axum application with no tokio runtime. Ctrl-C stops it once its requests are answered.
//!
//! `cargo run --release --example axum [ADDRESS]`, and then `curl 127.0.0.1:8080/primes/1000000`.

use std::io;

use arachne::compat::hyper::serve;
use arachne::net::TcpListener;
use arachne::signal::Signals;
use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;

const LARGEST: u32 = 20_000_000;
const SLICE: usize = 2000;

fn main() -> io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:8080".to_owned());
    let (listener, stop) = (TcpListener::bind(address)?, Signals::termination()?);
    println!("listening on http://{}", listener.local_addr()?);
    let router = Router::new()
        .route("/", get(async || "Hello from Arachne\n"))
        .route("/primes/{below}", get(primes));
    arachne::run(|| {
        arachne::wait(serve(listener, router, async move { _ = stop.recv_async().await }))
    })
}

/// A handler is a task, and starts threads for work that is better written in blocking style.
async fn primes(Path(below): Path<u32>) -> Result<String, (StatusCode, String)> {
    if below > LARGEST {
        return Err((StatusCode::BAD_REQUEST, format!("the largest bound is {LARGEST}\n")));
    }
    let count_from = |start: u32| {
        arachne::spawn(move || (start..below).take(SLICE).filter(|&it| is_prime(it)).count())
    };
    let mut count = 0;
    for thread in (2..below).step_by(SLICE).map(count_from).collect::<Vec<_>>() {
        count += thread.await.map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, String::new()))?;
    }
    Ok(format!("{count}\n"))
}

fn is_prime(number: u32) -> bool {
    (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
