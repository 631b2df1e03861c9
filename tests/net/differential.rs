//! The same calls are made on std's types and on ours, and must have the same results.

use std::fmt::Debug;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use nix::poll::{PollFd, PollFlags, poll};
use support::child::isolated;
use support::{PATIENCE, fixed};

const SEEDS: u64 = 120;
const STEPS: usize = 40;
const BRIEFLY: Duration = Duration::from_millis(1);

/// Each call's result, or the kind of its error.
#[derive(Default)]
struct Results(Vec<String>, IsAsync);

/// Whether ours makes the calls as futures.
type IsAsync = bool;

impl Results {
    fn add<T: Debug>(&mut self, call: &str, result: io::Result<T>) {
        self.0.push(format!("{call}: {:?}", result.map_err(|error| error.kind())));
    }

    /// For a call that fills a buffer of `size`.
    fn add_read(
        &mut self,
        call: &str,
        size: usize,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) {
        let mut buffer = vec![0; size];
        self.add(call, read(&mut buffer).map(|count| buffer[..count].to_vec()));
    }
}

/// Runs `ours` in an Arachne thread, and on an OS thread.
fn assert_same(seeds: u64, std: fn(Rng) -> Results, ours: fn(Rng) -> Results) {
    let runtime = fixed(2);
    for seed in 0..seeds {
        let (expected, run) = (std(Rng::with_seed(seed)).0, || ours(Rng::with_seed(seed)).0);
        let found = if seed % 2 == 0 { runtime.run(run) } else { runtime.handle().enter(run) };
        let differs_at = expected.iter().zip(&found).position(|(a, b)| a != b);
        let end = differs_at.map_or(usize::MAX, |at| at + 1);
        let up_to_there = |results: Vec<_>| results.into_iter().take(end).collect::<Vec<_>>();
        assert_eq!(up_to_there(found), up_to_there(expected), "seed {seed}");
    }
}

fn bytes(rng: &mut Rng) -> Vec<u8> {
    (0..rng.usize(1..12)).map(|_| rng.u8(..)).collect()
}

fn any_side(rng: &mut Rng) -> Shutdown {
    rng.choice([Shutdown::Read, Shutdown::Write, Shutdown::Both]).unwrap()
}

/// Compiles the scripts against one set of types.
macro_rules! scripts {
    ($name:ident: $($import:item)*) => {
        mod $name {
            use super::*;
            $($import)*

            fn tcp_pair() -> (TcpStream, TcpStream) {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                let (server, _) = listener.accept().unwrap();
                [&client, &server].into_iter().for_each(|end| end.set_nodelay(true).unwrap());
                (client, server)
            }

            fn udp_pair() -> (UdpSocket, UdpSocket) {
                let [a, b] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
                a.connect(b.local_addr().unwrap()).unwrap();
                b.connect(a.local_addr().unwrap()).unwrap();
                (a, b)
            }

            socket_script!(tcp, tcp_pair(), |end, rng, results| match rng.u8(..8) {
                0 => receive!(results, end, rng, peek, peek_async),
                _ => stream_step!(end, rng, results),
            });
            socket_script!(unix, UnixStream::pair().unwrap(), |end, rng, results| {
                stream_step!(end, rng, results)
            });
            socket_script!(udp, udp_pair(), |end, rng, results| match rng.u8(..8) {
                0 => receive!(results, end, rng, peek, peek_async),
                1 => receive!(results, end, rng, peek_from, peek_from_async, .0),
                _ => datagram_step!(end, rng, results),
            });
            socket_script!(datagrams, UnixDatagram::pair().unwrap(), |end, rng, results| {
                datagram_step!(end, rng, results)
            });
            wake_script!(tcp_wakes, tcp_pair());
            wake_script!(unix_wakes, UnixStream::pair().unwrap());

            pub fn listeners(_: Rng) -> Results {
                let (mut results, listener) = (Results::default(), TcpListener::bind("127.0.0.1:0").unwrap());
                let address = listener.local_addr().unwrap();
                let folder = tempfile::tempdir().unwrap();
                let path = folder.path().join("socket");
                let unix = UnixListener::bind(&path).unwrap();
                results.add("bind a path twice", UnixListener::bind(&path).map(drop));
                for is_async in [false, true] {
                    let _clients = (
                        UnixStream::connect(&path).unwrap(),
                        TcpStream::connect(address).unwrap(),
                    );
                    let accepted = either!(is_async, &unix, PollFlags::POLLIN, unix.accept(), unix.accept_async());
                    results.add("accept", accepted.map(|(_, peer)| peer.is_unnamed()));
                    let accepted = either!(is_async, &listener, PollFlags::POLLIN, listener.accept(), listener.accept_async());
                    results.add("accept", accepted.map(|(stream, peer)| stream.peer_addr().unwrap() == peer));
                }
                unix.set_nonblocking(true).unwrap();
                results.add("accept none", unix.accept().map(drop));
                results.add("bind", TcpListener::bind(address).map(drop));
                listener.set_nonblocking(true).unwrap();
                results.add("accept none", listener.accept().map(drop));
                listener.set_nonblocking(false).unwrap();
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        std::thread::sleep(BRIEFLY);
                        socket2::SockRef::from(&listener).shutdown(Shutdown::Both).unwrap();
                    });
                    results.add("accept until a shutdown", listener.accept().map(drop));
                });
                results.add("connect, refused", TcpStream::connect_timeout(&address, PATIENCE).map(drop));
                results.add("connect to no path", UnixStream::connect("/no/such/path").map(drop));
                results.add("connect to no port", TcpStream::connect("127.0.0.1").map(drop));
                results
            }

            pub fn files(mut rng: Rng) -> Results {
                let (mut results, folder) = (Results::default(), tempfile::tempdir().unwrap());
                let mut file: Option<fs::File> = None;
                for _ in 0..STEPS {
                    let [a, b] = [(); 2].map(|()| folder.path().join(rng.choice(["a", "b", "a/b"]).unwrap()));
                    match (rng.u8(..17), &mut file) {
                        (0, _) => results.add("write", fs::write(a, bytes(&mut rng))),
                        (1, _) => results.add("read", fs::read(a)),
                        (2, _) => results.add("read_to_string", fs::read_to_string(a)),
                        (3, _) => results.add("rename", fs::rename(a, b)),
                        (4, _) => results.add("copy", fs::copy(a, b)),
                        (5, _) => results.add("hard_link", fs::hard_link(a, b)),
                        (6, _) => results.add("create_dir", fs::create_dir(a)),
                        (7, _) => results.add("remove", fs::remove_file(a).or(fs::remove_dir_all(b))),
                        (8, _) => results.add("metadata", fs::metadata(a).map(|it| it.is_dir())),
                        (9, Some(file)) => results.add("file write", file.write(&bytes(&mut rng))),
                        (10, Some(file)) => results.add_read("file read", 5, |it| file.read(it)),
                        (11, Some(file)) => results.add_read("read_at", 5, |it| file.read_at(it, 2)),
                        (12, Some(file)) => results.add("write_at", file.write_at(b"at", 3)),
                        (13, Some(file)) => results.add("seek", file.seek(SeekFrom::Current(rng.i64(-5..5)))),
                        (14, Some(file)) => results.add("set_len", file.set_len(rng.u64(..9))),
                        _ => {
                            let opened = if rng.bool() { fs::File::create(a) } else { fs::File::open(a) };
                            results.add("open", opened.map(|opened| file = Some(opened)));
                        }
                    }
                }
                results
            }

            pub fn children(mut rng: Rng) -> Results {
                let scripts = ["cat; echo out; echo err >&2", "exit 3", "kill -TERM $$", "cat >/dev/null"];
                let mut command = Command::new(rng.choice(["sh", "sh", "sh", "no such program", "/"]).unwrap());
                let mut stream = || if rng.bool() { Stdio::piped() } else { Stdio::null() };
                command.stdin(stream()).stdout(stream()).stderr(stream());
                command.args(["-c", scripts[1 + rng.usize(..3)]]);
                let mut results = Results::default();
                results.add("status", status(&mut command));
                let waited = spawn(&mut command).map(|mut child| (wait(&mut child).ok(), wait(&mut child).ok()));
                results.add("spawn and wait twice", waited);
                results.add("output", output(Command::new("sh").args(["-c", scripts[0]])));
                results.add("output of set streams", output(&mut command));
                results.add("wait_with_output", spawn(command.args(["-c", scripts[0]])).and_then(|it| it.wait_with_output()));
                results
            }
        }
    };
}

/// Random calls on the two ends of a connection, with changes of mode, clones and closes.
macro_rules! socket_script {
    ($name:ident, $pair:expr, |$end:ident, $rng:ident, $results:ident| $step:expr) => {
        pub fn $name(mut rng: Rng) -> Results {
            let (mut $results, $rng) = (Results(Vec::new(), rng.bool()), &mut rng);
            let mut ends = <[_; 2]>::from($pair).map(Some);
            for end in ends.iter().flatten() {
                end.set_read_timeout(Some(BRIEFLY))
                    .and(end.set_write_timeout(Some(BRIEFLY)))
                    .unwrap();
            }
            for _ in 0..STEPS {
                let slot = &mut ends[$rng.usize(..2)];
                let Some($end) = slot else { continue };
                match $rng.u8(..40) {
                    0 => *slot = None,
                    1..3 => *$end = $end.try_clone().unwrap(),
                    // A future waits in either mode.
                    3..6 if $results.1 => either!(set_mode $end, $rng.bool()),
                    3..6 => $results.add("set_nonblocking", $end.set_nonblocking($rng.bool())),
                    6 => $results.add("no timeout", $end.set_read_timeout(Some(Duration::ZERO))),
                    7 => $results
                        .add("take_error", $end.take_error().map(|it| it.map(|it| it.kind()))),
                    _ => $step,
                }
            }
            $results
        }
    };
}

/// Waits for `future` as a blocking call would, which is briefly unless the socket is ready.
fn wait_for<T>(
    socket: BorrowedFd<'_>,
    events: PollFlags,
    future: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let is_ready = poll(&mut [PollFd::new(socket, events)], 0u8)? > 0;
    let limited = arachne::time::timeout(if is_ready { PATIENCE } else { BRIEFLY }, future);
    arachne::wait(limited).map_err(|_| io::ErrorKind::WouldBlock)?
}

macro_rules! receive {
    ($results:ident, $end:ident, $rng:ident, $call:ident, $future:ident $(, .$count:tt)?) => {{
        let is_async = $results.1;
        $results.add_read(stringify!($call), $rng.usize(1..12), |it| {
            either!(is_async, &*$end, PollFlags::POLLIN, $end.$call(it), $end.$future(it))$(.map(|it| it.$count))?
        })
    }};
}

macro_rules! send {
    ($results:ident, $end:ident, $call:ident, $future:ident, $bytes:expr) => {{
        let sent = either!(
            $results.1,
            &*$end,
            PollFlags::POLLOUT,
            $end.$call($bytes),
            $end.$future($bytes)
        );
        $results.add(stringify!($call), sent)
    }};
}

macro_rules! datagram_step {
    ($end:ident, $rng:ident, $results:ident) => {
        match $rng.u8(..16) {
            0 => $results.add("shutdown", socket2::SockRef::from(&*$end).shutdown(any_side($rng))),
            1..5 => receive!($results, $end, $rng, recv, recv_async),
            5..8 => receive!($results, $end, $rng, recv_from, recv_from_async, .0),
            _ => send!($results, $end, send, send_async, &bytes($rng)),
        }
    };
}

macro_rules! stream_step {
    ($end:ident, $rng:ident, $results:ident) => {
        match ($rng.u8(..17), $results.1) {
            (0, _) => $results.add("shutdown", $end.shutdown(any_side($rng))),
            (1..6, _) => receive!($results, $end, $rng, read, read_async),
            (6..8, is_async) => $results.add_read("read_vectored", 9, |it| {
                let (first, second) = it.split_at_mut($rng.usize(..9));
                let parts = &mut [first, second].map(IoSliceMut::new);
                either!(
                    is_async,
                    &*$end,
                    PollFlags::POLLIN,
                    $end.read_vectored(parts),
                    $end.read_vectored_async(parts)
                )
            }),
            (8..14, _) => send!($results, $end, write, write_async, &bytes($rng)),
            _ => {
                let parts = [bytes($rng), bytes($rng)];
                send!(
                    $results,
                    $end,
                    write_vectored,
                    write_vectored_async,
                    &parts.each_ref().map(|it| IoSlice::new(it))
                )
            }
        }
    };
}

/// A read or write that is blocked, and each way in which another thread can end its wait.
macro_rules! wake_script {
    ($name:ident, $pair:expr) => {
        pub fn $name(_: Rng) -> Results {
            let mut results = Results::default();
            for (is_read, way) in
                [true, false].into_iter().flat_map(|it| (0..4).map(move |way| (it, way)))
            {
                let (own, peer) = $pair;
                own.set_read_timeout(Some(PATIENCE))
                    .and(own.set_write_timeout(Some(PATIENCE)))
                    .unwrap();
                std::thread::scope(|scope| {
                    let own_side = if is_read { Shutdown::Read } else { Shutdown::Write };
                    let clone = own.try_clone().unwrap();
                    let _peer_is_kept_until_the_end = scope.spawn(move || {
                        std::thread::sleep(10 * BRIEFLY);
                        match way {
                            0 => return None,
                            1 => clone.shutdown(own_side).unwrap(),
                            2 => clone.shutdown(Shutdown::Both).unwrap(),
                            _ if is_read => (&peer).write_all(b"x").unwrap(),
                            _ => (&peer).read_exact(&mut vec![0; 16 << 20]).unwrap(),
                        }
                        Some(peer)
                    });
                    if is_read {
                        results.add_read(&format!("read {way}"), 1, |it| (&own).read(it));
                    } else {
                        // Which error a write gets from a closed peer depends on timing.
                        let written = (&own).write_all(&vec![0; 16 << 20]);
                        results.add(
                            &format!("write {way}"),
                            Ok(written.map_err(|it| it.kind() == io::ErrorKind::WouldBlock)),
                        );
                    }
                });
            }
            results
        }
    };
}

scripts!(with_std:
    macro_rules! either {
        (set_mode $end:ident, $mode:expr) => { _ = $mode };
        ($is_async:expr, $socket:expr, $events:expr, $call:expr, $future:expr) => { ($is_async, $call).1 };
    }
    use std::fs;
    use std::net::{TcpListener, TcpStream, UdpSocket};
    use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
    use std::process::{Child, ExitStatus, Output};
    #[allow(non_upper_case_globals)]
    const status: fn(&mut Command) -> io::Result<ExitStatus> = Command::status;
    #[allow(non_upper_case_globals)]
    const spawn: fn(&mut Command) -> io::Result<Child> = Command::spawn;
    #[allow(non_upper_case_globals)]
    const output: fn(&mut Command) -> io::Result<Output> = Command::output;
    #[allow(non_upper_case_globals)]
    const wait: fn(&mut Child) -> io::Result<ExitStatus> = Child::wait;
);

scripts!(with_ours:
    macro_rules! either {
        (set_mode $end:ident, $mode:expr) => { $end.set_nonblocking($mode).unwrap() };
        ($is_async:expr, $socket:expr, $events:expr, $call:expr, $future:expr) => {
            if $is_async { wait_for($socket.as_fd(), $events, $future) } else { $call }
        };
    }
    use arachne::fs;
    use arachne::net::{TcpListener, TcpStream, UdpSocket, UnixDatagram, UnixListener, UnixStream};
    use arachne::process::{output, spawn, status, wait};
);

macro_rules! compare {
    ($($script:ident: $seeds:expr,)*) => {$(
        #[test]
        fn $script() {
            // Another test's fork would keep sockets open for a moment after they are closed here.
            isolated(&[], || assert_same($seeds, with_std::$script, with_ours::$script));
        }
    )*};
}

compare! {
    tcp: SEEDS,
    unix: SEEDS,
    udp: SEEDS,
    datagrams: SEEDS,
    tcp_wakes: 2,
    unix_wakes: 2,
    listeners: 2,
    files: SEEDS,
    children: SEEDS / 4,
}
