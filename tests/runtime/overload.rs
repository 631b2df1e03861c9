//! `admit` refuses requests only under a standing delay. A slow machine only lengthens the delays.

use std::io::{self, BufRead, Write};
use std::net::Shutdown;
use std::ops::ControlFlow::Continue;
use std::time::Duration;

use arachne::net::{Connection, UnixStream, thread_per_request_or};
use arachne::{Builder, Priority, Runtime, admit, task};
use support::{PATIENCE, cores, fixed, hold_until, spin_for};

/// Serving this many takes half a second.
const MANY: usize = 5000;

fn shedding(target: Duration) -> Runtime {
    cores(1, 1).shed_above(target).build().unwrap()
}

fn work() {
    spin_for(Duration::from_micros(100));
}

fn request() -> bool {
    admit().map(|()| work()).is_ok()
}

/// Queues a request of each of these priorities at once, and returns which were served.
fn burst(runtime: &Runtime, priorities: &[Priority]) -> Vec<bool> {
    let start = |&priority| Builder::new().priority(priority).spawn(request).unwrap();
    let threads = runtime.run(|| priorities.iter().map(start).collect::<Vec<_>>());
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

#[test]
fn nothing_is_refused_without_the_setting_or_below_the_target() {
    assert_eq!(admit(), Ok(()));
    for runtime in [fixed(1), shedding(PATIENCE)] {
        assert!(!burst(&runtime, &[Priority::Normal; 1000]).contains(&false));
        assert_eq!(runtime.metrics().refusals(), 0);
    }
}

#[test]
fn a_standing_delay_is_shed_and_counted_and_the_service_recovers() {
    let runtime = shedding(Duration::from_millis(1));
    let refused = burst(&runtime, &[Priority::Normal; MANY]).iter().filter(|&it| !it).count();
    assert!(refused > MANY / 2, "{refused}");
    assert_eq!(runtime.metrics().refusals(), refused as u64);
    hold_until("a request is served", || runtime.run(request));
}

#[test]
fn requests_that_are_long_enough_to_be_taken_over_are_shed_too() {
    for (milliseconds, count) in [(2, 500), (10, 100)] {
        let runtime = shedding(Duration::from_millis(5));
        let request = move || {
            admit().map(|()| support::compute_for(Duration::from_millis(milliseconds))).is_ok()
        };
        let threads: Vec<_> = (0..count).map(|_| runtime.spawn(request)).collect();
        let served = threads.into_iter().filter_map(|it| it.join().ok()).filter(|&it| it).count();
        assert!(served < count / 2, "{served} of {count}");
    }
}

#[test]
fn tasks_are_shed_too() {
    let refused = shedding(Duration::from_millis(1)).run(|| {
        let tasks: Vec<_> = (0..MANY).map(|_| task::spawn(async { request() })).collect();
        tasks.into_iter().filter_map(|task| arachne::wait(task).ok()).filter(|it| !it).count()
    });
    assert!(refused > MANY / 2, "{refused}");
}

#[test]
fn low_priority_goes_first() {
    let mut priorities = [Priority::Low, Priority::Normal].repeat(MANY);
    priorities.push(Priority::High);
    let served = burst(&shedding(Duration::from_millis(20)), &priorities);
    let count = |first| served[..2 * MANY].iter().skip(first).step_by(2).filter(|&&it| it).count();
    assert!(count(0) <= count(1) / 10 + 1 && count(1) < MANY, "{} and {}", count(0), count(1));
}

#[test]
fn the_delay_in_an_unread_socket_counts_and_the_hook_answers() {
    fn answer(connection: &mut Connection<UnixStream>, reply: &[u8]) -> io::Result<()> {
        connection.read_line(&mut String::new())?;
        connection.write_all(reply)
    }
    let (runtime, (mut client, stream)) =
        (shedding(Duration::from_millis(1)), UnixStream::pair().unwrap());
    runtime.run(|| {
        thread_per_request_or(
            stream,
            |connection| (work(), answer(connection, b"y")).1.map(Continue),
            |connection| answer(connection, b"n").map(Continue),
        )
    });
    let replies = std::thread::scope(|scope| {
        let reader = client.try_clone().unwrap();
        let replies = scope.spawn(|| io::read_to_string(reader).unwrap());
        client.write_all("a pipelined request\n".repeat(MANY).as_bytes()).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        replies.join().unwrap()
    });
    let refused = replies.matches('n').count();
    assert!(replies.len() == MANY && refused > MANY / 2, "{refused} of {}", replies.len());
}
