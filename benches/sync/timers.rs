//! How late a short sleep is, and what a timer costs.

use std::time::{Duration, Instant};

use support::bench::{Comparison, Goal, scaled};

use crate::Runtimes;

macro_rules! lateness {
    ($count:expr, $sleep:path) => {
        async {
            let (duration, mut samples) = (Duration::from_micros(100), Vec::new());
            for _ in 0..scaled($count) {
                let start = Instant::now();
                $sleep(duration).await;
                samples.push((start.elapsed() - duration).as_nanos() as f64);
            }
            samples
        }
    };
}

/// All are set, with deadlines spread over a minute, before any is cancelled.
macro_rules! set_and_cancel {
    ($sleep:path) => {
        std::future::poll_fn(|cx| {
            let (count, start) = (scaled(1_000_000) as u64, Instant::now());
            let set = |number: u64| {
                let mut sleep = Box::pin($sleep(Duration::from_micros(
                    60_000_000 + number * 7919 % 60_000_000,
                )));
                assert!(sleep.as_mut().poll(cx).is_pending());
                sleep
            };
            drop((0..count).map(set).collect::<Vec<_>>());
            std::task::Poll::Ready(vec![start.elapsed().as_nanos() as f64 / count as f64])
        })
    };
}

pub fn enter<'a>(comparison: &mut Comparison<'a>, runtimes: &'a Runtimes) {
    let default = arachne::Runtime::builder().arbiter(arachne::UseArbiter::Never).build().unwrap();
    (comparison.local("lateness of a 100 µs sleep", Goal::Peer("tokio", Some(0.05))))
        .with("Arachne", move || {
            arachne::wait(default.spawn_task(lateness!(200, arachne::time::sleep))).unwrap()
        })
        .with("tokio", || runtimes.in_tokio(lateness!(40, tokio::time::sleep)));
    (comparison.local("1,000,000 timers set and cancelled, each", Goal::Peer("tokio", Some(1.0))))
        .with("Arachne", || runtimes.in_task(set_and_cancel!(arachne::time::sleep)))
        .with("tokio", || {
            runtimes.in_tokio(tokio::task::unconstrained(set_and_cancel!(tokio::time::sleep)))
        });
}

/// The body is asleep in the kernel, as a library's would be.
pub fn enter_hooks<'a>(comparison: &mut Comparison<'a>, runtimes: &'a Runtimes) {
    const FLOOR: &str = "wake floor";
    let lateness = |_| {
        let (deadline, (ran, has_run)) =
            (Instant::now() + Duration::from_millis(1), std::sync::mpsc::channel());
        let mut late = None;
        let call = || {
            arachne::on_cancel(
                || ran.send(deadline.elapsed()).unwrap(),
                || late = has_run.recv().ok(),
            )
        };
        arachne::with_deadline(deadline, call).unwrap_err();
        late.map(|it| it.as_nanos() as f64)
    };
    comparison.local(FLOOR, Goal::LineFloor(None)).with("floor", support::bench::floor::wake);
    (comparison.local("from a deadline to its hook", Goal::Row(FLOOR, Some(10.0))))
        .with("Arachne", move || {
            runtimes.two_cores.default.run(|| (0..scaled(100)).filter_map(lateness).collect())
        });
}
