//! Tests the client against a fake daemon, with sequences of events that a real one seldom
//! produces.

mod fake_daemon;

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use super::connect::{DAEMON_TIMEOUT, DaemonSocket};
use super::{Client, CoreThread, Rendezvous, Session};
use crate::protocol::{ClientMessage, DaemonMessage, Reply, Slot};
use crate::{CpuList, sys};
use fake_daemon::{CPU, FakeDaemon, FakeListener, next_message, wait_until};

/// Returns an enrolled thread, the fake daemon, and the daemon's end of the thread's wake-up
/// socket.
fn enrolled() -> (CoreThread, FakeDaemon, std::os::unix::net::UnixStream) {
    let listener = FakeListener::open();
    let options = listener.options();
    let daemon = thread::spawn(move || {
        let fake = listener.welcome();
        (fake.enroll(), fake)
    });
    let thread = Client::connect_with(&options).unwrap().enroll_current_thread().unwrap();
    let (wake_ups, fake) = daemon.join().unwrap();
    (thread, fake, wake_ups)
}

#[test]
fn a_daemon_that_refuses_or_hangs_up_is_tried_again() {
    let listener = FakeListener::open();
    let options = listener.options();
    let joining = thread::spawn(move || {
        Rendezvous::new().unwrap().await_daemon(&options, || CpuList::ALL, |_| ()).is_some()
    });
    sys::send(listener.accept(), &DaemonMessage::Refusal("not yet".into()).encode(), &[]).unwrap();
    drop(listener.accept());
    let _fake = listener.welcome();
    assert!(joining.join().unwrap());
}

#[test]
fn a_missing_socket_does_not_hide_the_failure_of_another() {
    let directory = tempfile::tempdir().unwrap();
    let (missing, other_kind) = (directory.path().join("missing"), directory.path().join("stream"));
    let _listener = std::os::unix::net::UnixListener::bind(&other_kind).unwrap();
    let is_no_daemon = |sockets: [&std::path::PathBuf; 2]| {
        DaemonSocket::open_first(&sockets.map(Clone::clone)).err().unwrap().is_no_daemon()
    };
    assert!(is_no_daemon([&missing, &missing]));
    assert!(!is_no_daemon([&other_kind, &missing]) && !is_no_daemon([&missing, &other_kind]));
}

#[test]
fn a_grant_that_crosses_a_timeout_is_returned() {
    let (mut thread, fake, _wake_ups) = enrolled();
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the thread has stopped waiting", || fake.page.rings() == 2);
            fake.grant(1);
            fake.page.set_acknowledged(2, 1);
        });
        let start = Instant::now();
        let core = thread.wait_for_core_timeout(Duration::ZERO).unwrap();
        assert!(core.is_some() || start.elapsed() >= DAEMON_TIMEOUT);
    });
}

#[test]
fn a_silent_daemon_holds_up_neither_a_timeout_nor_leaving_for_ever() {
    let (mut thread, fake, _wake_ups) = enrolled();
    assert!(thread.wait_for_core_timeout(Duration::ZERO).unwrap().is_none());
    drop(thread);
    assert_eq!(next_message(&fake.socket), ClientMessage::Leave { slot: Slot(0) });
}

#[test]
fn the_daemon_hears_that_a_wait_is_over_and_a_second_grant_is_released_too() {
    let (mut thread, fake, _wake_ups) = enrolled();
    fake.grant(1);
    let core = thread.wait_for_core().unwrap();
    assert_eq!((fake.page.rank(Slot(0)), fake.page.rings()), (0, 2));
    fake.grant(2);
    assert!(core.must_release());
    drop(core);
    assert_eq!(fake.released(), Some(2));
}

#[test]
fn leaving_waits_until_the_daemon_closes_the_wake_up_socket() {
    let (thread, fake, mut wake_ups) = enrolled();
    wake_ups.write_all(&[0]).unwrap();
    let daemon = thread::spawn(move || {
        assert_eq!(next_message(&fake.socket), ClientMessage::Leave { slot: Slot(0) });
        thread::sleep(Duration::from_millis(20));
        (Instant::now(), drop(wake_ups)).0
    });
    let start = Instant::now();
    drop(thread);
    let left_at = Instant::now();
    assert!(left_at >= daemon.join().unwrap().min(start + DAEMON_TIMEOUT));
}

#[test]
fn a_late_reply_does_not_overwrite_the_release_of_a_newer_grant() {
    let listener = FakeListener::open();
    let (session, fake) = thread::scope(|scope| {
        let daemon = scope.spawn(|| listener.welcome());
        (Session::connect(&listener.options(), CpuList::ALL).unwrap(), daemon.join().unwrap())
    });
    fake.grant(1);
    let first = session.grant_of(CPU).unwrap();
    thread::scope(|scope| {
        let _replying = session.replying.lock().unwrap();
        scope.spawn(|| session.release(&first));
        scope.spawn(|| session.hand_over(&first, None));
        thread::sleep(Duration::from_millis(20));
        fake.grant(2);
        fake.page.set_reply(CPU, Reply { serial: 2, slot: None, is_released: true });
    });
    assert_eq!((fake.released(), session.grant_of(CPU)), (Some(2), None));
}
