//! A thread for each request.

use std::collections::HashSet;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::ops::ControlFlow::{Break, Continue};
use std::time::Duration;

use arachne::net::thread_per_request;
use arachne::wait;
use support::{fixed, hold_until, message};

use crate::{noise, pair};

#[test]
fn each_request_has_a_fresh_thread_and_an_idle_connection_has_none() {
    let runtime = fixed(2);
    let ((mut client, stream), mut threads) = (pair(), HashSet::new());
    let serving = runtime.handle().enter(|| {
        thread_per_request(stream, move |connection| {
            assert!(threads.insert(arachne::current().id()));
            let mut line = String::new();
            connection.read_line(&mut line)?;
            write!(connection, "{}:{line}", threads.len()).map(Continue)
        })
    });
    // Two requests in one segment, and then one in two.
    let mut reply = [0; 13];
    client.write_all(b"a\nb\nc").unwrap();
    client.read_exact(&mut reply[..8]).unwrap();
    client.write_all(b"d\n").and_then(|()| client.read_exact(&mut reply[8..])).unwrap();
    assert_eq!(&reply, b"1:a\n2:b\n3:cd\n");
    hold_until("only its task is left", || runtime.metrics().finished() == 3);
    assert_eq!(runtime.metrics().spawned(), 4);
    client.shutdown(Shutdown::Write).unwrap();
    wait(serving).unwrap().unwrap();
}

#[test]
fn large_requests_and_replies_pass_whole_in_pieces_of_any_size() {
    fixed(2).run(|| {
        let ((client, stream), sent) = (pair(), noise(7, 4 << 20));
        let (mut random, mut piece) = (fastrand::Rng::with_seed(7), vec![0; 100_000]);
        thread_per_request(stream, move |connection| {
            for _ in 0..3 {
                let most = [10, 9000, 100_000][random.usize(..3)];
                let count = connection.read(&mut piece[..random.usize(1..most)])?;
                connection.write_all(&piece[..count])?;
            }
            Ok(Continue(()))
        });
        arachne::scope(|scope| {
            scope.spawn(|| {
                (&client).write_all(&sent).and_then(|()| client.shutdown(Shutdown::Write))
            });
            let mut received = Vec::new();
            (&client).read_to_end(&mut received).unwrap();
            assert!(received == sent);
        });
    });
}

#[test]
fn each_way_to_end_closes_the_connection_and_gives_its_reason() {
    fixed(1).run(|| {
        let end = |request: &[u8]| {
            let (mut client, stream) = pair();
            stream
                .set_read_timeout(request.is_empty().then_some(Duration::from_millis(2)))
                .unwrap();
            let serving = thread_per_request(stream, |connection| {
                let kind = connection.buffer()[0];
                connection.consume(usize::from(kind != b'n'));
                connection.write_all(b"bye")?;
                match kind {
                    b'e' => Err(ErrorKind::InvalidData.into()),
                    b'p' => panic!("frayed"),
                    b'b' => Ok(Break(())),
                    _ => Ok(Continue(())),
                }
            });
            client.write_all(request).unwrap();
            let reason = wait(serving).map(|ended| ended.map_err(|error| error.kind()));
            (io::read_to_string(client).unwrap(), reason.map_err(|it| message(&*it.into_panic())))
        };
        assert_eq!(end(b"b"), ("bye".into(), Ok(Ok(()))));
        assert_eq!(end(b"e"), ("bye".into(), Ok(Err(ErrorKind::InvalidData))));
        assert_eq!(end(b"n"), ("bye".into(), Ok(Err(ErrorKind::InvalidInput))));
        assert_eq!(end(b""), ("".into(), Ok(Err(ErrorKind::TimedOut))));
        assert_eq!(end(b"p"), ("".into(), Err("frayed".into())));
    });
}

#[test]
fn a_drain_closes_idle_connections_and_answers_what_has_arrived() {
    use std::io::{BufRead, Write};
    support::fixed(2).run(|| {
        let drain = arachne::net::Drain::new();
        let connect = |sent: &str| {
            let (mut client, stream) = arachne::net::UnixStream::pair().unwrap();
            drain.thread_per_request(stream, |connection| {
                connection.skip_until(b'\n')?;
                arachne::sleep(std::time::Duration::from_millis(5));
                connection.write_all(b"!").map(std::ops::ControlFlow::Continue)
            });
            client.write_all(sent.as_bytes()).unwrap();
            client
        };
        let clients = ["", "a\n", "a\nb\nc\n"].map(connect);
        drain.finish();
        clients.iter().for_each(|client| client.set_nonblocking(true).unwrap());
        assert_eq!(clients.map(|it| std::io::read_to_string(it).unwrap()), ["", "!", "!!!"]);
    });
}
