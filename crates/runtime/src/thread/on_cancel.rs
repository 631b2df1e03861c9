//! Passing a cancellation or a deadline on to a library that blocks.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use super::pool::run_detached;
use crate::context::{ContextId, Controls, current};
use crate::ops::interrupt::{self, Interrupt};
use crate::ops::wait::timer_off_worker;
use crate::sys::atomics::lock;
use crate::sys::clock::NEVER;
use crate::unwind::contain;

/// Runs `body`. If the caller is [cancelled](crate::JoinHandle::cancel) meanwhile, or its [deadline](crate::with_deadline) passes,
/// `hook` runs on another OS thread. It should make `body` end, as SQLite's `interrupt` or a socket's `shutdown` does.
///
/// The hook runs at most once, even while `body` is in the kernel or the caller holds a guard, and has ended before this returns. This still
/// returns what `body` does, but that may be partial, so an enclosing `with_deadline` gives `Elapsed`. If the cancellation or the deadline came
/// before the call, the caller runs the hook, and then unwinds without starting `body`. One that cannot be unwound runs `body` after the hook.
///
/// ```
/// use std::io::Read;
/// use std::time::{Duration, Instant};
///
/// let (socket, _silent_peer) = std::os::unix::net::UnixStream::pair()?;
/// let stop = || _ = socket.shutdown(std::net::Shutdown::Both);
/// let read = || arachne::on_cancel(stop, || (&socket).read(&mut [0]));
/// assert!(arachne::run(|| arachne::with_deadline(Instant::now() + Duration::from_millis(5), read)).is_err());
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn on_cancel<T>(hook: impl FnOnce() + Send, body: impl FnOnce() -> T) -> T {
    let caller = current::get();
    if caller.is_task() {
        return body();
    } else if Interrupt::due(caller).is_some() {
        interrupt::shield(|| contain(hook));
        interrupt::check();
        interrupt::cut_short(caller);
        return body();
    }
    let hook: Box<dyn FnOnce() + Send + '_> = Box::new(hook);
    // SAFETY: C8; `Armed` takes the hook back, or waits for it, before this returns or unwinds.
    let hook = unsafe {
        std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Box<dyn FnOnce() + Send>>(hook)
    };
    let (hook, Controls { deadline, is_shielded, .. }) =
        (Arc::new(Hook(Mutex::new(Some(hook)))), caller.controls());
    let waker = Waker::from(Arc::clone(&hook));
    let armed = Armed { hook, listener: (!is_shielded).then(|| caller.id()) };
    if let Some(listener) = armed.listener {
        listener.edit_cancel_wakers(|all| all.push(waker.clone()));
    }
    let _timer = (deadline != NEVER).then(|| timer_off_worker(deadline, &waker));
    if !is_shielded && caller.is_cancelled() {
        waker.wake();
    }
    body()
}

/// It is locked while it runs.
struct Hook(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for Hook {
    fn wake(self: Arc<Self>) {
        let hook = RunOnDrop(self);
        run_detached(|| drop(hook));
    }
}

/// If no thread can be started for the hook, whoever finds that out runs it.
struct RunOnDrop(Arc<Hook>);

impl Drop for RunOnDrop {
    fn drop(&mut self) {
        let mut hook = lock(&self.0.0);
        if let Some(hook) = hook.take() {
            contain(hook);
        }
    }
}

struct Armed {
    hook: Arc<Hook>,
    /// The caller, unless it is shielded.
    listener: Option<ContextId>,
}

impl Drop for Armed {
    fn drop(&mut self) {
        let unused = lock(&self.hook.0).take();
        if let Some(listener) = self.listener {
            listener.edit_cancel_wakers(Vec::pop);
        }
        if unused.is_none()
            && let Some(due) = Interrupt::due(current::get())
        {
            due.count();
            interrupt::cut_short(current::get());
        }
    }
}
