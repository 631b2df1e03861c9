//! Accepts and closes connections, and keeps any one user from exhausting the daemon's descriptors
//! or time.

use std::os::fd::AsFd;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use nix::sys::socket::{SockFlag, accept4, getsockopt, sockopt};

use super::connection::{Connection, Phase};
use super::rate_limit::WINDOW;
use super::{ClientId, Server, Source};

const ACCEPTS_PER_ITERATION: usize = 8;
/// The most connections that one user may have that are awaiting `Hello` or reading a status
/// report. Beyond this, the oldest is closed.
const MAX_NON_CLIENTS: usize = 64;

impl Server {
    pub(super) fn accept(&mut self, now: Instant) {
        for _ in 0..ACCEPTS_PER_ITERATION {
            let socket = match accept4(
                self.listener.as_fd(),
                SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
            ) {
                Ok(socket) => socket,
                Err(Errno::EAGAIN | Errno::EINTR | Errno::ECONNABORTED) => return,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    let _ = self.epoll.delete(&self.listener);
                    return self.throttled.push((now + WINDOW, None));
                }
            };
            let Ok(peer) = getsockopt(&socket, sockopt::PeerCredentials) else { continue };
            self.last_id += 1;
            let id = self.last_id;
            if self.epoll.add(&socket, Source::Socket.event(id, EpollFlags::EPOLLIN)).is_ok() {
                self.connections.insert(id, Connection::new(socket, peer.pid(), peer.uid(), now));
                self.users.entry(peer.uid()).or_default().push(id);
                self.make_room(peer.uid(), now);
            }
        }
    }

    /// Closes the user's oldest connection that is not a client, if there are too many of those.
    fn make_room(&mut self, uid: u32, now: Instant) {
        let is_non_client = |server: &Server, id: &ClientId| {
            server
                .connections
                .get(id)
                .is_some_and(|it| matches!(it.phase, Phase::AwaitingHello | Phase::Reporting(_)))
        };
        let mut non_clients = self.users[&uid].iter().filter(|id| is_non_client(self, id));
        let (oldest, most) =
            (non_clients.next().copied(), MAX_NON_CLIENTS.min(self.files_per_user / 2));
        if let Some(oldest) = oldest.filter(|_| non_clients.count() >= most) {
            // Its `Hello` may have arrived and not been read yet, so give it that chance first.
            self.serve(oldest, now);
            if is_non_client(self, &oldest) {
                self.disconnect(oldest);
            }
        }
    }

    /// Whether a user may have the daemon open more descriptors.
    pub(super) fn has_room(&self, uid: u32) -> bool {
        let connections = self.users.get(&uid).into_iter().flatten();
        connections.map(|id| self.connections[id].files()).sum::<usize>() < self.files_per_user
    }

    pub(super) fn disconnect(&mut self, id: ClientId) {
        let Some(connection) = self.connections.remove(&id) else { return };
        if let Some(ids) = self.users.get_mut(&connection.uid) {
            ids.retain(|&other| other != id);
            if ids.is_empty() {
                self.users.remove(&connection.uid);
            }
        }
        self.booster.iter_mut().for_each(|booster| booster.dismiss(id));
        if connection.program() != connection.pid
            && let Some(programs) = &self.programs
        {
            programs.remove(id);
        }
        connection.free_threads();
        if let Phase::Active(active) = &connection.phase {
            // The client shares this eventfd, so closing the daemon's copy would not remove it from
            // the epoll set.
            let _ = self.epoll.delete(&active.doorbell);
            self.ledger.remove_client(id);
            tracing::info!(client = id, pid = connection.pid, "left");
        }
        if let (Some(isolator), Phase::Admitting(_) | Phase::Active(_)) =
            (&self.isolator, &connection.phase)
        {
            isolator.dismiss(id, connection.threads());
        }
    }

    /// Counts `events` against a connection, and stops polling it for a while if it is over budget.
    pub(super) fn charge(&mut self, id: ClientId, events: usize, now: Instant) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if let Some(until) = connection.limiter.charge(events, now) {
            self.set_polled(id, false);
            self.throttled.push((until, Some(id)));
        }
    }

    pub(super) fn end_throttling(&mut self, now: Instant) {
        while let Some(due) = self.throttled.iter().position(|&(until, _)| until <= now) {
            match self.throttled.swap_remove(due).1 {
                Some(id) => self.set_polled(id, true),
                None => {
                    _ = self
                        .epoll
                        .add(&self.listener, Source::Listener.event(0, EpollFlags::EPOLLIN))
                }
            }
        }
    }

    /// Stops or resumes polling a client's socket and doorbell. On resuming, epoll reports whatever
    /// arrived meanwhile. It reports a hang-up either way.
    fn set_polled(&self, id: ClientId, is_polled: bool) {
        let Some(connection) = self.connections.get(&id) else { return };
        let Phase::Active(active) = &connection.phase else { return };
        let flags = if is_polled { EpollFlags::EPOLLIN } else { EpollFlags::empty() };
        let _ = self.epoll.modify(&connection.socket, &mut Source::Socket.event(id, flags));
        let _ = self
            .epoll
            .modify(&active.doorbell, &mut Source::Doorbell.event(id, flags | EpollFlags::EPOLLET));
    }
}
