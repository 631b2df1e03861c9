//! Sockets, files, signals and child processes. Every peer is on loopback.

mod bad_input;
mod datagrams;
mod differential;
mod files;
mod processes;
mod requests;
mod restored;
mod streams;
mod workers;

use arachne::net::{TcpListener, TcpStream};

fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

/// The two ends of a TCP connection.
fn pair() -> (TcpStream, TcpStream) {
    let listener = listener();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (server, _) = listener.accept().unwrap();
    [&client, &server].into_iter().for_each(|end| end.set_nodelay(true).unwrap());
    (client, server)
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
