//! Channels, on one core and between two.

use std::time::Instant;

use arachne::sync::channel;
use support::bench::go::{self, GO};
use support::bench::runtimes::{on_first_core, second_core};
use support::bench::{Comparison, Goal, scaled};
use support::laps;

use crate::Runtimes;

const CAPACITY: usize = 1024;
/// A round of ping-pong lasts 20 ms or more. One of 2 ms is up to 50% slower after some rows than after others.
const LAPS: usize = 1000;

pub fn enter<'a>(comparison: &mut Comparison<'a>, runtimes: &'a Runtimes) {
    let tokio_ping_pong = || {
        runtimes.in_tokio(async {
            let ((ping, mut pings), (pong, mut pongs)) =
                (tokio::sync::mpsc::channel(1), tokio::sync::mpsc::channel(1));
            tokio::spawn(async move {
                while let Some(number) = pings.recv().await {
                    pong.send(number).await.unwrap();
                }
            });
            laps!(LAPS, 200, 1, (ping.send(1u64).await.unwrap(), pongs.recv().await.unwrap()))
        })
    };
    (comparison.local("channel ping-pong on one core", Goal::Peer("tokio", Some(0.5))))
        .with_kinds(&runtimes.one_core, |ours| {
            ours.run(|| {
                let ((ping, pings), (pong, pongs)) = (channel::bounded(1), channel::bounded(1));
                let partner = arachne::spawn(move || {
                    while let Ok(number) = pings.recv() {
                        pong.send(number).unwrap();
                    }
                });
                let samples =
                    laps!(LAPS, 200, 1, (ping.send(1u64).unwrap(), pongs.recv().unwrap()));
                drop(ping);
                partner.join().map(|()| samples).unwrap()
            })
        })
        .with("tokio", tokio_ping_pong)
        .with(GO, || go::samples("ping-pong", &support::bench::two_cpus()[..1], LAPS));

    let count = scaled(200_000) as u64;
    let per_message = move |start: Instant, sum: u64| {
        assert_eq!(sum, count * (count - 1) / 2);
        vec![start.elapsed().as_nanos() as f64 / count as f64]
    };
    (comparison
        .remote("channel between two cores, each message", Goal::Peer("tokio", Some(0.666))))
    .with_kinds(&runtimes.two_cores, move |ours| {
        on_first_core(ours, || {
            let ((sender, receiver), start) = (channel::bounded(CAPACITY), Instant::now());
            let consumer = second_core().spawn(move || receiver.iter().sum()).unwrap();
            (0..count).for_each(|number| sender.send(number).unwrap());
            drop(sender);
            per_message(start, consumer.join().unwrap())
        })
    })
    .with("tokio", move || {
        // A runtime for each CPU, or tokio would run both tasks on one.
        let ((sender, mut receiver), start) =
            (tokio::sync::mpsc::channel(CAPACITY), Instant::now());
        let consume = async move {
            let mut sum = 0;
            while let Some(number) = receiver.recv().await {
                sum += number;
            }
            sum
        };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let consumer = std::thread::spawn(move || {
            support::bench::on_cpu(support::bench::two_cpus()[1], || runtime.block_on(consume))
        });
        runtimes.in_tokio(async move {
            for number in 0..count {
                sender.send(number).await.unwrap();
            }
        });
        per_message(start, consumer.join().unwrap())
    });
}
