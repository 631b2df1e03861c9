//! The event loop.

mod actions;
mod admission;
mod connection;
mod rate_limit;
mod report;
mod wrappers;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::Failure;
use super::boost::{Booster, Programs};
use super::caps::Caps;
use super::isolation::Isolator;
use super::ledger::{ClientId, Ledger};
use super::listener::Listener;
use crate::CpuList;
use crate::protocol::Slot;
use crate::topology::Topology;
use connection::Connection;
use rate_limit::DutyCycle;

/// What an epoll event is about. An event's token has this in its low three bits, and a
/// connection's id above them.
#[derive(Clone, Copy)]
enum Source {
    Listener,
    Signals,
    Isolator,
    Socket,
    Doorbell,
    Exit,
}

impl Source {
    const ALL: [Source; 6] = [
        Source::Listener,
        Source::Signals,
        Source::Isolator,
        Source::Socket,
        Source::Doorbell,
        Source::Exit,
    ];

    fn event(self, id: ClientId, flags: EpollFlags) -> EpollEvent {
        EpollEvent::new(flags, id << 3 | self as u64)
    }
}

pub(super) struct Server {
    epoll: Epoll,
    listener: Listener,
    _signals: SignalFd,
    ledger: Ledger,
    /// The CPUs of `--cpus`, unmanaged ones included.
    machine: Topology,
    /// Managed CPUs whose hypertwin is unmanaged. Anything may run on that twin, so a client with
    /// `no_shared_hypertwins` cannot have these.
    with_unmanaged_twin: CpuList,
    caps: Caps,
    isolator: Option<Isolator>,
    booster: Option<Booster>,
    /// Started by the first wrapper.
    programs: Option<Programs>,
    connections: BTreeMap<ClientId, Connection>,
    last_id: ClientId,
    /// Each user's connections, oldest first.
    users: BTreeMap<u32, Vec<ClientId>>,
    /// The most descriptors that one user may tie up.
    files_per_user: usize,
    /// When to resume polling each connection that went over its budget. `None` stands for the
    /// listener, which is paused after `accept` fails.
    throttled: Vec<(Instant, Option<ClientId>)>,
    /// The unshared CPUs that enrolled threads without a core have been, or are being, moved off.
    applied_unshared: CpuList,
    /// The threads whose masks have yet to be updated for `applied_unshared`.
    to_move: VecDeque<(ClientId, Slot)>,
    /// After a recall, the loop polls until this time instead of sleeping. A running client
    /// releases its core sooner than the daemon could sleep and wake.
    expects_release_until: Option<Instant>,
}

impl Server {
    pub(super) fn new(
        listener: Listener,
        ledger: Ledger,
        machine: Topology,
        caps: Caps,
        (isolator, booster): (Option<Isolator>, Option<Booster>),
        stop_signals: &SigSet,
    ) -> io::Result<Server> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let files = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let signals = SignalFd::with_flags(stop_signals, SfdFlags::SFD_CLOEXEC)?;
        epoll.add(&listener, Source::Listener.event(0, EpollFlags::EPOLLIN))?;
        epoll.add(&signals, Source::Signals.event(0, EpollFlags::EPOLLIN))?;
        if let Some(isolator) = &isolator {
            epoll.add(
                isolator.as_fd(),
                Source::Isolator.event(0, EpollFlags::EPOLLIN | EpollFlags::EPOLLET),
            )?;
        }
        let with_unmanaged_twin = with_unmanaged_twin(ledger.managed());
        Ok(Server {
            with_unmanaged_twin,
            epoll,
            listener,
            _signals: signals,
            ledger,
            machine,
            caps,
            isolator,
            booster,
            programs: None,
            connections: BTreeMap::new(),
            last_id: 0,
            users: BTreeMap::new(),
            files_per_user: (files / 4).min(8192) as usize,
            throttled: Vec::new(),
            applied_unshared: CpuList::EMPTY,
            to_move: VecDeque::new(),
            expects_release_until: None,
        })
    }

    pub(super) fn run(mut self) -> Result<(), Failure> {
        let mut events = [EpollEvent::empty(); 64];
        let mut now = Instant::now();
        let mut duty_cycle = self.booster.as_ref().map(|_| DutyCycle::new(now));
        loop {
            let count = self.epoll.wait(&mut events, self.timeout(now)).unwrap_or(0);
            now = Instant::now();
            for event in &events[..count] {
                let id = event.data() >> 3;
                match Source::ALL[event.data() as usize % 8] {
                    Source::Signals => return self.stop(),
                    Source::Listener => self.accept(now),
                    Source::Isolator => self.handle_admissions(),
                    Source::Socket => self.serve(id, now),
                    Source::Doorbell => self.handle_doorbell(id, now),
                    Source::Exit => self.disconnect(id),
                }
            }
            self.end_throttling(now);
            self.act(now);
            self.booster.iter_mut().for_each(|booster| booster.check_if_due(now));
            if let Some(pause) = duty_cycle.as_mut().and_then(|it| it.record(now, Instant::now())) {
                std::thread::sleep(pause);
            }
        }
    }

    /// How long `epoll_wait` may sleep. With nothing pending there is no limit, so an idle daemon
    /// never wakes.
    fn timeout(&self, now: Instant) -> EpollTimeout {
        let is_busy =
            !self.to_move.is_empty() || self.expects_release_until.is_some_and(|until| now < until);
        let polling = is_busy.then_some(now);
        let deadline = self
            .throttled
            .iter()
            .map(|&(until, _)| until)
            .chain(self.ledger.next_deadline())
            .chain(self.booster.as_ref().and_then(Booster::next_check))
            .chain(polling)
            .min();
        let Some(deadline) = deadline else { return EpollTimeout::NONE };
        let rounded_up = deadline.saturating_duration_since(now) + Duration::from_nanos(999_999);
        rounded_up.try_into().unwrap_or(EpollTimeout::MAX)
    }

    /// Undoes boosts and isolation, and unpins every thread. The connections close only afterwards, because
    /// clients then set their own affinities, which the daemon must not overwrite.
    fn stop(mut self) -> Result<(), Failure> {
        tracing::info!("stopping");
        drop((self.programs.take(), self.booster.take()));
        let undone = self.isolator.take().map_or(Ok(()), Isolator::stop);
        drop(self.listener);
        self.connections.values().for_each(Connection::free_threads);
        undone
    }
}

fn with_unmanaged_twin(managed: CpuList) -> CpuList {
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").ok();
    let machine =
        Topology::of_this_machine(online.and_then(|list| list.parse().ok()).unwrap_or(managed));
    managed.iter().filter(|&cpu| !(machine.twins_of(cpu) - managed).is_empty()).collect()
}
