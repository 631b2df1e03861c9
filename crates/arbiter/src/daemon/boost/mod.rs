//! Puts a thread in a real-time class while it holds a core, so that it preempts other processes there.
//!
//! A thread is boosted only after it is pinned, and loses the boost before it is unpinned. A client can
//! change its own affinity, so the masks are checked again at every [`CHECK_PERIOD`]. The event loop does
//! that for enrolled threads, through [`Booster`]. [`Programs`] does it for those of wrapped programs.

mod journal;
mod limits;
mod programs;
mod rest;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use journal::Journal;
pub(super) use journal::restore;
use limits::Limits;
pub(super) use programs::{Program, Programs};
use rest::Rest;

use super::ledger::ClientId;
use super::{Failure, process};
use crate::protocol::Slot;
use crate::sys::scheduling;
use crate::{CpuList, sys};

const CHECK_PERIOD: Duration = Duration::from_millis(10);

pub(super) struct Booster {
    users: Vec<u32>,
    journal: Arc<Journal>,
    clients: BTreeMap<ClientId, Client>,
    /// The enrolled threads that hold cores.
    holders: BTreeMap<(ClientId, Slot), Holder>,
    next_check: Instant,
}

struct Client {
    pid: i32,
    /// It may use no unmanaged CPU, so a boosted thread can starve its others.
    is_cramped: bool,
    limits: Limits,
    cores: usize,
    has_been_refused: bool,
}

struct Holder {
    thread: i32,
    cpu: CpuList,
    rest: Rest,
}

impl Booster {
    /// Raises the calling thread above the boosted class. It fails if the kernel refuses that.
    pub(super) fn start(users: Vec<u32>, socket: &Path, state: &Path) -> Result<Booster, Failure> {
        let journal = Arc::new(Journal::create(socket, state)?);
        scheduling::run_above_boosted().map_err(explain)?;
        let (clients, holders) = Default::default();
        Ok(Booster { users, journal, clients, holders, next_check: Instant::now() })
    }

    /// Returns whether the client may be boosted.
    pub(super) fn admit(
        &mut self,
        id: ClientId,
        (pid, uid): (i32, u32),
        most_boosted: Option<u8>,
        is_cramped: bool,
    ) -> bool {
        let may_boost =
            self.users.contains(&uid) && most_boosted != Some(0) && self.journal.add(pid);
        if may_boost {
            let limits =
                Limits::of(pid, uid, most_boosted.map_or(usize::MAX, usize::from), Instant::now());
            self.clients
                .insert(id, Client { pid, is_cramped, limits, cores: 0, has_been_refused: false });
        }
        may_boost
    }

    pub(super) fn dismiss(&mut self, id: ClientId) {
        let slots: Vec<_> =
            self.holders.keys().copied().filter(|&(client, _)| client == id).collect();
        slots.into_iter().for_each(|(_, slot)| self.unboost(id, slot));
        if let Some(client) = self.clients.remove(&id) {
            self.journal.remove(client.pid);
        }
    }

    /// Call it when the thread has just been pinned to `cpu`.
    pub(super) fn boost(&mut self, id: ClientId, slot: Slot, thread: i32, cpu: CpuList) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        let now = Instant::now();
        if self.holders.is_empty() {
            self.next_check = now + CHECK_PERIOD;
        }
        let holder = Holder { thread, cpu, rest: Rest::new(now, client.is_cramped) };
        client.cores += usize::from(self.holders.insert((id, slot), holder).is_none());
        if client.limits.allow(client.cores) && is_fit(thread, cpu) {
            boost_thread(client.pid, thread, &mut client.has_been_refused);
        }
    }

    pub(super) fn unboost(&mut self, id: ClientId, slot: Slot) {
        if let Some(holder) = self.holders.remove(&(id, slot)) {
            let client = self.clients.get_mut(&id).expect("a holder's client is admitted");
            client.cores -= 1;
            unboost_thread(client.pid, holder.thread);
        }
    }

    pub(super) fn next_check(&self) -> Option<Instant> {
        Some(self.next_check).filter(|_| !self.holders.is_empty())
    }

    pub(super) fn check_if_due(&mut self, now: Instant) {
        if now < self.next_check {
            return;
        }
        self.next_check = now + CHECK_PERIOD;
        for ((id, _), Holder { thread, cpu, rest }) in &mut self.holders {
            let client = self.clients.get_mut(id).expect("a holder's client is admitted");
            client.limits.refresh(now);
            let may_boost = client.limits.allow(client.cores) && is_fit(*thread, *cpu);
            if !rest.is_due(now, 1, [(client.pid, *thread)]) && may_boost {
                boost_thread(client.pid, *thread, &mut client.has_been_refused);
            } else {
                unboost_thread(client.pid, *thread);
            }
        }
    }
}

impl Drop for Booster {
    fn drop(&mut self) {
        while let Some(&id) = self.clients.keys().next() {
            self.dismiss(id);
        }
    }
}

/// Whether a thread is confined to these CPUs, and has not been deprioritised.
fn is_fit(thread: i32, cpus: CpuList) -> bool {
    sys::affinity(thread).is_ok_and(|mask| (mask - cpus).is_empty())
        && scheduling::nice(thread) <= 0
}

/// A refusal is logged once for each client.
fn boost_thread(pid: i32, thread: i32, has_been_refused: &mut bool) {
    if scheduling::is_ordinary(thread)
        && sys::is_thread_of(pid, thread)
        && let Err(error) = scheduling::boost(thread)
        && error.raw_os_error() != Some(libc::ESRCH)
        && !std::mem::replace(has_been_refused, true)
    {
        tracing::warn!(pid, reason = explain(error), "this client goes on without a boost");
    }
}

fn unboost_thread(pid: i32, thread: i32) {
    if sys::is_thread_of(pid, thread) {
        scheduling::unboost(thread);
    }
}

fn unboost_process(pid: i32) {
    process::threads(pid).for_each(|thread| unboost_thread(pid, thread));
}

fn explain(refusal: std::io::Error) -> Failure {
    format!(
        "the kernel refused a real-time class: {refusal}. The daemon needs CAP_SYS_NICE, and where \
         cgroups have cpu.rt_runtime_us, that must be above 0 for its own and its clients'"
    )
}
