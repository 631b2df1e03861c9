//! `on_cancel`.

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use arachne::sync::{Mutex, channel};
use arachne::{on_cancel, run_blocking, scope, shield, sleep, with_deadline};
use support::{fixed, serial, spin_for};

use crate::deadlines::soon;

fn read_in_the_kernel(begin: impl FnOnce()) {
    let (socket, _peer) = UnixStream::pair().unwrap();
    let read = || (begin(), (&socket).read(&mut [0]).unwrap()).1;
    assert_eq!(on_cancel(|| socket.shutdown(Shutdown::Both).unwrap(), read), 0);
}

#[test]
fn a_deadline_reaches_the_kernel_and_is_reported() {
    let calls: [fn(); 5] = [
        || read_in_the_kernel(|| ()),
        || drop((Mutex::new(()).lock(), read_in_the_kernel(|| ()))),
        || run_blocking(|| read_in_the_kernel(|| ())),
        || scope(|scope| drop(scope.spawn(|| read_in_the_kernel(|| ())))),
        || arachne::join(arachne::yield_now, || read_in_the_kernel(|| ())).1,
    ];
    for call in calls {
        for deadline in [Instant::now, soon] {
            // With no takeover, the only worker is stuck.
            assert!(serial().run(|| with_deadline(deadline(), call)).is_err());
        }
    }
    assert!(with_deadline(soon(), calls[0]).is_err());
}

#[test]
fn so_does_a_cancellation_unless_there_is_a_shield() {
    let ((begin, begun), runtime) = (channel::oneshot(), fixed(1));
    let thread = runtime.spawn(|| {
        read_in_the_kernel(|| begin.send(()).unwrap());
        let calls = AtomicU32::new(0);
        shield(|| on_cancel(|| _ = calls.fetch_add(1, SeqCst), || sleep(Duration::from_millis(5))));
        calls.into_inner()
    });
    begun.recv().unwrap();
    thread.cancel();
    assert_eq!(thread.join().unwrap(), 0);
}

#[test]
fn a_hook_that_races_the_end_runs_wholly_or_never() {
    let (steps, moment) = (AtomicU32::new(0), || Duration::from_micros(fastrand::u64(..200)));
    let hook = || (0..2).for_each(|_| (steps.fetch_add(1, SeqCst), spin_for(moment() / 10)).1);
    fixed(2).run(|| {
        for _ in 0..1000 {
            scope(|scope| {
                let thread = scope.spawn(|| {
                    with_deadline(Instant::now() + moment(), || {
                        on_cancel(hook, || spin_for(moment()))
                    })
                });
                sleep(moment());
                thread.cancel();
            });
            let seen = steps.swap(0, SeqCst);
            spin_for(moment() / 4);
            assert!([0, 2].contains(&seen) && steps.load(SeqCst) == 0);
        }
    });
}
