//! UDP and Unix datagrams.

use std::io::ErrorKind;
use std::time::Duration;

use arachne::net::{UdpSocket, UnixDatagram};
use arachne::wait;
use support::fixed;

#[test]
fn udp_keeps_boundaries_and_survives_a_timeout() {
    fixed(1).run(|| {
        let [first, second] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let (address, mut buffer) = (second.local_addr().unwrap(), [0; 16]);
        second.set_read_timeout(Some(Duration::from_millis(2))).unwrap();
        assert_eq!(second.recv(&mut buffer).unwrap_err().kind(), ErrorKind::WouldBlock);
        second.set_read_timeout(None).unwrap();
        arachne::scope(|scope| {
            scope.spawn(|| {
                first.send_to(b"warp", address).unwrap();
                first.connect(address).unwrap();
                wait(first.send_async(b"")).and_then(|_| first.send(b"weft!")).unwrap();
            });
            assert_eq!(second.peek_from(&mut buffer).unwrap(), (4, first.local_addr().unwrap()));
            assert_eq!(wait(second.recv_from_async(&mut buffer)).unwrap().0, 4);
            assert_eq!([(); 2].map(|()| second.recv(&mut buffer).unwrap()), [0, 5]);
        });
        assert_eq!(&buffer[..5], b"weft!");
    });
}

#[test]
fn a_unix_sender_waits_for_room_whether_or_not_it_is_connected() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    fixed(1).run(|| {
        let receiver = UnixDatagram::bind(&path).unwrap();
        let [loose, connected] = [(); 2].map(|()| UnixDatagram::unbound().unwrap());
        connected.connect(&path).unwrap();
        arachne::scope(|scope| {
            scope.spawn(|| (0..1000).for_each(|_| _ = loose.send_to(&[1], &path).unwrap()));
            scope.spawn(|| (0..1000).for_each(|_| _ = connected.send(&[2, 2]).unwrap()));
            let total: usize = (0..2000).map(|_| receiver.recv(&mut [0; 4]).unwrap()).sum();
            assert_eq!(total, 3000);
        });
    });
}

#[test]
fn a_shutdown_ends_a_blocked_receive() {
    fixed(1).run(|| {
        let (socket, _peer) = UnixDatagram::pair().unwrap();
        arachne::scope(|scope| {
            scope.spawn(|| socket.shutdown(std::net::Shutdown::Read).unwrap());
            assert_eq!(socket.recv(&mut [0]).unwrap(), 0);
            assert!(socket.recv_from(&mut [0]).unwrap().1.is_unnamed());
        });
    });
}
