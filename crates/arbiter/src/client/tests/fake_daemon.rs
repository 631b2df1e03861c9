//! A stand-in for the daemon, which takes each step when a test says so.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};

use crate::protocol::{ClientMessage, DaemonMessage, Order, Page, Slot};
use crate::{CpuList, Options, sys};

/// The only CPU that the fake daemon grants. It pins no thread.
pub(super) const CPU: usize = 0;
const LIMIT_MS: u16 = 60_000;

#[track_caller]
pub(super) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed().as_millis() < LIMIT_MS.into(), "timed out waiting until {what}");
        thread::sleep(Duration::from_micros(100));
    }
}

fn await_input(file: &OwnedFd) {
    assert_eq!(poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], LIMIT_MS), Ok(1));
}

pub(super) struct FakeListener {
    socket: OwnedFd,
    directory: tempfile::TempDir,
}

impl FakeListener {
    pub(super) fn open() -> FakeListener {
        let socket =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None);
        let listener =
            FakeListener { socket: socket.unwrap(), directory: tempfile::tempdir().unwrap() };
        socket::bind(listener.socket.as_raw_fd(), &UnixAddr::new(&listener.path()).unwrap())
            .unwrap();
        socket::listen(&listener.socket, Backlog::MAXCONN).unwrap();
        listener
    }

    pub(super) fn path(&self) -> PathBuf {
        self.directory.path().join("socket")
    }

    pub(super) fn options(&self) -> Options {
        Options::new().socket(self.path())
    }

    /// Accepts the next connection, and reads its `Hello`.
    pub(super) fn accept(&self) -> OwnedFd {
        await_input(&self.socket);
        let socket = socket::accept4(self.socket.as_fd(), SockFlag::SOCK_CLOEXEC).unwrap();
        assert!(matches!(next_message(&socket), ClientMessage::Hello(_)));
        socket
    }

    pub(super) fn welcome(&self) -> FakeDaemon {
        let (socket, (page, file)) = (self.accept(), Page::create().unwrap());
        let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC).unwrap();
        let welcome =
            DaemonMessage::Welcome { grantable: CpuList::from_iter([CPU]), allowed: CpuList::ALL };
        sys::send(&socket, &welcome.encode(), &[file.as_raw_fd(), doorbell.as_raw_fd()]).unwrap();
        FakeDaemon { socket, page }
    }
}

pub(super) fn next_message(socket: &OwnedFd) -> ClientMessage {
    let mut buffer = [0; 512];
    await_input(socket);
    let length = socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()).unwrap();
    ClientMessage::decode(&buffer[..length]).unwrap()
}

pub(super) struct FakeDaemon {
    pub(super) socket: OwnedFd,
    pub(super) page: Page,
}

impl FakeDaemon {
    /// Enrolls the first thread, and returns the daemon's end of its wake-up socket.
    pub(super) fn enroll(&self) -> UnixStream {
        assert!(matches!(next_message(&self.socket), ClientMessage::Enroll { slot: Slot(0), .. }));
        let (ours, theirs) = UnixStream::pair().unwrap();
        sys::send(&self.socket, &DaemonMessage::Enrolled.encode(), &[theirs.as_raw_fd()]).unwrap();
        ours
    }

    pub(super) fn grant(&self, serial: u32) {
        self.page.set_order(CPU, Some(Order { serial, slot: Some(Slot(0)), must_release: false }));
    }

    pub(super) fn released(&self) -> Option<u32> {
        self.page.reply(CPU).filter(|reply| reply.is_released).map(|reply| reply.serial)
    }
}
