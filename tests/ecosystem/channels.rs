//! The channels and I/O traits of tokio and the futures crates, which need no bridge.

use arachne::io::Waitable;
use arachne::net::UnixStream;
use arachne::{task, wait};
use futures::{SinkExt, StreamExt};
use support::fixed;

#[test]
fn foreign_channels_pass_messages_between_threads_and_tasks() {
    let total = fixed(2).run(|| {
        let (first, mut from_first) = tokio::sync::mpsc::channel(1);
        let (mut second, mut from_second) = futures::channel::mpsc::channel(1);
        let (last, from_last) = tokio::sync::oneshot::channel();
        arachne::spawn(move || (0..5000u64).for_each(|number| wait(first.send(number)).unwrap()));
        task::spawn(async move {
            while let Some(number) = from_first.recv().await {
                second.send(2 * number).await.unwrap();
            }
        });
        arachne::spawn(move || {
            last.send(std::iter::from_fn(|| wait(from_second.next())).sum::<u64>())
        });
        wait(task::spawn(from_last)).unwrap().unwrap()
    });
    assert_eq!(total, 5000 * 4999);
}

#[test]
fn bytes_cross_a_socket_and_two_pipes_through_both_families_of_traits() {
    fixed(1).run(|| {
        let pipe = || {
            let (reader, writer) = std::io::pipe().unwrap();
            (Waitable::new(reader).unwrap(), Waitable::new(writer).unwrap())
        };
        let ((first_out, mut first_in), (mut last_out, mut last_in)) = (pipe(), pipe());
        let (mut near, far) = UnixStream::pair().unwrap();
        task::spawn(async move { tokio::io::copy(&mut &[7; 500_000][..], &mut first_in).await });
        task::spawn(async move {
            futures::io::copy(first_out, &mut near).await?;
            futures::AsyncWriteExt::close(&mut near).await
        });
        task::spawn(async move { futures::io::copy(&far, &mut last_in).await });
        let mut received = Vec::new();
        wait(tokio::io::copy(&mut last_out, &mut received)).unwrap();
        assert!(received == [7; 500_000]);
    });
}

#[test]
fn a_task_that_polls_many_idle_streams_sleeps() {
    let runtime = fixed(1);
    let (peers, mut streams): (Vec<_>, Vec<_>) =
        (0..300).map(|_| UnixStream::pair().unwrap()).unzip();
    let reader = runtime.spawn_task(async move {
        let mut bytes = [[0]; 300];
        let reads = streams
            .iter_mut()
            .zip(&mut bytes)
            .map(|(it, byte)| futures::AsyncReadExt::read(it, byte));
        futures::future::select_all(reads).await.1
    });
    std::thread::sleep(std::time::Duration::from_millis(50));
    wait(peers[127].write_async(b"x")).unwrap();
    assert_eq!(wait(reader).unwrap(), 127);
    assert!(runtime.metrics().workers()[0].turns < 10);
}
