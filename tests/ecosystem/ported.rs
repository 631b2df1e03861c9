//! The traits and types that code from tokio reaches for, where they need a feature.

use std::io::SeekFrom;
use std::process::{Command, Stdio};
use std::time::Duration;

use arachne::fs::File;
use arachne::net::{TcpListener, TcpStream};
use arachne::process::Child;
use arachne::{task, time};
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader};

#[arachne::test(tokio = false)]
async fn a_listeners_stream_gives_connections_whose_halves_shut_down() {
    let listener = TcpListener::bind_async("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let echo = task::spawn(listener.into_stream().take(2).for_each(async |stream| {
        let (mut reader, mut writer) = stream.unwrap().into_split();
        tokio::io::copy(&mut reader, &mut writer).await.unwrap();
    }));
    let mut whole = TcpStream::connect_async(address).await.unwrap();
    let (mut reader, mut writer) = TcpStream::connect_async(address).await.unwrap().into_split();
    let mut text = String::new();
    whole.write_all(b"silk ").await.unwrap();
    whole.shutdown_async().await.unwrap();
    whole.read_to_string(&mut text).await.unwrap();
    writer.write_all(b"web").await.unwrap();
    writer.shutdown().await.unwrap();
    reader.read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "silk web");
    let (_, other) = whole.into_split();
    let (reader, _) = reader.reunite(other).unwrap_err();
    assert_eq!(reader.reunite(writer).unwrap().local_addr().unwrap().ip(), address.ip());
    echo.await.unwrap();
}

#[arachne::test(start_paused = true)]
async fn receivers_and_intervals_are_streams() {
    let (sender, receiver) = arachne::sync::channel::bounded(1);
    let (start, second) = (time::now(), Duration::from_secs(1));
    let mut ticks = time::interval(second).into_stream().take(3);
    task::spawn(async move {
        while let Some(tick) = ticks.next().await {
            sender.send_async((tick - start).as_secs()).await.unwrap();
        }
    });
    let mut messages = receiver.into_stream();
    assert!(messages.next().now_or_never().is_none());
    assert_eq!(messages.by_ref().collect::<Vec<_>>().await, [0, 1, 2]);
    assert_eq!(messages.next().await, None);
}

#[arachne::test(tokio = false)]
async fn a_file_has_both_families_of_traits_and_loses_nothing_to_a_dropped_read() {
    let bytes: Vec<u8> = (0..3_000_000_u32).map(|it| it as u8 % 251).collect();
    let mut file = File::from(tempfile::tempfile().unwrap());
    file.write_all(&bytes).await.unwrap();
    assert_eq!(file.metadata_async().await.unwrap().len(), 3_000_000);
    assert_eq!(file.seek(SeekFrom::Start(1)).await.unwrap(), 1);

    let taken = file.read(&mut [0; 100]).now_or_never().map_or(0, Result::unwrap);
    assert_eq!(file.read_u8().await.unwrap(), bytes[1 + taken]);
    let taken = taken + file.read(&mut [0; 100]).now_or_never().map_or(0, Result::unwrap);
    let position = futures::AsyncSeekExt::seek(&mut file, SeekFrom::Current(0)).await.unwrap();
    assert_eq!(position as usize, 2 + taken);
    futures::AsyncWriteExt::write_all(&mut file, &bytes[2 + taken..][..10]).await.unwrap();
    let mut rest = Vec::new();
    futures::AsyncReadExt::read_to_end(&mut file, &mut rest).await.unwrap();
    assert!(rest == bytes[12 + taken..]);

    let mut full = File::create_async("/dev/full").await.unwrap();
    assert_eq!(full.write_all(b"x").await.unwrap_err().kind(), std::io::ErrorKind::StorageFull);
}

#[arachne::test(tokio = false)]
async fn a_write_is_made_once_whoever_sees_it_end() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (mut reader, mut writer) = tokio::io::split(File::from(file.reopen().unwrap()));
    let reading = task::spawn(async move { while reader.read(&mut [0]).await.is_ok() {} });
    for byte in 0..200 {
        if writer.write(&[byte]).now_or_never().is_none() {
            writer.flush().await.unwrap();
            writer.write_all(&[byte]).await.unwrap();
        }
    }
    reading.abort();
    assert_eq!(std::fs::read(file).unwrap(), Vec::from_iter(0..200));
}

#[arachne::test(tokio = false)]
async fn a_write_to_a_full_pipe_waits_and_one_that_is_dropped_writes_nothing() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let read_only = std::os::fd::OwnedFd::from(reader.try_clone().unwrap());
    assert!(File::from(std::fs::File::from(read_only)).write(b"!").await.is_err());
    let (mut file, mut acknowledged) =
        (File::from(std::fs::File::from(std::os::fd::OwnedFd::from(writer))), 0);
    while let Some(count) = file.write(&[1; 5000]).now_or_never() {
        acknowledged += count.unwrap();
    }
    let reading = std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
    file.write_all(&[2; 100_000]).await.unwrap();
    drop(file);
    assert_eq!(reading.join().unwrap().unwrap() as usize, acknowledged + 100_000);
}

#[arachne::test(tokio = false)]
async fn a_folder_is_a_stream() {
    let folder = tempfile::tempdir().unwrap();
    (0..600).for_each(|name| std::fs::write(folder.path().join(name.to_string()), "").unwrap());
    assert_eq!(
        arachne::fs::ReadDir::open_async(&folder).await.unwrap().into_stream().count().await,
        600
    );
}

#[arachne::test(tokio = false)]
async fn a_childs_pipes_have_the_traits() {
    let mut command = Command::new("cat");
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = Child::spawn_async(command).await.unwrap();
    let mut lines = BufReader::new(child.take_stdout().unwrap()).lines();
    child.take_stdin().unwrap().write_all(b"silk\n").await.unwrap();
    assert_eq!(lines.next_line().await.unwrap().as_deref(), Some("silk"));
    assert!(child.take_stderr().unwrap_err().to_string().contains("Stdio::piped"));
    assert!(child.wait_async().await.unwrap().success());
}

#[arachne::test]
async fn spawn_local_is_refused_in_a_task_of_tokios() {
    let refused = tokio::spawn(async { drop(task::spawn_local(async {})) }).await.unwrap_err();
    assert!(support::message(&*refused.into_panic()).contains("in a tokio task"));
}
