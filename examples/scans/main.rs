//! A server over an ordered map, whose point reads do not wait for its long scans. The scans are ordinary code, and
//! are preempted.
//!
//! `cargo run --release --example scans`, and then `nc 127.0.0.1 7000`. Type `get 12`, or `sum 0 1000000`.

mod store;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use arachne::Runtime;
use arachne::net::TcpListener;
use clap::Parser;
use store::Store;

#[derive(Parser)]
struct Settings {
    #[arg(default_value = "127.0.0.1:7000")]
    address: String,
    /// Let each scan keep its core.
    #[arg(long)]
    no_preemption: bool,
}

fn main() -> Result<(), Box<dyn Error>> {
    let (settings, store) = (Settings::parse(), Arc::new(Store::filled()));
    let mut builder = Runtime::builder();
    if !settings.no_preemption {
        builder = builder.preempt_after(Duration::from_micros(100));
    }
    let (runtime, listener) = (builder.build()?, TcpListener::bind(settings.address)?);
    println!("listening on {}", listener.local_addr()?);
    runtime.run(|| {
        for connection in listener.incoming() {
            let store = Arc::clone(&store);
            match connection.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => _ = arachne::spawn(move || store.serve(&stream)),
                Err(error) => eprintln!("could not accept: {error}"),
            }
        }
    });
    Ok(())
}
