//! hyper on Arachne, and with it axum, tonic and other tower services.
//!
//! [`serve`] is the one call that most servers need, and [`Server`] has its settings. With [`blocking()`], handlers are plain functions.
//! Otherwise, hand hyper's own builders
//! an [`Executor`], a [`Timer`] and a stream from [`net`](crate::net).

mod activity;
mod admitting;
mod blocking;
mod bodies;
mod connection;
mod frames;
mod link;
mod serve;
mod settings;
mod websocket;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub use blocking::{Blocking, blocking};
// The traits' signatures need these, and programs do not.
pub use bodies::{RequestBody, Streamed, streamed};
use hyper::rt::{self, ReadBufCursor};
pub use serve::serve;
pub use settings::Server;
#[doc(hidden)]
pub use {admitting::MaybeBody, blocking::Handling};

use super::polled::{self, AsStream, impl_for_streams, write_streams};
use crate::net::{TcpStream, UnixStream};
use crate::{Handle, time};

/// Runs hyper's futures as tasks.
#[derive(Clone, Debug)]
pub struct Executor(Handle);

impl Executor {
    /// An executor that spawns on the caller's runtime.
    ///
    /// # Panics
    /// Outside a runtime.
    #[track_caller]
    pub fn current() -> Executor {
        Executor(Handle::current())
    }
}

impl From<Handle> for Executor {
    fn from(handle: Handle) -> Executor {
        Executor(handle)
    }
}

impl<F: Future<Output: Send> + Send + 'static> rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        self.0.spawn_task(future);
    }
}

/// The timer for hyper's timeouts. A hyper builder that is given no timer has its timeouts off.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Timer;

impl Timer {
    /// Makes a timer.
    pub fn new() -> Timer {
        Timer
    }
}

impl rt::Sleep for time::Sleep {}

impl rt::Timer for Timer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(time::sleep(duration))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(time::sleep_until(deadline))
    }

    fn now(&self) -> Instant {
        time::now()
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        match sleep.as_mut().downcast_mut_pin::<time::Sleep>() {
            Some(ours) => ours.get_mut().reset(deadline),
            None => *sleep = self.sleep_until(deadline),
        }
    }
}

impl_for_streams!(rt::Read, OwnedReadHalf, {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        polled::read_into(self.as_stream(), cx, &mut buffer)
    }
});

write_streams!(rt::Write, poll_shutdown, {
    fn is_write_vectored(&self) -> bool {
        true
    }
});
