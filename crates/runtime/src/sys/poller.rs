//! Where a worker sleeps, and how it is woken.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::time::TimeSpec;

use crate::primitives::lock;

const DOORBELL: u64 = 0;
const SOCKET: u64 = 1;

/// An epoll set with a doorbell in it.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Epoll,
    doorbell: EventFd,
    socket: Mutex<Option<OwnedFd>>,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Poller> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        // An edge is reported for each ring, so the sleeper never has to read the counter.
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

    /// Sleeps until the doorbell rings or `timeout` passes. It may return early.
    pub(crate) fn wait(&self, timeout: Option<Duration>) {
        let events = &mut [EpollEvent::empty(); 2];
        let ready = self.wait_for_events(events, timeout).unwrap_or(0);
        if events[..ready].iter().any(|event| event.data() == SOCKET)
            && let Some(socket) = &*lock(&self.socket)
        {
            let _ = recv(socket.as_raw_fd(), &mut [0; 1024], MsgFlags::MSG_DONTWAIT);
        }
    }

    fn wait_for_events(
        &self,
        events: &mut [EpollEvent],
        timeout: Option<Duration>,
    ) -> nix::Result<usize> {
        static KERNEL_HAS_PWAIT2: AtomicBool = AtomicBool::new(true);
        let Some(timeout) = timeout.map(TimeSpec::from_duration) else {
            return self.epoll.wait(events, EpollTimeout::NONE);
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

/// Asks for this thread's timeouts on time. By default the kernel may delay each by 50 µs.
pub(crate) fn sharpen_timeouts() {
    let _ = nix::sys::prctl::set_timerslack(1);
}
