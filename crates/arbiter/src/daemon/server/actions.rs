//! Reading clients' pages into the ledger, and carrying out what it decides.

use std::time::{Duration, Instant};

use super::connection::{Connection, Phase};
use super::{ClientId, Server};
use crate::CpuList;
use crate::daemon::ledger::{Action, PageSnapshot};
use crate::daemon::process;
use crate::protocol::{Order, Slot};

/// When the unshared CPUs change, every enrolled thread without a core needs a new mask. The event
/// loop sets only this many per iteration, so that it can serve requests in between.
const MOVES_PER_ITERATION: usize = 4;
/// How long the event loop polls for a release after it recalls a core.
const RELEASE_POLL_TIME: Duration = Duration::from_micros(30);

impl Server {
    pub(super) fn handle_doorbell(&mut self, id: ClientId, now: Instant) {
        let active = self.connections.get_mut(&id).and_then(Connection::active);
        let (Some(active), Some(state)) = (active, self.ledger.client(id)) else { return };
        active.rings_read = active.page.rings();
        let snapshot = PageSnapshot::read(&active.page, state.held, active.slots());
        let cost = 1 + snapshot.ranks.len() / 64;
        self.ledger.update_client(id, snapshot);
        self.charge(id, cost, now);
    }

    /// Advances the ledger and carries out its actions.
    pub(super) fn act(&mut self, now: Instant) {
        // A failed pin changes the ledger, which must then be advanced again.
        let mut has_failed = true;
        while std::mem::take(&mut has_failed) {
            for action in self.ledger.advance(now) {
                match action {
                    Action::Unpin { client, slot } => self.unpin(client, slot),
                    Action::Order { client, cpu, order, pins, wakes } => {
                        if pins && !self.pin(client, cpu, order) {
                            has_failed = true;
                        } else {
                            let is_recall = order.is_some_and(|order| order.must_release);
                            self.expects_release_until = is_recall.then(|| now + RELEASE_POLL_TIME);
                            self.write_order(client, cpu, order, wakes);
                        }
                    }
                }
            }
        }
        self.acknowledge();
        self.apply_unshared();
    }

    /// Pins and boosts the order's thread, if it has one. On failure, tells the ledger and returns false.
    fn pin(&mut self, id: ClientId, cpu: usize, order: Option<Order>) -> bool {
        let (Some(slot), Some(connection)) =
            (order.and_then(|order| order.slot), self.connections.get_mut(&id))
        else {
            return true;
        };
        let pid = connection.pid;
        let Some(thread) = connection.active().and_then(|active| active.threads.get(&slot)) else {
            return true;
        };
        let mask = CpuList::from_iter([cpu]);
        match process::move_thread(pid, thread.id, &mask) {
            Ok(()) => {
                self.booster
                    .iter_mut()
                    .for_each(|booster| booster.boost(id, slot, thread.id, mask));
                return true;
            }
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => self.remove_thread(id, slot),
            Err(error) => {
                tracing::warn!(client = id, cpu, %error, "cannot pin a thread, so this client will not get this CPU");
                self.ledger.forbid(id, cpu);
            }
        }
        false
    }

    fn write_order(&mut self, id: ClientId, cpu: usize, order: Option<Order>, wakes: Option<Slot>) {
        let Some(active) = self.connections.get_mut(&id).and_then(Connection::active) else {
            return;
        };
        active.page.set_order(cpu, order);
        wakes.into_iter().for_each(|slot| active.wake(slot));
        self.update_program(id);
    }

    /// Moves a thread to the shared CPUs, unless it has a core.
    pub(super) fn unpin(&mut self, id: ClientId, slot: Slot) {
        let (Some(connection), Some(state)) =
            (self.connections.get_mut(&id), self.ledger.client(id))
        else {
            return;
        };
        let Phase::Active(active) = &mut connection.phase else { return };
        if let Some(thread) =
            active.threads.get(&slot).filter(|_| !state.pinned.contains_key(&slot))
        {
            self.booster.iter_mut().for_each(|booster| booster.unboost(id, slot));
            let shared = active.allowed - self.ledger.unshared();
            if shared.is_empty()
                || process::move_thread(connection.pid, thread.id, &shared).is_err()
            {
                let _ = process::move_thread(connection.pid, thread.id, &active.allowed);
            }
            if active.wrapped.is_some() {
                active.wake(slot);
            }
        }
    }

    /// Tells each client which ring was handled last, and how many cores it is allocated.
    fn acknowledge(&mut self) {
        for (&id, connection) in &mut self.connections {
            let (Some(active), Some(state)) = (connection.active(), self.ledger.client(id)) else {
                continue;
            };
            let answer = (active.rings_read, state.demand.current.len());
            if std::mem::replace(&mut active.acknowledged, answer) != answer {
                active.page.set_acknowledged(answer.0, answer.1);
            }
        }
    }

    /// Passes on any change in the unshared CPUs, and moves the next few threads in `to_move`.
    fn apply_unshared(&mut self) {
        let unshared = self.ledger.unshared();
        if std::mem::replace(&mut self.applied_unshared, unshared) != unshared {
            if let Some(isolator) = &self.isolator {
                isolator.set_unshared(unshared);
            }
            self.to_move.clear();
            for (&id, connection) in &mut self.connections {
                let slots =
                    connection.active().into_iter().flat_map(|active| active.threads.keys());
                self.to_move.extend(slots.map(|&slot| (id, slot)));
            }
        }
        for _ in 0..MOVES_PER_ITERATION {
            let Some((id, slot)) = self.to_move.pop_front() else { return };
            self.unpin(id, slot);
        }
    }
}
