//! Sockets while workers get stuck, lose their cores and stop.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arachne::net::TcpStream;
use arachne::{Builder, task, wait};
use support::process;
use support::random_policy::RandomPolicy;
use support::{child, cores, fixed, hold_until, serial, spin_for};

use crate::{listener, noise, pair};

#[test]
fn the_plain_accept_loop_uses_every_core_for_connections_that_came_at_idle() {
    let (runtime, listener) = (cores(0, 3).build().unwrap(), listener());
    let (address, busy) = (listener.local_addr().unwrap(), Arc::new(Mutex::new(HashSet::new())));
    let seen = Arc::clone(&busy);
    runtime.spawn(move || {
        for stream in listener.incoming().take(12) {
            let (mut stream, seen) = (stream.unwrap(), Arc::clone(&seen));
            arachne::spawn(move || {
                while stream.write_all(b"?").and_then(|()| stream.read_exact(&mut [0])).is_ok() {
                    spin_for(Duration::from_micros(500));
                    seen.lock().unwrap().extend(arachne::current_core());
                }
            });
        }
    });
    let connect = |_| {
        let mut client = std::net::TcpStream::connect(address).unwrap();
        client.read_exact(&mut [0]).unwrap();
        hold_until("it is idle", || runtime.metrics().cores() == 0);
        client
    };
    let clients: Vec<_> = (0..12).map(connect).collect();
    hold_until("three cores are serving", || {
        clients.iter().for_each(|mut client| client.write_all(&[0; 10]).unwrap());
        clients.iter().for_each(|mut client| client.read_exact(&mut [0; 10]).unwrap());
        busy.lock().unwrap().len() == 3
    });
}

#[test]
fn a_stuck_workers_sockets_are_served_by_the_others() {
    let (runtime, (mut client, server)) = (fixed(2), pair());
    let [is_stuck, was_served] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let (stuck, served) = (Arc::clone(&is_stuck), Arc::clone(&was_served));
    runtime.spawn_task(async move {
        let mut byte = [0];
        let mut read = Box::pin(server.read_async(&mut byte));
        assert!(futures::poll!(&mut read).is_pending());
        // It holds the worker that watches the socket.
        let (here, until) = (arachne::current_core().unwrap(), Arc::clone(&served));
        let mut cores = (0..2).map(|index| Builder::new().on_core(index));
        let spin = move || {
            if arachne::current_core() == Some(here) {
                stuck.store(true, SeqCst);
                hold_until("the socket is served", || until.load(SeqCst));
            }
        };
        assert!(cores.all(|core| core.spawn(spin.clone()).is_ok()));
        served.store(read.await.is_ok(), SeqCst);
    });
    hold_until("the worker is stuck", || is_stuck.load(SeqCst));
    client.write_all(b"x").unwrap();
    hold_until("the socket is served", || was_served.load(SeqCst));
}

#[test]
fn a_worker_that_is_always_busy_still_hears_its_sockets() {
    for class in [arachne::Class::NORMAL, arachne::Class::BACKGROUND] {
        let ((mut client, mut server), done) = (pair(), AtomicBool::new(false));
        serial().run(|| {
            arachne::scope(|scope| {
                let spin = || {
                    client.write_all(b"x").unwrap();
                    while !done.load(SeqCst) {
                        arachne::yield_now();
                    }
                };
                Builder::new().class(class).spawn_scoped(scope, spin).unwrap();
                done.store(server.read(&mut [0]).unwrap() == 1, SeqCst);
            });
        });
    }
}

#[test]
fn a_wait_outlives_the_runtime_that_watched_it() {
    let (mut client, server) = pair();
    let (runtime, mut byte) = (fixed(1), [0]);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| (&server).read(&mut byte).unwrap());
        for _ in 0..20 {
            // This takes the registration from the reader, if that is waiting yet.
            let brief = Duration::from_micros(200);
            assert!(
                runtime
                    .run(|| wait(arachne::time::timeout(brief, server.readable_async())))
                    .is_err()
            );
        }
        drop(runtime);
        client.write_all(b"x").unwrap();
        assert_eq!(reader.join().unwrap(), 1);
    });
}

#[test]
fn every_byte_arrives_while_cores_come_and_go() {
    let runtime = cores(0, 4).policy(RandomPolicy::new(8)).build().unwrap();
    let converse = |seed: u64| {
        let ((client, server), sent) = (pair(), noise(seed, 20_000));
        match seed % 3 {
            0 => _ = arachne::spawn(move || io::copy(&mut &server, &mut &server)),
            1 => {
                // SAFETY: the thread holds only a socket and a buffer, and uses no thread-local.
                let movable = unsafe { Builder::new().light().movable() };
                movable.spawn(move || io::copy(&mut &server, &mut &server)).unwrap();
            }
            _ => _ = task::spawn(echo(server)),
        }
        task::spawn(async move {
            for piece in sent.chunks(50) {
                let mut reply = [0; 50];
                client.write_all_async(piece).await.unwrap();
                client.read_exact_async(&mut reply).await.unwrap();
                assert_eq!(reply, piece);
            }
        })
    };
    runtime.run(|| {
        let clients: Vec<_> = (0..24).map(converse).collect();
        clients.into_iter().for_each(|client| wait(client).unwrap());
    });
    assert!(runtime.metrics().cores_released() > 0);
}

async fn echo(stream: TcpStream) -> io::Result<()> {
    let mut buffer = [0; 64];
    while let count @ 1.. = stream.read_async(&mut buffer).await? {
        stream.write_all_async(&buffer[..count]).await?;
    }
    Ok(())
}

#[test]
fn awaited_sockets_wake_nobody_and_leave_no_descriptor_behind() {
    child::isolated(&[], || {
        let before = process::descriptors();
        let runtime = cores(0, 2).build().unwrap();
        let connect = |_| Some(pair()).map(|(client, server)| (client, task::spawn(echo(server))));
        let clients: Vec<_> = runtime.run(|| (0..50).flat_map(connect).collect());
        hold_until("nothing wakes", || {
            let sleeps = process::arachne_sleeps();
            std::thread::sleep(Duration::from_millis(200));
            process::arachne_sleeps() == sleeps
        });
        drop((runtime, clients));
        assert_eq!(process::descriptors(), before);
    });
}
