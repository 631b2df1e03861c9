//! A cache server that speaks memcached's text protocol.
//!
//! `cargo run --release --example memcached -- --port 11211`

mod answer;
mod cache;
mod duplex;
#[cfg(test)]
mod fuzz;
mod request;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead};
use std::net::IpAddr;
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::sync::Arc;

use arachne::net::{TcpListener, TcpStream, thread_per_request};
use arachne::signal::Signals;
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::answer::answer;
use crate::cache::Cache;
use crate::duplex::Duplex;

/// A cache server that speaks memcached's text protocol.
#[derive(Parser)]
#[command(name = "memcached")]
struct Options {
    /// The port, or 0 for any that is free
    #[arg(long, default_value_t = 11211)]
    port: u16,
    /// The address to listen on. There is no authentication
    #[arg(long, default_value = "127.0.0.1")]
    listen: IpAddr,
    /// The memory for items, in MiB
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(2..))]
    memory: u32,
    /// Run a thread for each connection, instead of one for each request
    #[arg(long)]
    thread_per_connection: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    if let Err(error) = run(&options) {
        eprintln!("cannot serve on port {} of {}: {error}", options.port, options.listen);
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(options: &Options) -> io::Result<()> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let listener = TcpListener::bind((options.listen, options.port))?;
    let stop = Signals::termination()?;
    let runtime = arachne::Runtime::new().map_err(io::Error::other)?;
    println!("listening on {}", listener.local_addr()?);

    let cache = Arc::new(Cache::new((options.memory as usize) << 20));
    let serve = if options.thread_per_connection { in_one_thread } else { in_fresh_threads };
    runtime.spawn(move || {
        for connection in listener.incoming() {
            match connection.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => serve(stream, Arc::clone(&cache)),
                Err(error) => eprintln!("could not accept: {error}"),
            }
        }
    });
    eprintln!("stopping on {}", stop.recv()?);
    Ok(())
}

fn in_fresh_threads(stream: TcpStream, cache: Arc<Cache>) {
    thread_per_request(stream, move |connection| {
        // Requests that came together are answered together.
        while answer(connection, &cache)?.is_continue() {
            if connection.buffer().is_empty() {
                return Ok(ControlFlow::Continue(()));
            }
        }
        Ok(ControlFlow::Break(()))
    });
}

fn in_one_thread(stream: TcpStream, cache: Arc<Cache>) {
    arachne::spawn(move || {
        let mut connection = Duplex::new(&stream, &stream);
        while !connection.fill_buf()?.is_empty() && answer(&mut connection, &cache)?.is_continue() {
        }
        Ok::<(), io::Error>(())
    });
}
