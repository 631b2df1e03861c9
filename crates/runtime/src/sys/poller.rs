//! The epoll set in which a worker sleeps, and the eventfd by which other threads wake it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, ptr};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::time::TimeSpec;

use super::atomics::lock;

/// The epoll keys of the two ways to wake the thread. Lower keys belong to the user's descriptors.
const SOCKET: u64 = u64::MAX - 1;
const DOORBELL: u64 = u64::MAX;
const MOST_EVENTS: usize = 512;

/// An epoll set that always holds an eventfd, the *doorbell*, which ends a wait when it is written.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Epoll,
    doorbell: EventFd,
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
        let of_descriptors = events.filter(|event| event.data() < SOCKET);
        of_descriptors.map(|event| (event.data() as usize, Readiness(event.events())))
    }

    fn has(&self, key: u64) -> bool {
        self.room[..self.count].iter().any(|event| event.data() == key)
    }
}

impl Poller {
    pub(crate) fn new() -> io::Result<Poller> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        // Edge-triggered epoll reports every write, so the counter never has to be read.
        epoll
            .add(&doorbell, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, DOORBELL))?;
        Ok(Poller { epoll, doorbell, socket: Mutex::new(None) })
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

    pub(crate) fn modify(
        &self,
        fd: BorrowedFd<'_>,
        key: usize,
        interest: Interest,
    ) -> io::Result<()> {
        Ok(self.epoll.modify(fd, &mut interest.event(key))?)
    }

    pub(crate) fn remove(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(self.epoll.delete(fd)?)
    }

    /// Sleeps until there is an event, the doorbell rings or `timeout` passes. It may return early.
    pub(crate) fn wait(&self, timeout: Option<Duration>, events: &mut Events) {
        events.room.resize(MOST_EVENTS, EpollEvent::empty());
        events.count = self.wait_for_events(&mut events.room, timeout).unwrap_or(0);
        if events.has(SOCKET)
            && let Some(socket) = &*lock(&self.socket)
        {
            let _ = recv(socket.as_raw_fd(), &mut [0; 1024], MsgFlags::MSG_DONTWAIT);
        }
    }

    pub(crate) fn poll(&self, events: &mut Events) {
        self.wait(Some(Duration::ZERO), events);
    }

    /// As [`poll`](Self::poll), from a thread other than the owner. Each event is reported only
    /// once, so if this consumes a wake-up that was meant for the owner, it rings again.
    pub(crate) fn poll_for_owner(&self, events: &mut Events) {
        self.poll(events);
        if events.has(DOORBELL) || events.has(SOCKET) {
            self.ring();
        }
    }

    fn wait_for_events(
        &self,
        events: &mut [EpollEvent],
        timeout: Option<Duration>,
    ) -> nix::Result<usize> {
        static KERNEL_HAS_PWAIT2: AtomicBool = AtomicBool::new(true);
        let timeout = match timeout {
            None => return self.epoll.wait(events, EpollTimeout::NONE),
            Some(Duration::ZERO) => return self.epoll.wait(events, EpollTimeout::ZERO),
            Some(timeout) => TimeSpec::from_duration(timeout),
        };
        if KERNEL_HAS_PWAIT2.load(Relaxed) {
            match self.pwait2(events, &timeout) {
                // Linux before 5.11, or a seccomp profile of that age.
                Err(Errno::ENOSYS | Errno::EPERM) => KERNEL_HAS_PWAIT2.store(false, Relaxed),
                result => return result,
            }
        }
        ppoll(&mut [PollFd::new(self.epoll.0.as_fd(), PollFlags::POLLIN)], Some(timeout), None)?;
        self.epoll.wait(events, EpollTimeout::ZERO)
    }

    fn pwait2(&self, events: &mut [EpollEvent], timeout: &TimeSpec) -> nix::Result<usize> {
        let (epoll, room) = (self.epoll.0.as_raw_fd(), events.len());
        let (events, timeout) = (events.as_mut_ptr(), ptr::from_ref(timeout.as_ref()));
        let no_mask = ptr::null::<libc::sigset_t>();
        // SAFETY: K1; `EpollEvent` is a transparent `epoll_event`.
        let ready = unsafe {
            libc::syscall(libc::SYS_epoll_pwait2, epoll, events, room, timeout, no_mask, 0usize)
        };
        Errno::result(ready).map(|count| count as usize)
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
