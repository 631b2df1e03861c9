//! Peers and kernels that misbehave. Each case gives std's error or a wait.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use arachne::net::{TcpStream, UnixStream};
use arachne::{task, time, wait};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};
use socket2::SockRef;
use support::{child, fixed};

use crate::{listener, noise, pair};

const BRIEF: Duration = Duration::from_millis(5);

fn handle(which: Signal, handler: SigHandler) {
    // SAFETY: the handlers here do nothing.
    unsafe {
        signal::sigaction(which, &SigAction::new(handler, SaFlags::empty(), SigSet::empty()))
    }
    .unwrap();
}

#[test]
fn a_reset_wakes_a_blocked_reader_and_a_blocked_writer() {
    fixed(1).run(|| {
        let (client, server) = pair();
        arachne::scope(|scope| {
            let reader = scope.spawn(|| (&server).read(&mut [0]).map(drop));
            let writer = scope.spawn(|| io::copy(&mut io::repeat(0), &mut &server).map(drop));
            arachne::sleep(BRIEF);
            SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
            drop(client);
            // The kernel reports the reset to whichever calls first.
            let errors = [reader, writer].map(|it| it.join().unwrap().err().map(|it| it.kind()));
            assert!(errors.contains(&Some(ErrorKind::ConnectionReset)) && errors[1].is_some());
        });
    });
}

#[test]
fn a_half_close_that_comes_with_the_data_is_seen_and_the_other_half_works() {
    fixed(1).run(|| {
        let (mut client, mut server) = pair();
        let echo = arachne::spawn(move || {
            let text = io::read_to_string(&server).unwrap();
            server.write_all(text.as_bytes()).unwrap();
        });
        arachne::yield_now();
        client.write_all(b"silk").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(io::read_to_string(client).unwrap(), "silk");
        echo.join().unwrap();
    });
}

#[test]
fn urgent_data_cuts_a_read_short_and_hides_nothing() {
    fixed(1).run(|| {
        let (mut client, mut server) = pair();
        let reader = arachne::spawn(move || {
            let (mut buffer, mut count) = ([0; 64], 0);
            while count < 4 {
                count += server.read(&mut buffer[count..]).unwrap();
            }
            buffer
        });
        arachne::yield_now();
        SockRef::from(&client).send_out_of_band(b"ab!").unwrap();
        client.write_all(b"cd").unwrap();
        assert_eq!(&reader.join().unwrap()[..5], b"abcd\0");
    });
}

#[test]
fn a_peer_that_never_reads_makes_a_writer_sleep_and_its_timeout_loses_nothing() {
    let runtime = fixed(1);
    runtime.run(|| {
        let ((mut client, mut server), bytes) = (pair(), noise(3, 32 << 20));
        client.set_write_timeout(Some(4 * BRIEF)).unwrap();
        let turns = || runtime.metrics().workers()[0].turns;
        let mut sent = 0;
        loop {
            let before = turns();
            match client.write(&bytes[sent..]) {
                Ok(count) => sent += count,
                Err(error) => {
                    break assert!(error.kind() == ErrorKind::WouldBlock && turns() - before < 200);
                }
            }
        }
        let reader = arachne::spawn(move || {
            let mut received = Vec::new();
            server.read_to_end(&mut received).map(|_| received).unwrap()
        });
        client.set_write_timeout(None).unwrap();
        client.write_all(&bytes[sent..]).unwrap();
        drop(client);
        assert!(reader.join().unwrap() == bytes);
    });
}

#[test]
fn a_write_to_a_closed_peer_raises_no_signal() {
    child::isolated(&[], || {
        handle(Signal::SIGPIPE, SigHandler::SigDfl);
        fixed(1).run(|| {
            let slices = [IoSlice::new(b"a"), IoSlice::new(b"b")];
            let streams: [Box<dyn Write>; 2] =
                [Box::new(pair().0), Box::new(UnixStream::pair().unwrap().0)];
            for mut stream in streams {
                while stream.write(b"x").is_ok() {}
                assert_eq!(stream.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
                assert_eq!(
                    stream.write_vectored(&slices).unwrap_err().kind(),
                    ErrorKind::BrokenPipe
                );
            }
        });
    });
}

#[test]
fn a_full_descriptor_table_gives_paced_errors_and_the_client_stays_queued() {
    child::isolated(&[], || {
        fixed(1).run(|| {
            let listener = listener();
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
            setrlimit(Resource::RLIMIT_NOFILE, 0, hard).unwrap();
            let start = Instant::now();
            for _ in 0..3 {
                assert_eq!(listener.accept().unwrap_err().raw_os_error(), Some(libc::EMFILE));
                assert_eq!(
                    wait(listener.accept_async()).unwrap_err().raw_os_error(),
                    Some(libc::EMFILE)
                );
            }
            assert!(start.elapsed() >= Duration::from_millis(50));
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
            assert_eq!(listener.accept().unwrap().1, client.local_addr().unwrap());
        });
    });
}

#[test]
fn signals_that_interrupt_a_worker_interrupt_no_call() {
    extern "C" fn ignore(_: i32) {}
    child::isolated(&[], || {
        handle(Signal::SIGUSR1, SigHandler::Handler(ignore));
        let (runtime, (mut client, mut server), done) = (fixed(1), pair(), AtomicBool::new(false));
        let worker = runtime.run(nix::sys::pthread::pthread_self);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for byte in 0..200 {
                    nix::sys::pthread::pthread_kill(worker, Signal::SIGUSR1).unwrap();
                    std::thread::sleep(Duration::from_micros(100));
                    client.write_all(&[byte]).unwrap();
                }
                done.store(true, SeqCst);
            });
            runtime.run(|| {
                for expected in 0..200 {
                    let mut byte = [0];
                    assert_eq!((server.read(&mut byte).unwrap(), byte), (1, [expected]));
                }
            });
        });
        assert!(done.load(SeqCst));
    });
}

#[test]
fn reads_that_race_timeouts_and_aborts_lose_no_byte() {
    fixed(2).run(|| {
        let ((mut client, server), sent) = (pair(), noise(4, 3000));
        let (server, mut random) = (std::sync::Arc::new(server), fastrand::Rng::with_seed(4));
        let bytes = sent.clone();
        arachne::spawn(move || {
            for byte in bytes {
                client.write_all(&[byte]).unwrap();
                arachne::sleep(Duration::from_micros(fastrand::u64(..40)));
            }
        });
        let mut received = Vec::new();
        while received.len() < sent.len() {
            let (limit, mut byte) = (Duration::from_micros(random.u64(1..40)), [0]);
            let read = match random.u8(..3) {
                0 => server
                    .set_read_timeout(Some(limit))
                    .and_then(|()| (&*server).read(&mut byte))
                    .ok(),
                1 => wait(time::timeout(limit, server.read_async(&mut byte)))
                    .ok()
                    .map(Result::unwrap),
                _ => {
                    let server = server.clone();
                    let task =
                        task::spawn(async move { (server.read_async(&mut byte).await, byte) });
                    arachne::sleep(limit);
                    task.abort();
                    wait(task).ok().map(|(count, filled)| (byte = filled, count.unwrap()).1)
                }
            };
            assert_ne!(read, Some(0), "the stream ended after {} bytes", received.len());
            received.extend(read.map(|_| byte[0]));
        }
        assert_eq!(received, sent);
    });
}

#[test]
fn accepts_that_race_timeouts_and_aborts_lose_no_client() {
    fixed(2).run(|| {
        let (listener, mut random) = (std::sync::Arc::new(listener()), fastrand::Rng::with_seed(5));
        let address = listener.local_addr().unwrap();
        arachne::spawn(move || {
            for number in 0..=255 {
                TcpStream::connect(address).unwrap().write_all(&[number]).unwrap();
                arachne::sleep(Duration::from_micros(fastrand::u64(..100)));
            }
        });
        let mut numbers = Vec::new();
        while numbers.len() < 256 {
            let limit = Duration::from_micros(random.u64(1..100));
            let accepted = if random.bool() {
                listener.set_accept_timeout(Some(limit)).and_then(|()| listener.accept()).ok()
            } else {
                let listener = listener.clone();
                let task = task::spawn(async move { listener.accept_async().await.unwrap() });
                arachne::sleep(limit);
                task.abort();
                wait(task).ok()
            };
            accepted.map(|(mut stream, _)| stream.read_to_end(&mut numbers).unwrap());
        }
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..=255));
    });
}
