//! The `run` command, which takes cores for a program that knows nothing of the daemon.
//!
//! It starts a helper, and then executes the program under its own process id. The helper is the client, which the daemon
//! calls a *wrapper*. It measures and confines the program, and ends when that does.

mod demand;
mod tree;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use demand::Demand;
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::time::TimeValLike;
use tree::Tree;

use super::process;
use crate::client::{DaemonSocket, Rendezvous, Session};
use crate::protocol::Slot;
use crate::sys::launch;
use crate::{CpuList, Error, Options, Priority, sys};

const SAMPLE_PERIOD: Duration = Duration::from_millis(100);
/// A sample of a program with many threads is slow, so the next waits at least this many times as long.
const REST_AFTER_SAMPLE: u32 = 200;
/// The pauses before connecting again.
const SHORT_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(4);

pub(super) struct Run {
    pub(super) options: Options,
    pub(super) cores: RangeInclusive<usize>,
    pub(super) priority: Priority,
    pub(super) command: Vec<OsString>,
}

/// A connection in which the helper's thread is enrolled, so that the daemon keeps it on the shared CPUs.
struct Link {
    session: Session,
    wake_ups: OwnedFd,
}

impl Run {
    /// If the program cannot be run, this exits as a shell would.
    pub(super) fn run(&self) -> ! {
        if let Err(error) = self.start_helper() {
            warn(format_args!("the program will have no cores of its own: {error}"));
        } else if let Err(error) = DaemonSocket::open(&self.options) {
            warn(format_args!("the program has no cores of its own for now: {error}"));
        }
        let error = launch::execute(&self.command);
        warn(format_args!("cannot run {:?}: {error}", self.command[0]));
        std::process::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }

    fn start_helper(&self) -> io::Result<()> {
        if !sys::seccomp::may_schedule() {
            return Err(io::Error::other("a seccomp filter forbids setting an affinity"));
        }
        let program = std::process::id() as i32;
        let (allowed, pidfd, tree) = (sys::affinity(0)?, sys::pidfd(program)?, Tree::new(program));
        launch::detach(move || {
            // Whatever the program closes or leaves must be free.
            let files = Vec::from_iter(process::numbers_in("/proc/self/fd".to_owned()));
            files
                .into_iter()
                .filter(|&it| it != pidfd.as_raw_fd())
                .for_each(|it| _ = nix::unistd::close(it));
            if self.options.sockets().iter().all(|socket| socket.is_absolute()) {
                let _ = std::env::set_current_dir("/");
            }
            self.help(program, allowed, tree, &Rendezvous::until_exit_of(pidfd));
        })
    }

    fn help(&self, program: i32, mut allowed: CpuList, mut tree: Tree, rendezvous: &Rendezvous) {
        while let Some(session) = rendezvous.await_daemon(&self.options, || allowed, |_| ()) {
            // Isolation may have narrowed the mask that was read.
            allowed = session.allowed();
            let served = Link::new(session)
                .and_then(|link| self.serve(&link, program, &mut tree, rendezvous));
            tree.release(allowed);
            let _ = sys::set_affinity(0, &allowed);
            let pause = if matches!(served, Err(Error::Refused { .. })) {
                PAUSE_AFTER_REFUSAL
            } else {
                SHORT_PAUSE
            };
            if !rendezvous.wait(None, Some(Instant::now() + pause)) {
                break;
            }
        }
    }

    /// Returns once the program has ended, or the connection has.
    fn serve(
        &self,
        link: &Link,
        program: i32,
        tree: &mut Tree,
        rendezvous: &Rendezvous,
    ) -> Result<(), Error> {
        let Link { session, wake_ups } = link;
        session.wrap(program)?;
        (1..=session.grantable().len() as u16).for_each(|slot| session.set_rank(Slot(slot), 1));
        let (mut demand, mut next_sample) = (Demand::default(), Instant::now());
        loop {
            let (now, used) = (Instant::now(), cpu_time());
            let (is_sample, mut must_ring) = (now >= next_sample, false);
            if is_sample {
                let wanted = demand
                    .cores(now, tree.sample(now))
                    .clamp(*self.cores.start(), *self.cores.end());
                let at_level = |level| if level == self.priority.index() { wanted } else { 0 };
                must_ring = session.set_requests(std::array::from_fn(at_level));
            }
            let (recalled, kept): (Vec<_>, Vec<_>) =
                session.grants().partition(|it| it.must_release);
            let kept: CpuList = kept.iter().map(|grant| grant.cpu).collect();
            // The program leaves a core before it is released.
            tree.follow(kept, sys::affinity(0)?, session.may_boost());
            recalled.iter().for_each(|grant| session.release(grant));
            if must_ring || !recalled.is_empty() {
                session.ring();
            }
            if is_sample {
                let cost = cpu_time() - used;
                next_sample = now + SAMPLE_PERIOD.max(REST_AFTER_SAMPLE * cost);
            }
            if !rendezvous.wait(Some((wake_ups.as_fd(), PollFlags::POLLIN)), Some(next_sample)) {
                return Ok(());
            }
            match recv(wake_ups.as_raw_fd(), &mut [0; 512], MsgFlags::MSG_DONTWAIT) {
                Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR) => {}
                _ => return Err(Error::Disconnected),
            }
        }
    }
}

impl Link {
    fn new(session: Session) -> Result<Link, Error> {
        let (_, wake_ups) = session.enroll(nix::unistd::gettid().as_raw())?;
        Ok(Link { session, wake_ups })
    }
}

fn cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).map(|it| it.user_time() + it.system_time());
    Duration::from_micros(usage.map_or(0, |it| it.num_microseconds() as u64))
}

/// Unlike `eprintln`, it does not panic if the stream is closed.
fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "arachne-arbiter: {message}");
}
