//! Reading clients' pages into the ledger, and carrying out what it decides.

use std::time::{Duration, Instant};

use super::connection::{Connection, Stage};
use super::{ClientId, Server};
use crate::daemon::ledger::{Action, Statement};
use crate::daemon::process;
use crate::protocol::{Order, Slot};
use crate::{CpuList, sys};

/// When the pool changes, every coreless thread needs a new mask. Requests are served in between.
const MOVES_PER_TURN: usize = 4;
const QUICK_RELEASE: Duration = Duration::from_micros(30);

impl Server {
    pub(super) fn answer_doorbell(&mut self, id: ClientId, now: Instant) {
        let member = self.connections.get_mut(&id).and_then(Connection::member);
        let (Some(member), Some(account)) = (member, self.ledger.account(id)) else { return };
        member.heard = member.page.asked();
        let statement = Statement::read(&member.page, account.held, member.threads.keys().copied());
        let cost = 1 + member.threads.len() / 64;
        self.ledger.hear(id, statement);
        self.charge(id, cost, now);
    }

    pub(super) fn act(&mut self, now: Instant) {
        // A pin that fails is another event for the ledger.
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
                            self.expects_release_until = is_recall.then(|| now + QUICK_RELEASE);
                            self.write_order(client, cpu, order, wakes);
                        }
                    }
                }
            }
        }
        self.acknowledge();
        self.follow_pool();
    }

    fn pin(&mut self, id: ClientId, cpu: usize, order: Option<Order>) -> bool {
        let (Some(slot), Some(connection)) =
            (order.and_then(|order| order.slot), self.connections.get_mut(&id))
        else {
            return true;
        };
        let pid = connection.pid;
        let Some(thread) = connection.member().and_then(|member| member.threads.get(&slot)) else {
            return true;
        };
        match process::move_thread(pid, thread.id, &CpuList::from_iter([cpu])) {
            Ok(()) => return true,
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => self.remove_thread(id, slot),
            Err(error) => {
                tracing::warn!(client = id, cpu, %error, "cannot pin a thread, so this client will not get this CPU");
                self.ledger.forbid(id, cpu);
            }
        }
        false
    }

    fn write_order(&mut self, id: ClientId, cpu: usize, order: Option<Order>, wakes: Option<Slot>) {
        let Some(member) = self.connections.get_mut(&id).and_then(Connection::member) else {
            return;
        };
        member.page.set_order(cpu, order);
        if let Some((slot, thread)) =
            wakes.and_then(|slot| Some((slot, member.threads.get(&slot)?)))
        {
            member.edition += 1;
            member.page.set_news(slot, member.edition);
            // If the socket is full, the thread has wake-ups enough.
            let _ = sys::send(&thread.wake_ups, &[0], &[]);
        }
    }

    /// Moves a thread to the shared CPUs, unless it has a core.
    pub(super) fn unpin(&mut self, id: ClientId, slot: Slot) {
        let (Some(connection), Some(account)) =
            (self.connections.get(&id), self.ledger.account(id))
        else {
            return;
        };
        let Stage::Member(member) = &connection.stage else { return };
        if let Some(thread) =
            member.threads.get(&slot).filter(|_| !account.pinned.contains_key(&slot))
        {
            let shared = member.allowed - self.ledger.pool();
            if shared.is_empty()
                || process::move_thread(connection.pid, thread.id, &shared).is_err()
            {
                let _ = process::move_thread(connection.pid, thread.id, &member.allowed);
            }
        }
    }

    fn acknowledge(&mut self) {
        for (&id, connection) in &mut self.connections {
            let (Some(member), Some(account)) = (connection.member(), self.ledger.account(id))
            else {
                continue;
            };
            let answer = (member.heard, account.demand.current.len());
            if std::mem::replace(&mut member.answered, answer) != answer {
                member.page.set_answered(answer.0, answer.1);
            }
        }
    }

    fn follow_pool(&mut self) {
        let pool = self.ledger.pool();
        if std::mem::replace(&mut self.avoided, pool) != pool {
            self.isolator.iter().for_each(|isolator| isolator.set_pool(pool));
            self.to_move.clear();
            for (&id, connection) in &mut self.connections {
                let slots =
                    connection.member().into_iter().flat_map(|member| member.threads.keys());
                self.to_move.extend(slots.map(|&slot| (id, slot)));
            }
        }
        for _ in 0..MOVES_PER_TURN {
            let Some((id, slot)) = self.to_move.pop_front() else { return };
            self.unpin(id, slot);
        }
    }
}
