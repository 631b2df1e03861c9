//! Pieces that pass bytes over loopback and Unix sockets.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::ops::ControlFlow;
use std::sync::Arc;

use arachne::net::{TcpListener, TcpStream, UdpSocket, UnixStream, thread_per_request};
use arachne::{task, time};
use fastrand::Rng;

use crate::pieces::{Work, moment};
use crate::shared::Shared;

fn noise(random: &mut Rng, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; random.usize(1..most)];
    random.fill(&mut bytes);
    bytes
}

/// Reads that time out or are dropped lose nothing.
pub fn stream(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let most = if random.u8(..16) == 0 { 500_000 } else { 2000 };
    let ((near, far), sent) = (UnixStream::pair().unwrap(), noise(random, most));
    let expected = sent.clone();
    task::spawn(async move { far.write_all_async(&sent).await.unwrap() });
    let (mut received, mut buffer) = (Vec::<u8>::new(), vec![0; random.usize(100..20_000)]);
    loop {
        let limit = moment(random).max(std::time::Duration::from_micros(1));
        let read = if random.bool() {
            near.set_read_timeout(Some(limit)).and_then(|()| (&near).read(&mut buffer))
        } else {
            let read = arachne::wait(time::timeout(limit, near.read_async(&mut buffer)));
            read.unwrap_or(Err(ErrorKind::WouldBlock.into()))
        };
        match read {
            Ok(0) => break,
            Ok(count) => received.extend(&buffer[..count]),
            Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
        }
    }
    assert!(received == expected);
    work();
}

pub fn requests(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    // Closed connections tie up their ports for a minute, so they are spread over many addresses.
    let host = std::net::Ipv4Addr::new(127, 0, random.u8(..), random.u8(1..255));
    let listener = TcpListener::bind((host, 0)).unwrap();
    let (address, is_per_request) = (listener.local_addr().unwrap(), random.bool());
    arachne::spawn(move || {
        let (stream, _) = listener.accept().unwrap();
        if is_per_request {
            drop(thread_per_request(stream, |connection| {
                let mut buffer = [0; 512];
                let count = connection.read(&mut buffer)?;
                connection.write_all(&buffer[..count]).map(ControlFlow::Continue)
            }));
        } else {
            io::copy(&mut &stream, &mut &stream).unwrap();
        }
    });
    let mut client = TcpStream::connect(address).unwrap();
    for _ in 0..random.u8(..4) {
        let request = noise(random, 500);
        let mut reply = vec![0; request.len()];
        client.write_all(&request).and_then(|()| client.read_exact(&mut reply)).unwrap();
        assert_eq!(reply, request);
    }
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    work();
}

pub fn datagram(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let (socket, sent) = (UdpSocket::bind("127.0.0.1:0").unwrap(), noise(random, 1000));
    socket.connect(socket.local_addr().unwrap()).unwrap();
    arachne::scope(|scope| {
        scope.spawn(|| socket.send(&sent).unwrap());
        let mut buffer = [0; 1000];
        let count = socket.recv(&mut buffer).unwrap();
        assert_eq!(buffer[..count], sent);
    });
    work();
}
