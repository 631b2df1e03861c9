//! The epoll set in which a worker sleeps, and the eventfd by which other threads wake it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::atomics::lock;

/// The epoll keys of the three ways to wake the thread. Lower keys belong to the user's descriptors.
const ALARM: u64 = u64::MAX - 2;
const SOCKET: u64 = u64::MAX - 1;
const DOORBELL: u64 = u64::MAX;
const MOST_EVENTS: usize = 512;
const LONGEST_ALARM: Duration = Duration::from_secs(1 << 32);

/// An epoll set that always holds an eventfd, the *doorbell*, which ends a wait when it is written.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Epoll,
    doorbell: EventFd,
    /// The kernel makes epoll's own timeout late by 0.1% of its length, or by the thread's timer
    /// slack. Lowering the slack would pass to every thread and child that this thread starts.
    alarm: TimerFd,
    socket: Mutex<Option<OwnedFd>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Interest {
    Read,
    Write,
    Both,
}

impl Interest {
    fn event(self, key: usize) -> EpollEvent {
        let read = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLPRI;
        let flags = match self {
            Interest::Read => read,
            Interest::Write => EpollFlags::EPOLLOUT,
            Interest::Both => read | EpollFlags::EPOLLOUT,
        };
        EpollEvent::new(flags | EpollFlags::EPOLLET, key as u64)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Readiness(EpollFlags);

impl Readiness {
    const BROKEN: EpollFlags = EpollFlags::EPOLLERR.union(EpollFlags::EPOLLHUP);

    pub(crate) fn may_read(self) -> bool {
        self.0.contains(EpollFlags::EPOLLIN) || self.is_exceptional()
    }

    pub(crate) fn may_write(self) -> bool {
        self.0.intersects(EpollFlags::EPOLLOUT | Self::BROKEN)
    }

    pub(crate) fn is_exceptional(self) -> bool {
        self.0.intersects(EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLPRI | Self::BROKEN)
    }
}

/// What one wait reported.
#[derive(Default)]
pub(crate) struct Events {
    room: Vec<EpollEvent>,
    count: usize,
}

impl Events {
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Takes the key and readiness of each of the user's descriptors that had an event.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = (usize, Readiness)> {
        let events = self.room[..std::mem::take(&mut self.count)].iter();
        let of_descriptors = events.filter(|event| event.data() < ALARM);
        of_descriptors.map(|event| (event.data() as usize, Readiness(event.events())))
    }

    /// Whether any was meant to wake the set's own thread.
    pub(crate) fn has_wake_up(&self) -> bool {
        self.room[..self.count].iter().any(|event| event.data() >= ALARM)
    }

    fn has(&self, key: u64) -> bool {
        self.room[..self.count].iter().any(|event| event.data() == key)
    }
}

impl Poller {
    pub(crate) fn new() -> io::Result<Poller> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        // Edge-triggered epoll reports every write and expiry, so neither ever has to be read.
        let edges = |key| EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, key);
        epoll.add(&doorbell, edges(DOORBELL))?;
        epoll.add(&alarm, edges(ALARM))?;
        Ok(Poller { epoll, doorbell, alarm, socket: Mutex::new(None) })
    }

    /// Ends the current wait, or else the next.
    pub(crate) fn ring(&self) {
        self.doorbell.write(1).expect("an eventfd counts to 2^64");
    }

    /// Makes data on `socket` end a wait too. The data is discarded.
    pub(crate) fn also_wake_on(&self, socket: OwnedFd) -> io::Result<()> {
        let mut current = lock(&self.socket);
        self.epoll
            .add(&socket, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, SOCKET))?;
        *current = Some(socket);
        Ok(())
    }

    pub(crate) fn add(&self, fd: BorrowedFd<'_>, key: usize, interest: Interest) -> io::Result<()> {
        Ok(self.epoll.add(fd, interest.event(key))?)
    }

    /// If `fd` has come to name a file that is not in the set, this adds it.
    pub(crate) fn modify(
        &self,
        fd: BorrowedFd<'_>,
        key: usize,
        interest: Interest,
    ) -> io::Result<()> {
        match self.epoll.modify(fd, &mut interest.event(key)) {
            Err(Errno::ENOENT) => self.add(fd, key, interest),
            modified => Ok(modified?),
        }
    }

    pub(crate) fn remove(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(self.epoll.delete(fd)?)
    }

    /// Makes a wait end `after` this long, in place of any earlier alarm.
    pub(crate) fn set_alarm(&self, after: Option<Duration>) {
        // A time of zero cancels the alarm, and the kernel refuses one that overflows.
        let after = after.unwrap_or_default().min(LONGEST_ALARM);
        let expiration = Expiration::OneShot(TimeSpec::from_duration(after));
        self.alarm.set(expiration, TimerSetTimeFlags::empty()).expect("the time is valid");
    }

    /// Sleeps until there is an event, or the doorbell or the alarm rings. It may return early.
    pub(crate) fn wait(&self, events: &mut Events) {
        self.collect(EpollTimeout::NONE, events);
    }

    fn collect(&self, timeout: EpollTimeout, events: &mut Events) {
        events.room.resize(MOST_EVENTS, EpollEvent::empty());
        events.count = self.epoll.wait(&mut events.room, timeout).unwrap_or(0);
        if events.has(SOCKET)
            && let Some(socket) = &*lock(&self.socket)
        {
            let _ = recv(socket.as_raw_fd(), &mut [0; 1024], MsgFlags::MSG_DONTWAIT);
        }
    }

    pub(crate) fn poll(&self, events: &mut Events) {
        self.collect(EpollTimeout::ZERO, events);
    }

    /// Whether a poll would find an event. It consumes none.
    pub(crate) fn has_events(&self) -> bool {
        is_ready_now(self.epoll.0.as_fd(), Interest::Read).unwrap_or(true)
    }
}

/// Removes this thread's timer slack, by which the kernel may delay each timeout by 50 µs.
pub(crate) fn sharpen_timeouts() {
    let _ = nix::sys::prctl::set_timerslack(1);
}

/// Whether a call in this direction would return at once, with data, an end or an error.
pub(crate) fn is_ready_now(fd: BorrowedFd<'_>, interest: Interest) -> io::Result<bool> {
    let flags = PollFlags::from_bits_retain(interest.event(0).events().bits() as _);
    Ok(nix::poll::poll(&mut [PollFd::new(fd, flags)], 0u8)? > 0)
}

pub(crate) fn has_hung_up(fd: BorrowedFd<'_>) -> io::Result<bool> {
    let flags = PollFlags::from_bits_retain(libc::POLLRDHUP);
    Ok(nix::poll::poll(&mut [PollFd::new(fd, flags)], 0u8)? > 0)
}

/// Fails for what epoll cannot watch, such as a regular file.
pub(crate) fn check_pollable(fd: BorrowedFd<'_>) -> io::Result<()> {
    match Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.add(fd, EpollEvent::empty()) {
        Err(Errno::EPERM) => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "this descriptor cannot be polled; for regular files, use arachne::fs",
        )),
        added => Ok(added?),
    }
}
