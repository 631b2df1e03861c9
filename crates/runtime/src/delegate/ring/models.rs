//! loom models of the ring of delegated requests.

use std::sync::Arc;

use loom::thread;

use super::{AfterPush, ConsumerGuard, Ring};
use crate::context::models::bounded;

/// A ring whose value is a log of the requests served. Under loom, a ring has one slot.
type Log = Ring<u8, Vec<u8>>;

fn serve(guard: &mut ConsumerGuard<'_, u8, Vec<u8>>) {
    if let Some(request) = guard.pop() {
        guard.with_value(|log| log.push(request));
    }
}

/// Spawns a client that pushes `requests`, and returns how many times it was told to wake the
/// server.
fn client(ring: &Arc<Log>, requests: &'static [u8]) -> thread::JoinHandle<usize> {
    let ring = Arc::clone(ring);
    thread::spawn(move || {
        let next_steps = requests.iter().map(|&request| ring.push(request));
        let next_steps = next_steps.inspect(|&next_step| {
            if next_step == AfterPush::Serve {
                ring.serve_orphaned(serve)
            }
        });
        next_steps.filter(|&next_step| next_step == AfterPush::WakeServer).count()
    })
}

fn assert_served_once_and_in_order(ring: &Log, expected: &[u8]) {
    let mut log = ring.try_lock().unwrap().with_value(std::mem::take);
    assert!(log.iter().filter(|&&request| request < 10).is_sorted(), "{log:?}");
    log.sort_unstable();
    assert_eq!(log, expected);
}

#[test]
fn a_ring_overflows_in_order_and_its_server_never_sleeps_on_a_request() {
    bounded(2, || {
        let ring = Arc::new(Log::new(Vec::new()));
        let clients = [client(&ring, &[1, 2, 3]), client(&ring, &[10])];
        let mut guard = ring.try_lock().unwrap();
        (0..3).for_each(|_| serve(&mut guard));
        let sleeps = guard.try_sleep();
        let wake_ups: usize = clients.into_iter().map(|client| client.join().unwrap()).sum();
        assert_eq!(wake_ups, usize::from(sleeps && !guard.is_drained()));
        while !guard.is_drained() {
            serve(&mut guard);
        }
        drop(guard);
        assert_served_once_and_in_order(&ring, &[1, 2, 3, 10]);
    });
}

#[test]
fn a_ring_that_loses_its_server_loses_no_request() {
    bounded(2, || {
        let ring = Arc::new(Log::new(Vec::new()));
        let (client, local) = (client(&ring, &[1, 2]), Arc::clone(&ring));
        let short_cut = thread::spawn(move || {
            drop(local.try_lock());
            if local.has_lost_its_server() {
                local.serve_orphaned(serve);
            }
        });
        ring.orphan();
        ring.serve_orphaned(serve);
        assert!(client.join().is_ok() && short_cut.join().is_ok());
        assert_served_once_and_in_order(&ring, &[1, 2]);
    });
}
