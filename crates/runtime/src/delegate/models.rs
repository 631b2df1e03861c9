//! loom models of a blocked call and its reply. A lost wake-up shows as a deadlock. The ring has
//! models of its own, so a plain queue carries the requests here.

use loom::sync::mpsc;
use loom::thread;

use super::request::{self, Request};
use crate::context::models::{as_kernel_thread, bounded};
use crate::ops::wait::BlockingScope;

/// Makes two calls, because the wake-up that the first asked for may arrive during the second.
#[test]
fn each_call_gets_its_own_reply_whether_or_not_it_spins() {
    for spins in [[false, false], [false, true], [true, false], [true, true]] {
        bounded(3, move || {
            let caller = as_kernel_thread(|| BlockingScope::enter("call"));
            let (requests, arrivals) = mpsc::channel::<Option<Request<u32>>>();
            let server = thread::spawn(move || {
                let mut calls = 0;
                while let Some(request) = arrivals.recv().unwrap() {
                    request.run(&mut calls).into_iter().for_each(|caller| caller.wake());
                }
                calls
            });
            let count = |calls: &mut u32| {
                *calls += 1;
                *calls
            };
            let submit = |request| requests.send(Some(request)).unwrap();
            assert_eq!(spins.map(|spins| request::call(caller, |_| spins, count, submit)), [1, 2]);
            requests.send(None).unwrap();
            assert_eq!(server.join().unwrap(), 2);
        });
    }
}
