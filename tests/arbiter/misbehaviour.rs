//! Clients that break the protocol cost the others nothing, and leak nothing.
//!
//! They write version 1 of the protocol by hand, which also keeps that version from changing.

use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use arachne_arbiter::{CpuList, Priority};
use nix::sys::signal::Signal;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
    UnixAddr,
};
use support::daemon::Daemon;
use support::hold_until;
use support::process::cpus_allowed_for;

use crate::one_core;

struct Raw(OwnedFd);

impl Raw {
    fn connect(daemon: &Daemon) -> Raw {
        let socket =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)
                .unwrap();
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(&daemon.socket()).unwrap()).unwrap();
        Raw(socket)
    }

    /// Returns the page and the doorbell too.
    fn join(daemon: &Daemon) -> (Raw, File, File) {
        let raw = Raw::connect(daemon);
        let (welcome, files) = raw.ask(&hello(1));
        let [page, doorbell] = files.try_into().unwrap();
        assert_eq!(welcome[..3], [1, 1, 0]);
        (raw, page, doorbell)
    }

    fn send(&self, message: &[u8], files: &[RawFd]) {
        let (control, flags) =
            ([ControlMessage::ScmRights(files)], MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT);
        let _ = socket::sendmsg::<()>(
            self.0.as_raw_fd(),
            &[IoSlice::new(message)],
            &control[..files.len().min(1)],
            flags,
            None,
        );
    }

    fn ask(&self, message: &[u8]) -> (Vec<u8>, Vec<File>) {
        self.send(message, &[]);
        let (mut buffer, mut control) = (vec![0; 1024], nix::cmsg_space!([RawFd; 2]));
        let parts = &mut [IoSliceMut::new(&mut buffer)];
        let answer = socket::recvmsg::<()>(
            self.0.as_raw_fd(),
            parts,
            Some(&mut control),
            MsgFlags::MSG_CMSG_CLOEXEC,
        )
        .unwrap();
        // SAFETY: the kernel has just made these descriptors for this process.
        let own = |fd| unsafe { File::from_raw_fd(fd) };
        let files = match answer.cmsgs().unwrap().next() {
            Some(ControlMessageOwned::ScmRights(files)) => files.into_iter().map(own).collect(),
            _ => Vec::new(),
        };
        let length = answer.bytes;
        (buffer[..length].to_vec(), files)
    }

    #[track_caller]
    fn assert_refused(&self, message: &[u8], expected: &str) {
        let answer = self.ask(message).0;
        assert!(
            answer[0] == 0 && String::from_utf8_lossy(&answer).contains(expected),
            "{answer:?}"
        );
    }
}

fn hello(version: u8) -> Vec<u8> {
    [&b"\x01arachne"[..], &[version, 0, version, 0, 0], &[0xFF; 128]].concat()
}

fn enroll(slot: u8, thread: i32) -> Vec<u8> {
    [&[3, slot, 0][..], &thread.to_le_bytes()].concat()
}

/// While what `misbehave` returns is alive, a good client must get the core. Afterwards the daemon
/// must hold no more than it did.
fn withstands<T>(misbehave: impl FnOnce(&Daemon) -> T) {
    let (daemon, cpu): (_, CpuList) = one_core(&[]);
    let held = || {
        let mappings = fs::read_to_string(format!("/proc/{}/maps", daemon.process.pid())).unwrap();
        let files = fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap().count();
        (files, mappings.matches("memfd:").count())
    };
    let before = held();
    let evidence = misbehave(&daemon);
    let good = || {
        // On a busy machine, a handshake behind a flood can time out.
        let (options, mut client) = (arachne_arbiter::Options::new().socket(daemon.socket()), None);
        hold_until("a good client is let in", || {
            client = arachne_arbiter::Client::connect_with(&options).ok();
            client.is_some()
        });
        let client = client.unwrap();
        client.request(1, Priority::HIGHEST);
        let mut thread = client.enroll_current_thread().unwrap();
        assert!(
            thread
                .wait_for_core_timeout(support::PATIENCE)
                .unwrap()
                .is_some_and(|core| cpu.contains(core.cpu()))
        );
    };
    std::thread::scope(|scope| _ = scope.spawn(good));
    drop(evidence);
    hold_until("nothing is leaked", || held() <= before && daemon.status()["clients"][0].is_null());
}

#[test]
fn silence_and_a_flood_of_connections() {
    withstands(|daemon| {
        (0..3000).for_each(|_| Raw::connect(daemon).send(&hello(1), &[]));
        (0..300).map(|_| Raw::connect(daemon)).collect::<Vec<_>>()
    });
}

#[test]
fn garbage_another_version_and_descriptors() {
    withstands(|daemon| {
        Raw::connect(daemon).assert_refused(&hello(2), "version 1, and the client 2 to 2");
        Raw::connect(daemon).assert_refused(b"GET / HTTP/1.1", "no sense");
        Raw::connect(daemon).assert_refused(&enroll(0, 1), "no sense");
        Raw::join(daemon).0.assert_refused(&hello(1), "no sense");
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let garbage: Vec<_> = (0..random.usize(..600)).map(|_| random.u8(..6)).collect();
            Raw::join(daemon).0.send(&garbage, &[]);
        }
        let (raw, page, _) = Raw::join(daemon);
        raw.send(&[4, 0, 0], &[page.as_raw_fd(); 253]);
        raw
    });
}

#[test]
fn a_thread_that_is_not_theirs() {
    withstands(|daemon| {
        let (raw, bystander) = (Raw::join(daemon), daemon.cast(&["hog"]));
        let before = cpus_allowed_for(bystander.pid());
        for thread in [bystander.pid(), daemon.process.pid(), 0, -1, i32::MAX] {
            raw.0.assert_refused(&enroll(0, thread), "not the client's");
        }
        assert_eq!(cpus_allowed_for(bystander.pid()), before);
        raw
    });
}

#[test]
fn scribbles_on_the_page_and_a_jammed_doorbell() {
    withstands(|daemon| {
        let (raw, page, mut doorbell) = Raw::join(daemon);
        let (_, wake_ups) = raw.ask(&enroll(0, support::process::kernel_thread()));
        assert!(page.set_len(0).is_err() && page.set_len(1 << 30).is_err());
        let (mut bytes, mut random) =
            (vec![0; page.metadata().unwrap().len() as usize], fastrand::Rng::with_seed(2));
        for _ in 0..100 {
            random.fill(&mut bytes);
            page.write_all_at(&bytes, 0).unwrap();
            doorbell.write_all(&1u64.to_ne_bytes()).unwrap();
            std::thread::sleep(Duration::from_micros(100));
        }
        // One core at the lowest priority, which it will never release.
        bytes.fill(0);
        (bytes[8 * 8], bytes[8 * 8 + 1], bytes[64 * 8]) = (1 << 7, 1, 1);
        page.write_all_at(&bytes, 0).unwrap();
        (0..50_000).for_each(|_| doorbell.write_all(&1u64.to_ne_bytes()).unwrap());
        hold_until("it has the core", || !daemon.cpus_of(std::process::id() as i32).is_empty());
        std::io::Read::read_exact(&mut doorbell, &mut [0; 8]).unwrap();
        doorbell.write_all(&(u64::MAX - 1).to_ne_bytes()).unwrap();
        nix::fcntl::fcntl(&doorbell, nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::empty()))
            .unwrap();
        (raw, doorbell, wake_ups)
    });
}

#[test]
fn questions_whose_answers_are_never_read() {
    withstands(|daemon| {
        let (member, asker) = (Raw::join(daemon), Raw::connect(daemon));
        asker.send(b"\x02arachne\x01\x00\x01\x00", &[]);
        (0..5000).for_each(|_| member.0.send(&enroll(0, 0), &[]));
        (member, asker)
    });
}

#[test]
fn being_stopped_or_killed_at_any_step() {
    withstands(|daemon| {
        let interrupted = |step: u64| {
            let client = daemon.cast(if step % 4 < 2 {
                &["holder", "2", "polite"]
            } else {
                &["program", "2", "2"]
            });
            std::thread::sleep(Duration::from_micros(step * 200));
            client.signal(if step.is_multiple_of(2) { Signal::SIGKILL } else { Signal::SIGSTOP });
            client
        };
        (0..40).map(interrupted).collect::<Vec<_>>()
    });
}
