//! Timers for futures that are polled outside any worker. Their thread starts on first use, and
//! sleeps while none is set.

use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::thread::{self, Thread};

use super::{Timer, Timers};
use crate::sys::clock::{self, Nanos};
use crate::sys::poller;

static FALLBACK: LazyLock<(Arc<Timers>, Thread)> = LazyLock::new(|| {
    let timers = Timers::new();
    let driven = Arc::clone(&timers);
    let drive = move || {
        poller::sharpen_timeouts();
        let mut scratch = Vec::new();
        loop {
            driven.fire(clock::now(), &mut scratch);
            clock::until(driven.next_deadline()).map_or_else(thread::park, thread::park_timeout);
        }
    };
    let thread = thread::Builder::new().name("arachne-timers".to_owned()).spawn(drive);
    (
        timers,
        thread.expect("could not start the thread for timers outside workers").thread().clone(),
    )
});

pub(crate) fn set_outside_workers(deadline: Nanos, waker: Waker) -> Timer {
    let (timers, thread) = &*FALLBACK;
    let timer = Arc::clone(timers).set(deadline, waker);
    // If another deadline is well before this one, its setter has seen to the thread.
    if timers.next_deadline() >= deadline {
        thread.unpark();
    }
    timer
}
