//! Each call that can wait, under a cancellation, a deadline and a paused clock.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use arachne::io::Waitable;
use arachne::net::{TcpListener, TcpStream, UdpSocket, UnixDatagram, UnixStream};
use arachne::signal::{Signal, Signals};
use arachne::sync::{Barrier, Condvar, Mutex, OnceCell, RwLock, Semaphore, channel};
use arachne::{Builder, JoinErrorExt, process, scope, sleep, task, with_deadline, yield_now};
use support::{PATIENCE, fixed, serial};

use crate::cancel::{FOR_EVER, is_cancellation, repeat_until};

macro_rules! waits {
    ($($wait:expr,)*) => {
        &[$((stringify!($wait), || _ = $wait),)*]
    };
}

fn repeat(step: impl Fn()) {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        step();
    }
}

/// Each of these waits for ever.
pub const ENDLESS: &[(&str, fn())] = waits![
    sleep(FOR_EVER),
    sleep(PATIENCE),
    arachne::block(),
    arachne::block_timeout(PATIENCE),
    repeat(yield_now),
    repeat(arachne::checkpoint),
    repeat(|| drop(Mutex::new(()).lock())),
    arachne::wait(std::future::pending::<()>()),
    arachne::wait(task::spawn(std::future::pending::<()>())),
    [Arc::new(Mutex::new(()))].map(|it| drop((it.clone().lock_owned(), it.lock()))),
    [Arc::new(Mutex::new(()))].map(|it| drop((it.clone().lock_owned(), it.lock_timeout(PATIENCE)))),
    [Arc::new(Mutex::new(()))].map(|it| drop((it.clone().lock_owned(), it.lock_owned()))),
    [RwLock::new(())].map(|it| drop((it.read(), it.write()))),
    [RwLock::new(())].map(|it| drop((it.read(), it.write_timeout(PATIENCE)))),
    [Arc::new(RwLock::new(()))].map(|it| drop((it.clone().write_owned(), it.read()))),
    Semaphore::new(0).acquire_timeout(PATIENCE),
    Semaphore::new(1).acquire_many(2),
    Condvar::new().wait_while(Mutex::new(()).lock(), |()| true),
    channel::bounded(0).0.send_timeout((), PATIENCE),
    [channel::oneshot::<()>()].map(|(_sender, mut receiver)| receiver.recv_timeout(PATIENCE)),
    Semaphore::new(0).acquire(),
    Condvar::new().wait(Mutex::new(()).lock()),
    Condvar::new().wait_timeout(Mutex::new(()).lock(), PATIENCE),
    Barrier::new(2).wait(),
    OnceCell::new().get_or_init(arachne::block),
    channel::unbounded::<()>().1.recv(),
    channel::bounded::<()>(1).1.recv_timeout(PATIENCE),
    channel::bounded(0).0.send(()),
    [channel::oneshot::<()>()].map(|(_sender, receiver)| receiver.recv()),
    scope(|scope| drop(scope.spawn(arachne::block))),
    scope(|scope| scope.spawn(arachne::block).join().is_err().then(arachne::block)),
    scope(|scope| (drop(scope.spawn(arachne::block)), arachne::block())),
    arachne::join(arachne::block, arachne::block),
    arachne::join(|| (), arachne::block),
    arachne::join(yield_now, arachne::block),
    arachne::run_blocking(arachne::block),
    arachne::Handle::current().block_on(std::future::pending::<()>()),
    arachne::on_cancel(|| (), arachne::block),
];

type IoCall = fn() -> io::Result<()>;

macro_rules! io_calls {
    ($($call:expr,)*) => {
        &[$((stringify!($call), || $call.map(drop)),)*]
    };
}

fn hang() -> Command {
    let mut command = Command::new("sleep");
    command.arg("60").stdout(Stdio::piped());
    command
}

/// The child of a `spawn` is its caller's to stop. This one ends when its input does.
fn with_child<T>(wait: fn(process::Child) -> io::Result<T>) -> io::Result<T> {
    let mut child =
        process::spawn(Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    let _input = child.stdin.take();
    wait(child)
}

fn until_full<T>(
    mut call: impl FnMut(&Path) -> io::Result<T>,
    listener: socket2::Type,
) -> io::Result<()> {
    let (folder, socket) =
        (tempfile::tempdir()?, socket2::Socket::new(socket2::Domain::UNIX, listener, None)?);
    let path = folder.path().join("socket");
    socket.bind(&socket2::SockAddr::unix(&path)?)?;
    let _ = socket.listen(0);
    loop {
        call(&path)?;
    }
}

fn connect_until_full() -> io::Result<Vec<TcpStream>> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    socket2::SockRef::from(&listener).listen(0)?;
    std::iter::repeat_with(|| TcpStream::connect(listener.local_addr()?)).collect()
}

/// So does each of these, but under a guard it fails.
pub const ENDLESS_IO: &[(&str, IoCall)] = io_calls![
    UnixStream::pair()?.0.read(&mut [0]),
    UnixStream::pair()?.0.peek(&mut [0]),
    UnixStream::pair()?.0.readable(),
    UnixStream::pair()?.0.write_all(&vec![0; 16 << 20]),
    UnixDatagram::pair()?.0.recv(&mut [0]),
    UdpSocket::bind("127.0.0.1:0")?.recv_from(&mut [0]),
    TcpListener::bind("127.0.0.1:0")?.accept(),
    connect_until_full(),
    until_full(|path| UnixStream::connect(path), socket2::Type::STREAM),
    until_full(|path| UnixDatagram::unbound()?.send_to(&[], path), socket2::Type::DGRAM),
    io::pipe().and_then(|(reader, _writer)| Waitable::new(reader)?.read(&mut [0])),
    Signals::new([Signal::User2])?.recv(),
    process::status(&mut hang()),
    process::output(&mut hang()),
    with_child(|mut child| child.wait()),
    with_child(|mut child| process::wait(&mut child)),
    with_child(process::Child::wait_with_output),
];

fn endless() -> impl Iterator<Item = (&'static str, Arc<dyn Fn() + Send + Sync>)> {
    let io = ENDLESS_IO.iter().map(|&(name, call)| (name, Arc::new(move || call().unwrap()) as _));
    ENDLESS.iter().map(|&(name, wait)| (name, Arc::new(wait) as _)).chain(io)
}

#[test]
fn every_wait_unwinds_before_or_after_it_has_begun() {
    for builder in [Builder::new(), Builder::new().independent()] {
        for runtime in [serial(), fixed(2)] {
            for ((name, wait), has_begun) in
                endless().flat_map(|it| [(it.clone(), false), (it, true)])
            {
                println!("{name}, {builder:?}");
                let (alive, dropped) = mpsc::channel::<()>();
                let thread = builder.clone().spawn_on(&runtime.handle(), move || {
                    let _alive = alive;
                    wait();
                });
                let thread = thread.unwrap();
                has_begun.then(|| thread::sleep(Duration::from_millis(2)));
                (0..2).for_each(|_| thread.cancel());
                assert!(is_cancellation(thread.join()), "{name}");
                assert_eq!(dropped.try_recv(), Err(mpsc::TryRecvError::Disconnected));
            }
        }
    }
}

#[test]
fn a_deadline_ends_every_wait() {
    let runtime = fixed(2);
    for (name, wait) in endless() {
        println!("{name}");
        let deadline = Instant::now() + Duration::from_millis(2);
        assert!(runtime.run(|| with_deadline(deadline, &*wait)).is_err(), "{name}");
        assert!(Instant::now() >= deadline, "{name}");
    }
}

#[test]
fn so_does_one_on_a_paused_clock() {
    // A busy thread stops that clock.
    for (name, wait) in endless().filter(|(name, _)| !name.starts_with("repeat")) {
        println!("{name}");
        arachne::entry::simulate(arachne::entry::builder(false), true, None, move || {
            sleep(PATIENCE);
            let deadline = arachne::time::now() + Duration::from_millis(20);
            assert!(
                with_deadline(deadline, &*wait).is_err() && arachne::time::now() >= deadline,
                "{name}"
            );
        });
    }
}

#[test]
fn a_paused_clock_does_not_jump_past_a_child() {
    arachne::entry::simulate(arachne::entry::builder(false), true, None, || {
        let run = || {
            (
                process::status(Command::new("sleep").arg("0.1")),
                process::output(Command::new("sleep").arg("0.1")),
            )
        };
        assert!(matches!(with_deadline(arachne::time::now() + PATIENCE, run), Ok((Ok(_), Ok(_)))));
    });
}

#[test]
fn a_child_that_was_started_for_the_call_is_killed_and_reaped() {
    let calls: [fn(&mut Command); 2] = [|it| _ = process::status(it), |it| _ = process::output(it)];
    for (call, script) in
        calls.into_iter().zip(["echo $$ >$0; exec sleep 60", "echo $$ >$0; sleep 60; :"])
    {
        let (file, runtime) = (tempfile::NamedTempFile::new().unwrap(), fixed(1));
        let (mut command, pid) = (Command::new("sh"), || std::fs::read_to_string(&file).unwrap());
        command.args(["-c", script]).arg(file.path());
        runtime.run(|| {
            scope(|scope| {
                let thread = scope.spawn(|| call(&mut command));
                repeat_until(|| pid().ends_with('\n'));
                thread.cancel();
                assert!(thread.join().unwrap_err().is_cancelled());
            });
        });
        assert!(!Path::new("/proc").join(pid().trim()).exists() && command.get_program() == "sh");
    }
}
