//! TCP and Unix streams, used as std's are.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::sync::Arc;
use std::time::Duration;

use arachne::net::{self, TcpListener, TcpStream, UnixListener, UnixStream};
use arachne::{task, wait};
use support::{fixed, message, serial};

use crate::{listener, noise, pair};

const BULK: usize = 8 << 20;

#[test]
fn one_reader_and_one_writer_share_a_socket_from_threads_tasks_and_os_threads() {
    let (runtime, sent) = (fixed(2), Arc::new(noise(1, BULK)));
    for (writer_kind, reader_kind) in (0..3).flat_map(|first| (0..3).map(move |it| (first, it))) {
        let (client, server) = pair();
        runtime.spawn(move || io::copy(&mut &server, &mut &server).unwrap());
        let (client, bytes) = (Arc::new(client), Arc::clone(&sent));
        let writer = Arc::clone(&client);
        let write = async move {
            writer.write_all_async(&bytes).await.unwrap();
            writer.shutdown(Shutdown::Write).unwrap();
            Vec::new()
        };
        let read = async move {
            let mut received = Vec::new();
            client.read_to_end_async(&mut received).await.map(|_| received).unwrap()
        };
        let run = |kind, future: futures::future::BoxFuture<'static, Vec<u8>>| match kind {
            0 => runtime.spawn(|| wait(future)).join().unwrap(),
            1 => wait(runtime.spawn_task(future)).unwrap(),
            _ => futures::executor::block_on(future),
        };
        std::thread::scope(|scope| {
            scope.spawn(|| run(writer_kind, Box::pin(write)));
            assert!(run(reader_kind, Box::pin(read)) == *sent, "{writer_kind} to {reader_kind}");
        });
    }
}

#[test]
fn a_blocked_read_holds_up_no_neighbour() {
    serial().run(|| {
        let (mut client, mut server) = pair();
        let reader = arachne::spawn(move || io::read_to_string(&mut server).unwrap());
        arachne::yield_now();
        client.write_all(b"silk").unwrap();
        drop(client);
        assert_eq!(reader.join().unwrap(), "silk");
    });
}

#[test]
fn vectored_calls_and_peek_work_past_the_kernels_limit_on_slices() {
    fixed(1).run(|| {
        let ((mut client, mut server), sent) = (pair(), noise(2, 2000));
        let slices: Vec<_> = sent.chunks(1).map(IoSlice::new).collect();
        assert_eq!(client.write_vectored(&slices).unwrap(), 1024);
        assert_eq!(wait(client.write_vectored_async(&slices[1024..])).unwrap(), 976);
        let mut received = vec![0; 2000];
        while server.peek(&mut received).unwrap() < 2000 {}
        received.fill(0);
        let mut buffers: Vec<_> = received.chunks_mut(1).map(IoSliceMut::new).collect();
        assert_eq!(server.read_vectored(&mut buffers).unwrap(), 1024);
        assert_eq!(wait(server.read_vectored_async(&mut buffers[1024..])).unwrap(), 976);
        assert_eq!((received, server.read(&mut []).unwrap()), (sent, 0));
    });
}

#[test]
fn names_ipv6_and_lists_of_addresses_work() {
    fixed(1).run(|| {
        let listener = listener();
        let open = listener.local_addr().unwrap();
        // Bound but not listening, so that nobody else can have the port.
        let closed =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        closed.bind(&std::net::SocketAddr::new(open.ip(), 0).into()).unwrap();
        let closed = closed.local_addr().unwrap().as_socket().unwrap();
        assert_eq!(TcpStream::connect(closed).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        for stream in [
            TcpStream::connect(&[closed, open][..]),
            TcpStream::connect(("localhost", open.port())),
            wait(TcpStream::connect_async(format!("localhost:{}", open.port()))),
            TcpStream::connect_timeout(&open, support::PATIENCE),
        ] {
            assert_eq!(stream.unwrap().peer_addr().unwrap(), open);
        }
        assert!(net::lookup_host("localhost:80").unwrap().all(|it| it.ip().is_loopback()));
        assert!(TcpStream::connect("no port").unwrap_err().to_string().contains("no port"));
        if std::net::TcpListener::bind("[::1]:0").is_ok() {
            let listener = TcpListener::bind("[::1]:0").unwrap();
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            assert_eq!(listener.accept().unwrap().1, client.local_addr().unwrap());
        }
    });
}

#[test]
fn listeners_share_a_port_only_if_asked() {
    let first = TcpListener::bind_reuse_port("127.0.0.1:0").unwrap();
    let address = first.local_addr().unwrap();
    assert_eq!(TcpListener::bind(address).unwrap_err().kind(), ErrorKind::AddrInUse);
    assert_eq!(TcpListener::bind_reuse_port(address).unwrap().local_addr().unwrap(), address);
}

#[test]
fn many_threads_accept_from_one_listener() {
    let (runtime, listener) = (fixed(3), listener());
    runtime.run(|| {
        arachne::scope(|scope| {
            for _ in 0..20 {
                scope.spawn(|| listener.incoming().next().unwrap().unwrap().write_all(b"x"));
            }
            for _ in 0..20 {
                let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                assert_eq!(io::read_to_string(client).unwrap(), "x");
            }
        });
    });
}

#[test]
fn conversions_keep_timeouts_and_mode_and_clones_share_them() {
    fixed(1).run(|| {
        let ((mut client, server), limit) = (pair(), Some(Duration::from_secs(40)));
        server.try_clone().unwrap().set_read_timeout(limit).unwrap();
        assert_eq!(
            server.set_read_timeout(Some(Duration::ZERO)).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        let plain = std::net::TcpStream::try_from(server).unwrap();
        assert_eq!((plain.read_timeout().unwrap(), plain.write_timeout().unwrap()), (limit, None));
        assert!(!socket2::SockRef::from(&plain).nonblocking().unwrap());

        let mut server = TcpStream::from_std(plain).unwrap();
        assert_eq!(server.read_timeout().unwrap(), limit);
        server.set_nonblocking(true).unwrap();
        assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        client.write_all(b"x").unwrap();
        wait(server.readable_async()).unwrap();
        assert_eq!(wait(task::spawn(async move { server.read(&mut [0]) })).unwrap().unwrap(), 1);
    });
}

#[test]
fn a_blocking_call_in_a_task_panics_even_when_it_would_not_wait() {
    let (mut client, _server) = pair();
    let task = fixed(1).block_on(async { task::spawn(async move { client.write(b"x") }).await });
    assert!(message(&*task.unwrap_err().into_panic()).contains("write_async"));
}

#[test]
fn unix_streams_work_by_path_and_by_abstract_name_and_wait_for_a_full_queue() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let hidden =
        std::os::unix::net::SocketAddr::from_abstract_name(path.to_str().unwrap()).unwrap();
    fixed(1).run(|| {
        let _hidden = UnixListener::bind_addr(&hidden).unwrap();
        UnixStream::connect_addr(&hidden).unwrap();
        let listener = UnixListener::bind(&path).unwrap();
        socket2::SockRef::from(&listener).listen(1).unwrap();
        arachne::scope(|scope| {
            for _ in 0..10 {
                scope.spawn(|| UnixStream::connect(&path).unwrap().write_all(b"x").unwrap());
            }
            let texts =
                listener.incoming().take(10).map(|it| io::read_to_string(it.unwrap()).unwrap());
            assert_eq!(texts.collect::<String>(), "x".repeat(10));
        });
    });
}

#[test]
fn a_lingering_socket_is_dropped_at_once_and_still_delivers_everything() {
    let (sender, mut receiver) = pair();
    socket2::SockRef::from(&sender).set_linger(Some(std::time::Duration::from_secs(3600))).unwrap();
    sender.set_nonblocking(true).unwrap();
    let sent: usize = std::iter::from_fn(|| (&sender).write(&[0; 1 << 16]).ok()).sum();
    fixed(1).run(|| drop(sender));
    assert_eq!(receiver.read_to_end(&mut Vec::new()).unwrap(), sent);
}
