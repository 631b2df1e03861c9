//! Handles a connection's messages: the handshake, and threads enrolling and leaving.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{self, AddressFamily, MsgFlags, Shutdown, SockFlag, SockType};

use super::rate_limit::RateLimiter;
use super::{ClientId, Server, Source};
use crate::daemon::ledger::ClientState;
use crate::daemon::process;
use crate::protocol::{ClientMessage, DaemonMessage, Hello, Page, Slot, VERSION};
use crate::{CpuList, sys};

/// What the rate limiter charges for a message, or for a read of `/proc`. Each takes about as long
/// as this many rings of the doorbell.
const MESSAGE_COST: usize = 8;

pub(super) struct Connection {
    pub(super) socket: OwnedFd,
    pub(super) pid: i32,
    pub(super) uid: u32,
    pub(super) phase: Phase,
    pub(super) limiter: RateLimiter,
}

pub(super) enum Phase {
    AwaitingHello,
    /// It asked for the status. These messages of the report are still to be sent.
    Reporting(VecDeque<Vec<u8>>),
    /// It sent `Hello`, and the isolation thread has yet to admit it to the clients' cgroup.
    Admitting(Box<Hello>),
    Active(Box<ActiveClient>),
}

pub(super) struct ActiveClient {
    pub(super) page: Page,
    /// The eventfd with which the client asks for its page to be read. The client could make a read
    /// of it block, so the daemon never reads it, and watches it edge-triggered.
    pub(super) doorbell: EventFd,
    /// A pidfd for the client. A forked child can keep the socket open after the client has exited,
    /// so the socket alone would not show the exit.
    _exit: Option<OwnedFd>,
    pub(super) name: String,
    pub(super) allowed: CpuList,
    pub(super) threads: BTreeMap<Slot, Thread>,
    /// Incremented for each wake-up, and written to the woken thread's `news` word.
    pub(super) news_version: u64,
    /// The client's count of rings when its page was last read.
    pub(super) rings_read: u32,
    /// The count of rings and the number of allocated cores that were last written to the page.
    pub(super) acknowledged: (u32, usize),
    pub(super) may_boost: bool,
    pub(super) wrapped: Option<Wrapped>,
}

/// The program for which a wrapper takes cores.
pub(super) struct Wrapped {
    pub(super) pid: i32,
    /// The most that it could be granted.
    pub(super) cores: usize,
    /// Those that the booster has been told of.
    pub(super) cpus: CpuList,
}

impl ActiveClient {
    /// The slots that can be granted a core.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        let cores = self.wrapped.as_ref().map_or(0, |wrapped| wrapped.cores);
        self.threads.keys().copied().chain((1..=cores as u16).filter_map(Slot::new))
    }

    /// Wakes the thread in `slot` to read the orders. A wrapper's one thread stands for every slot.
    pub(super) fn wake(&mut self, slot: Slot) {
        let slot = if self.wrapped.is_some() { Slot(0) } else { slot };
        if let Some(thread) = self.threads.get(&slot) {
            self.news_version += 1;
            self.page.set_news(slot, self.news_version);
            // A full socket already holds wake-ups for the thread, so a failed send loses nothing.
            let _ = sys::send(&thread.wake_ups, &[0], &[]);
        }
    }
}

pub(super) struct Thread {
    pub(super) id: i32,
    pub(super) wake_ups: OwnedFd,
}

impl Connection {
    pub(super) fn new(socket: OwnedFd, pid: i32, uid: u32, now: Instant) -> Connection {
        Connection { socket, pid, uid, phase: Phase::AwaitingHello, limiter: RateLimiter::new(now) }
    }

    pub(super) fn active(&mut self) -> Option<&mut ActiveClient> {
        if let Phase::Active(active) = &mut self.phase { Some(active) } else { None }
    }

    /// The process that its cores are for.
    pub(super) fn program(&self) -> i32 {
        let Phase::Active(active) = &self.phase else { return self.pid };
        active.wrapped.as_ref().map_or(self.pid, |wrapped| wrapped.pid)
    }

    pub(super) fn threads(&self) -> Vec<i32> {
        let Phase::Active(active) = &self.phase else { return Vec::new() };
        active.threads.values().map(|thread| thread.id).collect()
    }

    /// The descriptors that count against the user's limit: the socket, doorbell and pidfd, a
    /// socket for each thread, and a wrapped program's pidfd. Connections that are not clients have a separate limit.
    pub(super) fn files(&self) -> usize {
        match &self.phase {
            Phase::AwaitingHello | Phase::Reporting(_) => 0,
            Phase::Admitting(_) => 3,
            Phase::Active(active) => {
                3 + active.threads.len() + usize::from(active.wrapped.is_some())
            }
        }
    }

    /// Clears the client's grants and unpins its threads, in case the process outlives the
    /// connection.
    pub(super) fn free_threads(&self) {
        let Phase::Active(active) = &self.phase else { return };
        active.allowed.iter().for_each(|cpu| active.page.set_order(cpu, None));
        self.threads()
            .into_iter()
            .for_each(|thread| _ = process::move_thread(self.pid, thread, &active.allowed));
    }
}

impl Server {
    /// Handles one message. The socket is level-triggered, so epoll reports any more after other
    /// connections have been served.
    pub(super) fn serve(&mut self, id: ClientId, now: Instant) {
        let Some(connection) = self.connections.get(&id) else { return };
        let (mut buffer, mut cost) = ([0; 512], 1);
        let received =
            socket::recv(connection.socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT);
        let outcome = match (
            &connection.phase,
            received.map(|length| (length, ClientMessage::decode(&buffer[..length]))),
        ) {
            (Phase::Reporting(_), Err(Errno::EAGAIN)) => return self.send_report(id),
            (_, Err(Errno::EAGAIN | Errno::EINTR)) => return,
            (_, Err(_) | Ok((0, _))) => return self.disconnect(id),
            (Phase::AwaitingHello, Ok((_, Some(ClientMessage::Hello(hello))))) => {
                self.handle_hello(id, hello)
            }
            (Phase::AwaitingHello, Ok((_, Some(ClientMessage::Status)))) => {
                return self.begin_report(id);
            }
            (Phase::AwaitingHello, Ok((_, Some(ClientMessage::Incompatible(versions))))) => {
                Err(format!(
                    "it speaks protocol version {VERSION}, and the client {} to {}",
                    versions.start(),
                    versions.end()
                ))
            }
            (Phase::Active(_), Ok((_, Some(ClientMessage::Enroll { slot, thread })))) => {
                self.enroll(id, slot, thread, &mut cost)
            }
            (Phase::Active(_), Ok((_, Some(ClientMessage::Leave { slot })))) => {
                self.remove_thread(id, slot);
                Ok(())
            }
            (Phase::Active(_), Ok((_, Some(ClientMessage::Wrap { program })))) => {
                cost += 20;
                self.wrap(id, program, &mut cost)
            }
            _ => Err("the message makes no sense".to_owned()),
        };
        match outcome {
            Ok(()) => self.charge(id, cost * MESSAGE_COST, now),
            Err(reason) => self.refuse(id, reason),
        }
    }

    fn refuse(&mut self, id: ClientId, reason: String) {
        if let Some(connection) = self.connections.get(&id) {
            tracing::warn!(pid = connection.pid, uid = connection.uid, reason, "refused");
            let _ = sys::send(&connection.socket, &DaemonMessage::Refusal(reason).encode(), &[]);
            self.disconnect(id);
        }
    }

    fn handle_hello(&mut self, id: ClientId, hello: Hello) -> Result<(), String> {
        let Connection { pid, uid, .. } = self.connections[&id];
        let own = nix::unistd::geteuid();
        if pid == 0 {
            return Err("the client is outside the daemon's PID namespace".to_owned());
        } else if !own.is_root() && own.as_raw() != uid {
            return Err(format!("a daemon that is not root serves only its own user, {own}"));
        } else if !self.has_room(uid) {
            return Err(format!("user {uid} has too many connections and threads"));
        }
        let Some(isolator) = &self.isolator else {
            return self.welcome(id, hello).map_err(|error| error.to_string());
        };
        isolator.admit(id, pid, hello.allowed);
        self.connections.get_mut(&id).expect("it was just read").phase =
            Phase::Admitting(Box::new(hello));
        Ok(())
    }

    pub(super) fn handle_admissions(&mut self) {
        while let Some((id, admission)) =
            self.isolator.as_ref().and_then(|isolator| isolator.next_admission())
        {
            let Some(Phase::Admitting(hello)) = self.connections.get(&id).map(|it| &it.phase)
            else {
                continue;
            };
            let hello = admission.map(|allowed| Hello { allowed, ..**hello });
            if let Err(reason) =
                hello.and_then(|hello| self.welcome(id, hello).map_err(|error| error.to_string()))
            {
                self.refuse(id, reason);
            }
        }
    }

    /// Completes the handshake: sends the page and the doorbell, and adds the client to the ledger.
    fn welcome(&mut self, id: ClientId, hello: Hello) -> io::Result<()> {
        let connection = self.connections.get_mut(&id).expect("the caller found it");
        let (Connection { pid, uid, .. }, allowed) = (&*connection, hello.allowed);
        let (pid, uid, exit) = (*pid, *uid, sys::peer_pidfd(connection.socket.as_fd(), *pid)?);
        let ((page, file), doorbell) =
            (Page::create()?, EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        if let Some(exit) = &exit {
            self.epoll.add(exit, Source::Exit.event(id, EpollFlags::EPOLLIN))?;
        }
        self.epoll.add(
            &doorbell,
            Source::Doorbell.event(id, EpollFlags::EPOLLIN | EpollFlags::EPOLLET),
        )?;
        let unfit =
            if hello.no_shared_hypertwins { self.with_unmanaged_twin } else { CpuList::EMPTY };
        let grantable = (allowed & self.ledger.managed()) - unfit;
        let is_cramped = (allowed - self.ledger.managed()).is_empty();
        let booster = self.booster.as_mut();
        let may_boost = booster
            .is_some_and(|booster| booster.admit(id, (pid, uid), hello.most_boosted, is_cramped));
        page.set_may_boost(may_boost);
        let welcome = DaemonMessage::Welcome { grantable, allowed };
        sys::send(
            &connection.socket,
            &welcome.encode(),
            &[file.as_raw_fd(), doorbell.as_raw_fd()],
        )?;

        let (name, threads) = (process::name(pid), BTreeMap::new());
        tracing::info!(client = id, pid, uid, name, may_boost, "joined");
        let active = ActiveClient {
            page,
            doorbell,
            _exit: exit,
            name,
            allowed,
            threads,
            news_version: 0,
            rings_read: 0,
            acknowledged: (0, 0),
            may_boost,
            wrapped: None,
        };
        connection.phase = Phase::Active(Box::new(active));
        self.ledger.add_client(
            id,
            ClientState::new(uid, &Hello { allowed: grantable, ..hello }, self.caps.limits_of(uid)),
        );
        Ok(())
    }

    /// Answers `Enroll`. A refused thread leaves the connection open. This fails, and so ends the
    /// connection, only if the answer cannot be sent, as when the client is not reading.
    fn enroll(
        &mut self,
        id: ClientId,
        slot: Slot,
        claimed: i32,
        cost: &mut usize,
    ) -> Result<(), String> {
        let enrolled = self.add_thread(id, slot, claimed, cost);
        let socket = &self.connections[&id].socket;
        let sent = match enrolled {
            Ok(their_end) => {
                sys::send(socket, &DaemonMessage::Enrolled.encode(), &[their_end.as_raw_fd()])
            }
            Err(reason) => sys::send(socket, &DaemonMessage::Refusal(reason).encode(), &[]),
        };
        sent.map_err(|error| format!("cannot answer: {error}"))
    }

    fn add_thread(
        &mut self,
        id: ClientId,
        slot: Slot,
        claimed: i32,
        cost: &mut usize,
    ) -> Result<OwnedFd, String> {
        let Connection { pid, uid, .. } = self.connections[&id];
        let thread = process::find_thread(pid, claimed, cost)
            .ok_or(format!("thread {claimed} is not the client's"))?;
        if !self.has_room(uid) {
            return Err(format!("user {uid} has too many connections and threads"));
        }
        let mut same_process = self.users[&uid]
            .iter()
            .map(|id| &self.connections[id])
            .filter(|other| other.pid == pid);
        let is_enrolled = same_process.any(|other| other.threads().contains(&thread));
        let active = self
            .connections
            .get_mut(&id)
            .and_then(Connection::active)
            .expect("the caller found it");
        if is_enrolled || active.threads.contains_key(&slot) {
            return Err(format!("thread {claimed}, or its slot, is enrolled already"));
        }
        let pair =
            socket::socketpair(AddressFamily::Unix, SockType::Stream, None, SockFlag::SOCK_CLOEXEC);
        let (wake_ups, their_end) = pair.map_err(|error| error.to_string())?;
        // Make the socket one-way, so that the client cannot send data or descriptors on it.
        socket::shutdown(wake_ups.as_raw_fd(), Shutdown::Read)
            .map_err(|error| error.to_string())?;
        active.threads.insert(slot, Thread { id: thread, wake_ups });
        if let Some(isolator) = &self.isolator {
            isolator.set_enrolled(thread, true);
        }
        self.unpin(id, slot);
        Ok(their_end)
    }

    pub(super) fn remove_thread(&mut self, id: ClientId, slot: Slot) {
        self.ledger.forget_thread(id, slot);
        self.booster.iter_mut().for_each(|booster| booster.unboost(id, slot));
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let pid = connection.pid;
        let Some(active) = connection.active() else { return };
        if let Some(thread) = active.threads.remove(&slot) {
            let _ = process::move_thread(pid, thread.id, &active.allowed);
            if let Some(isolator) = &self.isolator {
                isolator.set_enrolled(thread.id, false);
            }
            // Closing the socket tells the thread that the daemon has stopped setting its affinity,
            // so it must come last.
            drop(thread.wake_ups);
        }
    }
}
