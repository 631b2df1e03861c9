//! The thread that falls back on embedded cores when the arbiter dies, and reconnects when it
//! returns. It sleeps between those events.

use std::sync::Arc;
use std::{io, thread};

use arachne_arbiter::internal::{Rendezvous, Session};
use arachne_arbiter::{Options, Priority};

use super::Controller;
use crate::sys::threads::ThreadFactory;

pub(crate) struct Reconnector {
    rendezvous: Arc<Rendezvous>,
    thread: thread::JoinHandle<()>,
}

impl Reconnector {
    pub(crate) fn start(
        controller: Arc<Controller>,
        mut session: Arc<Session>,
        options: Options,
        priority: Priority,
        threads: &ThreadFactory,
    ) -> io::Result<Reconnector> {
        let rendezvous = Arc::new(Rendezvous::new()?);
        let waits = Arc::clone(&rendezvous);
        let main = move || {
            while waits.await_loss(&session) {
                tracing::warn!("the arbiter has gone; carrying on with embedded cores");
                controller.leave_arbiter();
                let Some(next) = waits.await_daemon(&options, session.allowed()) else { return };
                session = Arc::new(next);
                match controller.join_arbiter(Arc::clone(&session), priority) {
                    Ok(()) => tracing::info!("the arbiter is back"),
                    Err(error) => tracing::warn!(%error, "could not rejoin the arbiter"),
                }
            }
            session.close();
        };
        let thread =
            threads.spawn(thread::Builder::new().name("arachne-rejoin".to_owned()), main)?;
        Ok(Reconnector { rendezvous, thread })
    }

    /// Disconnects. It does not join the thread, which could be in a handshake with a daemon that
    /// has hung.
    pub(crate) fn stop(self) {
        self.rendezvous.cancel();
        drop(self.thread);
    }
}
