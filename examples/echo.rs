//! An echo server with a thread for each connection.
//!
//! `cargo run --release --example echo [ADDRESS]`, and then `nc 127.0.0.1 7000`.

use std::io;

use arachne::net::TcpListener;

fn main() -> io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:7000".to_owned());
    let listener = TcpListener::bind(address)?;
    println!("listening on {}", listener.local_addr()?);
    arachne::run(|| {
        for connection in listener.incoming() {
            match connection {
                Ok(stream) => _ = arachne::spawn(move || io::copy(&mut &stream, &mut &stream)),
                Err(error) => eprintln!("could not accept: {error}"),
            }
        }
    });
    Ok(())
}
