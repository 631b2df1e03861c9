//! The `run` command, a *wrapper* that takes cores for a program which knows nothing of the daemon.
//!
//! The main thread talks to the daemon and confines the program. A second passes on signals, and waits for
//! the program to end.

mod child;
mod demand;
mod tree;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use child::{Child, Inherited, Signals};
use demand::Demand;
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::resource::UsageWho;
use nix::sys::socket::{MsgFlags, recv};
use tree::Tree;

use super::Failure;
use crate::client::{Rendezvous, Session};
use crate::protocol::Slot;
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

/// A connection in which the main thread is enrolled, so that the daemon keeps it on the shared CPUs.
struct Link {
    session: Session,
    wake_ups: OwnedFd,
}

impl Run {
    /// Exits as the program does, unless that cannot be started.
    pub(super) fn run(&self) -> Result<(), Failure> {
        let cannot_start = |error| format!("cannot start: {error}");
        let (inherited, allowed) = (Inherited::list(), sys::affinity(0).map_err(cannot_start)?);
        let rendezvous = Arc::new(Rendezvous::new().map_err(cannot_start)?);
        let mut first = Some(Session::connect(&self.options, allowed).and_then(Link::new));
        let (signals, ended) = (Signals::block().map_err(cannot_start)?, Arc::clone(&rendezvous));
        let child = Child::start(&self.command, (signals, inherited), move || ended.cancel())
            .map_err(cannot_start)?;

        let (mut tree, mut has_warned) = (Tree::default(), false);
        let next = || rendezvous.await_daemon(&self.options, || allowed, |_| ()).map(Link::new);
        let pause = |length| rendezvous.wait(None, Some(Instant::now() + length));
        while let Some(link) = first.take().or_else(next) {
            let served =
                link.and_then(|link| self.serve(&link, child.pid(), &mut tree, &rendezvous));
            tree.release(allowed);
            let _ = sys::set_affinity(0, &allowed);
            let Err(error) = served else { break };
            // A program that has just ended is refused, which is not worth a word.
            let is_refusal = matches!(error, Error::Refused { .. });
            if (!is_refusal || pause(SHORT_PAUSE)) && !std::mem::replace(&mut has_warned, true) {
                child::warn(format_args!("the program has no cores of its own for now: {error}"));
            }
            if !pause(if is_refusal { PAUSE_AFTER_REFUSAL } else { SHORT_PAUSE }) {
                break;
            }
        }
        child.exit_alike()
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
            let (now, used) = (Instant::now(), tree::usage(UsageWho::RUSAGE_THREAD));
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
                let cost = tree::usage(UsageWho::RUSAGE_THREAD) - used;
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
