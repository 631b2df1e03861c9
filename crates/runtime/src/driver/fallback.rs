//! Drivers for waits that are made outside any worker. Each has a thread that starts on first use,
//! and sleeps while there is nothing to do.

use std::io;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::Waker;
use std::thread::{self, Thread};

use super::{EventBuffers, Reactor, Timer, Timers};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, Nanos};
use crate::sys::poller::{self, Poller};

static TIMERS: LazyLock<(Arc<Timers>, Thread)> = LazyLock::new(|| {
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

pub(crate) fn set_timer(deadline: Nanos, waker: Waker) -> Timer {
    let (timers, thread) = &*TIMERS;
    let timer = Arc::clone(timers).set(deadline, waker);
    // If another deadline is well before this one, its setter has seen to the thread.
    if timers.next_deadline() >= deadline {
        thread.unpark();
    }
    timer
}

pub(crate) fn reactor() -> io::Result<Arc<Reactor>> {
    static REACTOR: Mutex<Option<Arc<Reactor>>> = Mutex::new(None);
    let mut shared = lock(&REACTOR);
    if let Some(reactor) = &*shared {
        return Ok(Arc::clone(reactor));
    }
    let poller = Arc::new(Poller::new()?);
    let reactor = Reactor::new(Arc::clone(&poller));
    let driven = Arc::clone(&reactor);
    thread::Builder::new().name("arachne-sockets".to_owned()).spawn(move || {
        let mut buffers = EventBuffers::default();
        loop {
            poller.wait(None, &mut buffers.events);
            driven.dispatch(&mut buffers);
        }
    })?;
    Ok(Arc::clone(shared.insert(reactor)))
}
