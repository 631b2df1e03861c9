//! A server with a thread or task for each connection, and its light and heavy clients. A request is a
//! number of microseconds to compute for, or to sleep in the kernel for, and is echoed.

use std::io::{self, Read, Write};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, net, thread};

use support::compute_for;
use support::process::cpu_time_of;
use support::server::Server;
use support::subprocess::FLAG;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::arrivals::Delays;
use crate::service::{ARACHNE, TOKIO};

pub const OFFLOADING: &str = "tokio with spawn_blocking";
const ROLE: &str = "connections";
/// Set in a request that sleeps, as a call to a client library that blocks would.
const SLEEPS: u32 = 1 << 31;

pub fn start_server(peer: &str) -> Server {
    Server::start(Command::new(env::current_exe().unwrap()).args([FLAG, ROLE, peer]))
}

/// If this process was started to be that server, serves for ever.
pub fn play_server() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [FLAG, ROLE, peer] = arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] else {
        return;
    };
    let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
    println!("{}", listener.local_addr().unwrap());
    match peer {
        ARACHNE => arachne::run(|| {
            let listener = arachne::net::TcpListener::from_std(listener).unwrap();
            listener.incoming().flatten().for_each(|stream| drop(arachne::spawn(|| serve(stream))));
        }),
        TOKIO | OFFLOADING => tokio::runtime::Runtime::new().unwrap().block_on(async {
            listener.set_nonblocking(true).unwrap();
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve_async(stream, peer == OFFLOADING));
            }
        }),
        _ => listener.incoming().flatten().for_each(|stream| drop(thread::spawn(|| serve(stream)))),
    }
}

fn handle(request: u32) {
    let length = Duration::from_micros((request & !SLEEPS).into());
    if request & SLEEPS == 0 { compute_for(length) } else { thread::sleep(length) }
}

fn serve(mut stream: impl Read + Write) -> io::Result<()> {
    let mut request = [0; 4];
    loop {
        stream.read_exact(&mut request)?;
        handle(u32::from_le_bytes(request));
        stream.write_all(&request)?;
    }
}

async fn serve_async(mut stream: tokio::net::TcpStream, offloads: bool) -> io::Result<()> {
    loop {
        let micros = stream.read_u32_le().await?;
        match offloads && micros != 0 {
            true => tokio::task::spawn_blocking(move || handle(micros)).await?,
            false => handle(micros),
        }
        stream.write_u32_le(micros).await?;
    }
}

/// The p90 and p99 of light requests, and as numbers of CPUs, the heavy requests' computing and all that
/// the server used. A light client pauses for a millisecond after each reply.
pub fn beside_computing(server: &Server, length: Duration) -> [f64; 4] {
    let (began, cpu_before) = (Instant::now(), cpu_time_of(server.pid()));
    let heavy = |random: &mut fastrand::Rng| random.u32(1000..=50_000);
    let (light, computed) = load(server, length, (4, heavy), (4, 0), Duration::from_millis(1));
    let in_cpus = |time: Duration| time.div_duration_f64(began.elapsed());
    [
        light.percentile(90.0),
        light.percentile(99.0),
        in_cpus(computed),
        in_cpus(cpu_time_of(server.pid()) - cpu_before),
    ]
}

/// The rate and the p99 of light requests, whose clients never pause.
pub fn beside_blocking(server: &Server, length: Duration) -> [f64; 2] {
    let (light, _) = load(server, length, (8, |_| SLEEPS | 20_000), (8, 0), Duration::ZERO);
    [light.count() as f64 / length.as_secs_f64(), light.percentile(99.0)]
}

/// As a number of CPUs, the computing done, and then the p99 of light requests. There are 16 connections for each core. One of them
/// asks for 300 µs at a time, and the rest for 20 µs.
pub fn under_skew(server: &Server, length: Duration, cores: u64) -> [f64; 2] {
    let began = Instant::now();
    let (light, computed) =
        load(server, length, (cores, |_| 300), (15 * cores, 20), Duration::ZERO);
    [computed.div_duration_f64(began.elapsed()), light.percentile(99.0)]
}

/// Runs heavy clients and light ones, each of which waits for its reply. Each kind has a count, and its request. Returns the light
/// requests' latencies, and the total length of all.
fn load(
    server: &Server,
    length: Duration,
    (count, heavy): (u64, fn(&mut fastrand::Rng) -> u32),
    (light_count, light_request): (u64, u32),
    pause: Duration,
) -> (Delays, Duration) {
    let began = Instant::now();
    let client = |seed: u64| {
        let (is_heavy, mut random) = (seed < count, fastrand::Rng::with_seed(seed));
        let mut stream = net::TcpStream::connect(server.address).unwrap();
        let (mut light, mut total) = (Delays::default(), Duration::ZERO);
        while began.elapsed() < length {
            let (request, sent) =
                (if is_heavy { heavy(&mut random) } else { light_request }, Instant::now());
            stream.write_all(&request.to_le_bytes()).unwrap();
            stream.read_exact(&mut [0; 4]).unwrap();
            total += Duration::from_micros((request & !SLEEPS).into());
            if !is_heavy {
                light.add(sent.elapsed());
                thread::sleep(pause);
            }
        }
        (light, total)
    };
    let (mut light, mut total) = (Delays::default(), Duration::ZERO);
    thread::scope(|scope| {
        let clients: Vec<_> =
            (0..count + light_count).map(|seed| scope.spawn(move || client(seed))).collect();
        for (delays, done) in clients.into_iter().map(|client| client.join().unwrap()) {
            light.merge(&delays);
            total += done;
        }
    });
    (light, total)
}
