//! The driver for futures and sockets that wait outside any worker, as under `block_on` or another
//! executor. Its thread starts on first use, and sleeps while there is nothing to do.
//!
//! It gets an epoll set only when a descriptor is first awaited, so that timers work in a process
//! that has run out of descriptors.

use std::sync::{Arc, Mutex, mpsc};
use std::{io, thread};

use super::{Driver, DriverHandle, Reactor, wake_all};
use crate::sys::atomics::lock;
use crate::sys::clock::{NEVER, Nanos};
use crate::sys::fork::PerProcess;
use crate::sys::heap::Shrink;
use crate::sys::poller;

static FALLBACK: PerProcess<Mutex<Option<Fallback>>> = PerProcess::new();

struct Fallback {
    handle: DriverHandle,
    /// Gives the thread a driver with the same timers and an epoll set.
    upgrade: mpsc::Sender<Driver>,
}

/// Lends the driver to `set`, which sets a timer for `deadline`. Fails if the thread cannot be
/// started. A later call tries again.
pub(crate) fn set_timer<R>(deadline: Nanos, set: impl FnOnce(&DriverHandle) -> R) -> io::Result<R> {
    with_fallback(|Fallback { handle, .. }| {
        // If an earlier timer is pending, the thread will wake for that one, and then see this.
        let timer = set(handle);
        if handle.timers.next_deadline() >= deadline {
            handle.unpark();
        }
        Ok(timer)
    })
}

pub(crate) fn reactor() -> io::Result<Arc<Reactor>> {
    with_fallback(|Fallback { handle, upgrade }| {
        if handle.poller().is_none() {
            upgrade.send(Driver::with_epoll(handle)?).expect("the fallback thread never exits");
            handle.doorbell.ring();
        }
        Ok(Arc::clone(handle.reactor()))
    })
}

fn with_fallback<R>(access: impl FnOnce(&mut Fallback) -> io::Result<R>) -> io::Result<R> {
    match &mut *lock(FALLBACK.get_or_init(Mutex::default)) {
        Some(fallback) => access(fallback),
        not_started => access(not_started.insert(start()?)),
    }
}

fn start() -> io::Result<Fallback> {
    let (handle, (upgrade, upgrades)) = (DriverHandle::new(), mpsc::channel());
    let mut driver = Driver::without_epoll(&handle);
    thread::Builder::new().name("arachne-driver".to_owned()).spawn(move || {
        crate::sys::hooks::on_kernel_thread();
        poller::sharpen_timeouts();
        let mut wakers = Vec::new();
        loop {
            if let Ok(with_epoll) = upgrades.try_recv() {
                driver = with_epoll;
            }
            let now = driver.park(NEVER, &mut wakers);
            driver.expire_timers(now, &mut wakers);
            wake_all(&mut wakers);
            wakers.shrink();
        }
    })?;
    Ok(Fallback { handle, upgrade })
}
