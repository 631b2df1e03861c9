//! The thread that joins an arbiter which starts after the runtime, falls back on embedded cores when it
//! dies, and joins it again when it returns. It sleeps between those events.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{io, mem, thread};

use arachne_arbiter::internal::{Rendezvous, Session};
use arachne_arbiter::{Options, Priority};

use super::Controller;
use crate::sys::atomics::lock;
use crate::sys::threads::ThreadFactory;

/// Long enough for the kernel to close an inotify descriptor. A handshake with a daemon that has hung
/// takes longer, and is not waited for.
const LONGEST_EXIT: Duration = Duration::from_millis(100);

pub(crate) struct Reconnector {
    rendezvous: Arc<Rendezvous>,
    thread: thread::JoinHandle<()>,
    /// It disconnects as the thread ends.
    ended: Mutex<mpsc::Receiver<()>>,
}

/// Tells a reconnector that began with no session to start watching for a daemon. Ending a watch takes
/// the kernel about 10 ms, which a program that runs only for a moment should not pay.
pub(crate) struct StartWatching(mpsc::Sender<()>);

impl StartWatching {
    pub(super) fn now(self) {
        let _ = self.0.send(());
    }
}

impl Reconnector {
    pub(crate) fn start(
        controller: Arc<Controller>,
        mut session: Option<Arc<Session>>,
        (options, priority): (Options, Priority),
        threads: &Arc<ThreadFactory>,
    ) -> io::Result<(Reconnector, StartWatching)> {
        let rendezvous = Arc::new(Rendezvous::new()?);
        let ((start, started), (alive, ended)) = (mpsc::channel(), mpsc::channel());
        let (waits, factory) = (Arc::clone(&rendezvous), Arc::clone(threads));
        let main = move || {
            let _alive = alive;
            if session.is_none() && started.recv().is_err() {
                return;
            }
            loop {
                if let Some(session) = session.take() {
                    if !waits.await_loss(&session) {
                        return session.close();
                    }
                    tracing::warn!("the arbiter has gone; carrying on with embedded cores");
                    controller.leave_arbiter();
                }
                let Some(next) = await_daemon(&waits, &options, &factory) else { return };
                if let Err(error) =
                    controller.join_arbiter(Arc::clone(session.insert(next)), priority)
                {
                    tracing::warn!(%error, "could not join the arbiter");
                }
            }
        };
        let thread =
            threads.spawn(thread::Builder::new().name("arachne-rejoin".to_owned()), main)?;
        Ok((Reconnector { rendezvous, thread, ended: ended.into() }, StartWatching(start)))
    }

    /// Has the thread disconnect and end.
    pub(crate) fn stop(&self) {
        self.rendezvous.cancel();
    }

    pub(crate) fn wait(self, timeout: Duration) {
        if lock(&self.ended).recv_timeout(timeout.min(LONGEST_EXIT))
            == Err(mpsc::RecvTimeoutError::Disconnected)
        {
            let _ = self.thread.join();
        }
    }
}

fn await_daemon(
    waits: &Rendezvous,
    options: &Options,
    threads: &ThreadFactory,
) -> Option<Arc<Session>> {
    let mut has_warned = false;
    let allowed = || threads.current_cpus().cpus().into_iter().collect();
    let warn = |error: &arachne_arbiter::Error| {
        if !error.is_no_daemon() && !mem::replace(&mut has_warned, true) {
            tracing::warn!(%error, "could not join the arbiter");
        }
    };
    waits.await_daemon(options, allowed, warn).map(Arc::new)
}
