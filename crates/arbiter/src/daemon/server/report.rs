//! Answers a status request. The report is sent only as fast as the peer reads, so a slow one
//! cannot block the event loop.

use std::io;

use nix::sys::epoll::EpollFlags;

use super::connection::Phase;
use super::{ClientId, Server, Source};
use crate::daemon::process;
use crate::daemon::status::{ClientStatus, CpuState, CpuStatus, Status};
use crate::protocol::{DaemonMessage, MAX_MESSAGE, VERSION};
use crate::sys;
use crate::topology::Place;

impl Server {
    pub(super) fn begin_report(&mut self, id: ClientId) {
        let json = self.status().to_json();
        let parts = json.as_bytes().chunks(MAX_MESSAGE - 1).chain([&[][..]]);
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.phase = Phase::Reporting(
            parts.map(|part| DaemonMessage::Status(part.to_vec()).encode()).collect(),
        );
        let _ = self
            .epoll
            .modify(&connection.socket, &mut Source::Socket.event(id, EpollFlags::EPOLLOUT));
        self.send_report(id);
    }

    pub(super) fn send_report(&mut self, id: ClientId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let Phase::Reporting(messages) = &mut connection.phase else { return };
        while let Some(message) = messages.front() {
            match sys::send(&connection.socket, message, &[]) {
                Ok(()) => messages.pop_front(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => break,
            };
        }
        self.disconnect(id);
    }

    fn status(&self) -> Status {
        let (managed, unshared) = (self.ledger.managed(), self.ledger.unshared());
        let cpu_status = |&Place { cpu, node, physical_core, .. }: &Place| {
            let holding = self.ledger.holding(cpu);
            let state = match holding {
                Some(held) if held.order.must_release => CpuState::Recalled,
                Some(_) => CpuState::Granted,
                None if unshared.contains(cpu) => CpuState::Reserved,
                None if managed.contains(cpu) => CpuState::Shared,
                None => CpuState::Unmanaged,
            };
            CpuStatus {
                cpu,
                node,
                physical_core,
                state,
                pid: holding.map(|held| self.connections[&held.client].program()),
            }
        };
        let clients = self.connections.iter().filter_map(|(&id, connection)| {
            let (Phase::Active(active), Some(state)) = (&connection.phase, self.ledger.client(id))
            else {
                return None;
            };
            Some(ClientStatus {
                id,
                pid: connection.program(),
                helper_pid: active.wrapped.as_ref().map(|_| connection.pid),
                uid: connection.uid,
                // A wrapped program may have become another since.
                name: active
                    .wrapped
                    .as_ref()
                    .map_or_else(|| active.name.clone(), |it| process::name(it.pid)),
                demand: state.requests.iter().sum(),
                demand_by_priority: state.requests,
                cpus: state.held.iter().collect(),
                forced_releases: state.forced_releases,
                no_shared_hypertwins: state.demand.no_shared_hypertwins,
                one_numa_node: state.demand.one_numa_node,
                may_boost: active.may_boost,
            })
        });
        Status {
            protocol: VERSION,
            isolating: self.isolator.is_some(),
            boosting: self.booster.is_some(),
            cpus: self.machine.places().iter().map(cpu_status).collect(),
            clients: clients.collect(),
        }
    }
}
