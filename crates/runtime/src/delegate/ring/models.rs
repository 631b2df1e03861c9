//! loom models of the ring of delegated requests.

use std::sync::Arc;

use loom::thread;

use super::{AfterPush, Claim, Ring};
use crate::context::models::bounded;

/// Each request is appended to the value. The ring has one slot here.
type Log = Ring<u8, Vec<u8>>;

fn serve(claim: &mut Claim<'_, u8, Vec<u8>>) {
    if let Some(request) = claim.pop() {
        claim.with_value(|log| log.push(request));
    }
}

/// Returns how many times it was told to wake the server.
fn client(ring: &Arc<Log>, requests: &'static [u8]) -> thread::JoinHandle<usize> {
    let ring = Arc::clone(ring);
    thread::spawn(move || {
        let duties = requests.iter().map(|&request| ring.push(request));
        let duties = duties.inspect(|&duty| {
            if duty == AfterPush::Serve {
                ring.serve_orphaned(serve)
            }
        });
        duties.filter(|&duty| duty == AfterPush::WakeServer).count()
    })
}

fn assert_served_once_and_in_order(ring: &Log, expected: &[u8]) {
    let mut log = ring.claim().unwrap().with_value(std::mem::take);
    assert!(log.iter().filter(|&&request| request < 10).is_sorted(), "{log:?}");
    log.sort_unstable();
    assert_eq!(log, expected);
}

#[test]
fn a_ring_overflows_in_order_and_its_server_never_sleeps_on_a_request() {
    bounded(2, || {
        let ring = Arc::new(Log::new(Vec::new()));
        let clients = [client(&ring, &[1, 2, 3]), client(&ring, &[10])];
        let mut claim = ring.claim().unwrap();
        (0..3).for_each(|_| serve(&mut claim));
        let sleeps = claim.try_sleep();
        let wake_ups: usize = clients.into_iter().map(|client| client.join().unwrap()).sum();
        assert_eq!(wake_ups, usize::from(sleeps && !claim.is_drained()));
        while !claim.is_drained() {
            serve(&mut claim);
        }
        drop(claim);
        assert_served_once_and_in_order(&ring, &[1, 2, 3, 10]);
    });
}

#[test]
fn a_ring_that_loses_its_server_loses_no_request() {
    bounded(2, || {
        let ring = Arc::new(Log::new(Vec::new()));
        let (client, local) = (client(&ring, &[1, 2]), Arc::clone(&ring));
        let short_cut = thread::spawn(move || {
            drop(local.claim());
            local.serve_if_orphaned(serve);
        });
        ring.orphan();
        ring.serve_orphaned(serve);
        assert!(client.join().is_ok() && short_cut.join().is_ok());
        assert_served_once_and_in_order(&ring, &[1, 2]);
    });
}
