use std::io::{self, SeekFrom};
use std::process::{Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use futures::StreamExt;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use super::runtime::fs::File;
use super::runtime::net::TcpListener;
use super::{Log, poll_once};

fn bytes(random: &mut Rng, most: usize) -> Vec<u8> {
    (0..random.usize(1..most)).map(|_| random.alphabetic() as u8).collect()
}

fn kind<T>(result: io::Result<T>) -> Result<T, io::ErrorKind> {
    result.map_err(|error| error.kind())
}

pub(crate) async fn sockets(random: &mut Rng, log: &mut Log) {
    let listener = pick!(TcpListener::bind("127.0.0.1:0"), TcpListener::bind_async("127.0.0.1:0"))
        .await
        .unwrap();
    let accept = || pick!(listener.accept(), listener.accept_async());
    log.add("early", poll_once(accept()).is_some());
    let mut peer = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (mut reader, mut writer) = accept().await.unwrap().0.into_split();
    let (mut sent, mut received, mut buffer) = (Vec::new(), Vec::new(), [0; 64]);
    for _ in 0..random.u8(..12) {
        let bytes = bytes(random, 40);
        // A read or a write that is dropped has done either all that it reports, or nothing.
        if let Some(count) = poll_once(reader.read(&mut buffer)) {
            received.extend(&buffer[..count.unwrap()]);
        }
        let count = poll_once(writer.write(&bytes)).map_or(0, Result::unwrap);
        writer.write_all(&bytes[count..]).await.unwrap();
        io::Read::read_exact(&mut peer, &mut buffer[..bytes.len()]).unwrap();
        io::Write::write_all(&mut peer, &buffer[..bytes.len()]).unwrap();
        sent.extend(bytes);
    }
    match random.u8(..4) {
        0 => drop(writer),
        1 => log.add("shut", (kind(writer.shutdown().await), kind(writer.write(b"!").await))),
        2 => (writer.forget(), peer.shutdown(std::net::Shutdown::Both).unwrap()).1,
        _ => {
            let mut whole = reader.reunite(writer).ok().unwrap();
            log.add("shut", kind(pick!(whole.shutdown(), whole.shutdown_async()).await));
            log.add("again", kind(AsyncWriteExt::shutdown(&mut whole).await));
            (reader, _) = whole.into_split();
        }
    }
    log.add("the peer reads", kind(io::Read::read(&mut peer, &mut buffer)));
    drop(peer);
    log.add("end", kind(reader.read_to_end(&mut received).await).map(|_| received == sent));
    // A listener that is dropped may live on in another test's child, until that executes its program.
    let deaf = tokio::net::TcpSocket::new_v4().unwrap();
    deaf.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = deaf.local_addr().unwrap();
    use super::runtime::net::TcpStream;
    log.add(
        "closed",
        kind(pick!(TcpStream::connect(address), TcpStream::connect_async(address)).await).err(),
    );
}

pub(crate) async fn files(random: &mut Rng, log: &mut Log) {
    let named = tempfile::NamedTempFile::new().unwrap();
    let mut file = File::from(named.reopen().unwrap());
    for _ in 0..25 {
        let (bytes, mut buffer) = (bytes(random, 30), [0; 20]);
        match random.u8(..6) {
            0 => file.write_all(&bytes).await.unwrap(),
            1 => {
                let count = poll_once(file.write(&bytes)).map_or(0, Result::unwrap);
                file.write_all(b"|").await.unwrap();
                log.add("is whole or absent", [0, bytes.len()].contains(&count));
                // Both logs go on from the same bytes, whichever it was.
                file.seek(SeekFrom::Current(-1 - count as i64)).await.unwrap();
                file.write_all(&[&bytes[..], b"|"].concat()).await.unwrap();
            }
            2 => {
                let taken = poll_once(file.read(&mut buffer)).map_or(0, Result::unwrap);
                let mut rest = buffer[..taken].to_vec();
                (&mut file).take(20 - taken as u64).read_to_end(&mut rest).await.unwrap();
                log.add("read", String::from_utf8(rest));
            }
            3 => log.add(
                "seek",
                kind(file.seek(SeekFrom::End(-random.i64(..60).rem_euclid(60))).await),
            ),
            4 => log.add("position", kind(file.stream_position().await)),
            _ => {
                // The oldest tokio's `metadata` does not wait for a write.
                file.flush().await.unwrap();
                let metadata = pick!(file.metadata(), file.metadata_async()).await;
                log.add("length", metadata.unwrap().len());
            }
        }
    }
    if random.bool() {
        file.flush().await.unwrap()
    } else {
        file.shutdown().await.unwrap()
    }
    log.add("contents", std::fs::read_to_string(&named).unwrap());
    let path = named.path().to_owned();
    drop(named);
    log.add("missing", kind(pick!(File::open(&path), File::open_async(&path)).await).err());
}

pub(crate) async fn folders(random: &mut Rng, log: &mut Log) {
    let (folder, count) = (tempfile::tempdir().unwrap(), [0, 256, 257, 700][random.usize(..4)]);
    (0..count).for_each(|name| std::fs::write(folder.path().join(name.to_string()), "").unwrap());
    let open = |path| pick!(tokio::fs::read_dir(path), arachne::fs::ReadDir::open_async(path));
    let (mut entries, mut names) = (open(folder.path().to_owned()).await.unwrap(), Vec::new());
    while let Some(entry) = match poll_once(entries.next_entry()) {
        Some(next) => next.unwrap(),
        None => entries.next_entry().await.unwrap(),
    } {
        names.push(entry.file_name());
    }
    names.sort();
    log.add("names", (names, entries.next_entry().await.unwrap().is_none()));
    log.add("missing", kind(open(folder.path().join("none")).await).err());
}

pub(crate) async fn children(random: &mut Rng, log: &mut Log) {
    let mut command = Command::new("sh");
    command.args(["-c", "sort; exit 3"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = pick!(
        tokio::process::Command::from(command).spawn(),
        arachne::process::Child::spawn_async(command).await
    )
    .unwrap();
    let mut input = pick!(child.stdin.take(), child.take_stdin()).unwrap();
    let mut output = pick!(child.stdout.take(), child.take_stdout()).unwrap();
    input.write_all(&[bytes(random, 9), bytes(random, 9)].join(&b'\n')).await.unwrap();
    log.add(
        "early",
        (
            poll_once(pick!(child.wait(), child.wait_async())).is_some(),
            poll_once(output.read_u8()).is_some(),
        ),
    );
    log.add("shut", kind(input.shutdown().await));
    // tokio's pipe stays open until it is dropped.
    let _input = pick!(false, random.bool()).then_some(input);
    let mut text = String::new();
    output.read_to_string(&mut text).await.unwrap();
    for _ in 0..2 {
        log.add("ended", (&text, pick!(child.wait(), child.wait_async()).await.unwrap().code()));
    }
}

#[allow(deprecated, reason = "the oldest tokio has only `AsyncFd::new`")]
pub(crate) async fn descriptors(random: &mut Rng, log: &mut Log) {
    let (own, mut peer) = std::os::unix::net::UnixStream::pair().unwrap();
    own.set_nonblocking(true).unwrap();
    let own = pick!(tokio::io::unix::AsyncFd::new(own), arachne::io::Waitable::new(own)).unwrap();
    let read_one = |mut it: &std::os::unix::net::UnixStream| {
        let mut byte = [0];
        io::Read::read(&mut it, &mut byte).map(|count| (count, byte))
    };
    let read = || {
        pick!(own.async_io(tokio::io::Interest::READABLE, read_one), own.read_with_async(read_one))
    };
    for _ in 0..random.u8(..5) {
        log.add("early", poll_once(read()).is_some());
        let bytes = bytes(random, 4);
        io::Write::write_all(&mut peer, &bytes).unwrap();
        for _ in bytes {
            log.add("read", kind(read().await));
        }
    }
    if random.bool() {
        drop(peer)
    } else {
        peer.shutdown(std::net::Shutdown::Write).unwrap()
    }
    log.add("end", (kind(read().await), kind(read().await)));
}

pub(crate) async fn streams(random: &mut Rng, log: &mut Log) {
    let (sender, receiver) =
        pick!(tokio::sync::mpsc::unbounded_channel(), arachne::sync::channel::unbounded());
    let mut messages = pick!(
        tokio_stream::wrappers::UnboundedReceiverStream::new(receiver),
        receiver.into_stream()
    );
    for step in 0..20 {
        if random.bool() {
            sender.send(step).unwrap()
        } else {
            log.add("next", poll_once(messages.next()))
        }
    }
    drop(sender);
    log.add("rest", messages.collect::<Vec<_>>().await);

    let (ticks, period) =
        (super::runtime::time::interval(Duration::from_millis(1)), Duration::from_millis(1));
    let mut ticks = pick!(tokio_stream::wrappers::IntervalStream::new(ticks), ticks.into_stream());
    let first = ticks.next().await.unwrap();
    let second = match poll_once(ticks.next()) {
        Some(tick) => tick,
        None => ticks.next().await,
    };
    log.add("one period", second.unwrap() - first == period);

    let listener = pick!(TcpListener::bind("127.0.0.1:0"), TcpListener::bind_async("127.0.0.1:0"))
        .await
        .unwrap();
    let address = listener.local_addr().unwrap();
    let mut connections =
        pick!(tokio_stream::wrappers::TcpListenerStream::new(listener), listener.into_stream());
    log.add("early", poll_once(connections.next()).is_some());
    let peer = std::net::TcpStream::connect(address).unwrap();
    log.add(
        "is the peer",
        connections.next().await.unwrap().unwrap().peer_addr().unwrap()
            == peer.local_addr().unwrap(),
    );
}
