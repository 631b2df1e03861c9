//! The generic socket inside every public socket type.
//!
//! The descriptor always has `O_NONBLOCK`. The blocking mode and the timeouts that the user sees
//! are kept in [`Settings`], and applied by [`Socket::block`].

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use socket2::SockRef;

use crate::driver::{Direction, Source};
use crate::io::{Call, Watched, retry_interrupted};
use crate::ops::timer_clock;
use crate::ops::wait::BlockingScope;
use crate::sys::atomics::lock;
use crate::sys::clock::{self, NEVER};
use crate::sys::fork::PerProcess;

/// A std socket of type `T`, with its readiness and its settings. It is `pub` only because the
/// sealed `Stream` trait mentions it.
pub struct Socket<T: AsFd> {
    pub(crate) watched: Watched<T>,
    settings: Arc<Settings>,
}

/// A socket's timeouts and blocking mode. Its clones share them, as clones of a std socket share
/// the kernel's. Keeping them here saves asking the kernel on each call.
#[derive(Default)]
struct Settings {
    /// In nanoseconds, indexed by `Direction`. Zero means no timeout.
    timeouts: [AtomicU64; 2],
    is_nonblocking: AtomicBool,
    /// Empty unless the socket has been cloned.
    clones: PerProcess<Mutex<Vec<Weak<Source>>>>,
}

impl<T: AsFd> Socket<T> {
    /// Wraps a socket that already has `O_NONBLOCK` and has no timeouts.
    pub(super) fn new(inner: impl Into<T>) -> Socket<T> {
        Socket { watched: Watched::of_socket(inner.into()), settings: Arc::default() }
    }

    /// Wraps any std socket: copies its timeouts from the kernel, and sets `O_NONBLOCK`.
    pub(super) fn from_std(inner: T) -> io::Result<Socket<T>> {
        let socket = Socket::new(inner);
        let raw = SockRef::from(socket.get());
        socket.set_timeout(Direction::Read, raw.read_timeout()?)?;
        socket.set_timeout(Direction::Write, raw.write_timeout()?)?;
        raw.set_nonblocking(true)?;
        Ok(socket)
    }

    /// Unwraps the std socket, after handing the settings back to the kernel.
    pub(super) fn into_std(self) -> io::Result<T> {
        let raw = SockRef::from(self.get());
        raw.set_read_timeout(self.timeout(Direction::Read))?;
        raw.set_write_timeout(self.timeout(Direction::Write))?;
        // Clones share `O_NONBLOCK`. If it were cleared while one exists, that clone's calls would
        // block its whole worker.
        if Arc::strong_count(&self.settings) == 1 {
            raw.set_nonblocking(self.settings.is_nonblocking.load(Relaxed))?;
        }
        Ok(self.watched.into_inner())
    }

    pub(super) fn try_clone(&self) -> io::Result<Socket<T>>
    where
        T: From<OwnedFd>,
    {
        let watched = Watched::of_socket(self.get().as_fd().try_clone_to_owned()?.into());
        let mut clones = lock(self.settings.clones.get_or_init(Mutex::default));
        let own = Arc::downgrade(self.watched.source());
        clones.retain(|clone| clone.strong_count() > 0 && !clone.ptr_eq(&own));
        clones.extend([own, Arc::downgrade(watched.source())]);
        Ok(Socket { watched, settings: Arc::clone(&self.settings) })
    }

    /// Makes every waiter of this socket, or of any of its clones, try its call again.
    pub(super) fn wake_waiters_of_clones(&self) {
        let clones = self.settings.clones.get().map(|it| lock(it).clone()).unwrap_or_default();
        clones.iter().filter_map(Weak::upgrade).for_each(|clone| clone.wake_waiters());
        self.watched.source().wake_waiters();
    }

    #[inline]
    pub(super) fn get(&self) -> &T {
        self.watched.get()
    }

    pub(super) fn timeout(&self, direction: Direction) -> Option<Duration> {
        let nanos = self.settings.timeouts[direction as usize].load(Relaxed);
        (nanos != 0).then(|| Duration::from_nanos(nanos))
    }

    pub(super) fn set_timeout(
        &self,
        direction: Direction,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            let reason = "a timeout cannot be zero; use None for none, or set_nonblocking";
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        self.settings.timeouts[direction as usize].store(timeout.map_or(0, clock::span), Relaxed);
        Ok(())
    }

    pub(super) fn set_nonblocking(&self, nonblocking: bool) {
        self.settings.is_nonblocking.store(nonblocking, Relaxed);
    }

    pub(super) fn is_nonblocking(&self) -> bool {
        self.settings.is_nonblocking.load(Relaxed)
    }

    /// Blocks until `call` completes or the timeout for `direction` expires. In nonblocking mode,
    /// makes `call` without waiting.
    ///
    /// # Panics
    /// Inside a task, unless in nonblocking mode. The message gives the `name` of the public
    /// method, and what to use `instead`.
    #[inline]
    #[track_caller]
    pub(super) fn block<R>(
        &self,
        name: &'static str,
        instead: &'static str,
        direction: Direction,
        mut call: impl Call<T, R>,
    ) -> io::Result<R> {
        if self.is_nonblocking() {
            return retry_interrupted(|| call(self.get())).map(|progress| progress.value);
        }
        let blocking = BlockingScope::enter(name, instead);
        let deadline = self.timeout(direction).map_or(NEVER, timer_clock::deadline_after);
        self.watched.block(blocking, direction, deadline, call)
    }

    #[track_caller]
    pub(super) fn readable(&self) -> io::Result<()> {
        let probe = Watched::probe(Direction::Read);
        self.block("readable", "`readable_async(..).await`", Direction::Read, probe)
    }

    #[track_caller]
    pub(super) fn writable(&self) -> io::Result<()> {
        let probe = Watched::probe(Direction::Write);
        self.block("writable", "`writable_async(..).await`", Direction::Write, probe)
    }

    /// Completes when a call in `direction` would not block.
    pub(super) fn ready_async(&self, direction: Direction) -> impl Future<Output = io::Result<()>> {
        self.watched.future(direction, Watched::probe(direction))
    }
}
