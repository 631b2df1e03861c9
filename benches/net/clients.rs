//! The load, from the first CPU.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use support::bench::clock::{nanos, ticks};
use support::bench::{on_cpu, scaled, two_cpus};
use support::process::{cpu_time_of, memory_of};
use support::spin_for;

use crate::servers::{self, REPLY};

/// Returns the samples, and the share of a CPU that the server used. The client blocks for each
/// reply.
pub fn echo_round_trips(server: &str) -> (Vec<f64>, f64) {
    let server = servers::start(server);
    on_cpu(two_cpus()[0], || {
        let (mut stream, mut message) = (TcpStream::connect(server.address).unwrap(), [7; 64]);
        stream.set_nodelay(true).unwrap();
        let mut round_trip = |_| {
            spin_for(Duration::from_micros(20));
            let start = ticks();
            stream.write_all(&message).and_then(|()| stream.read_exact(&mut message)).unwrap();
            nanos(ticks() - start)
        };
        (0..scaled(500)).for_each(|number| _ = round_trip(number));
        let (start, used) = (Instant::now(), cpu_time_of(server.pid()));
        let samples = (0..scaled(5000)).map(round_trip).collect();
        (samples, (cpu_time_of(server.pid()) - used).div_duration_f64(start.elapsed()))
    })
}

/// The server's growth in bytes, once each connection has had a request answered.
pub fn memory_for_each_connection(server: &str, connections: usize) -> u64 {
    let server = servers::start(server);
    let connect = |_| {
        let mut stream = TcpStream::connect(server.address).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; REPLY.len()]).map(|()| stream).unwrap()
    };
    let _warm_up = connect(0);
    let before = memory_of(server.pid());
    let _idle: Vec<_> = (0..connections).map(connect).collect();
    (memory_of(server.pid()) - before) / connections as u64
}
