//! Answering `status`, at the pace at which the asker reads.

use std::io;

use nix::sys::epoll::EpollFlags;

use super::connection::Stage;
use super::{ClientId, Server, Source};
use crate::daemon::status::{ClientStatus, CpuState, CpuStatus, Status};
use crate::protocol::{Answer, MAX_MESSAGE, VERSION};
use crate::sys;
use crate::topology::Place;

impl Server {
    pub(super) fn begin_report(&mut self, id: ClientId) {
        let json = self.status().to_json();
        let parts = json.as_bytes().chunks(MAX_MESSAGE - 1).chain([&[][..]]);
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.stage =
            Stage::Reporting(parts.map(|part| Answer::Status(part.to_vec()).encode()).collect());
        let _ = self
            .epoll
            .modify(&connection.socket, &mut Source::Socket.event(id, EpollFlags::EPOLLOUT));
        self.send_report(id);
    }

    pub(super) fn send_report(&mut self, id: ClientId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let Stage::Reporting(messages) = &mut connection.stage else { return };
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
        let (managed, pool) = (self.ledger.managed(), self.ledger.pool());
        let cpu_status = |&Place { cpu, node, physical_core, .. }: &Place| {
            let holding = self.ledger.holding(cpu);
            let state = match holding {
                Some(held) if held.order.must_release => CpuState::Recalled,
                Some(_) => CpuState::Granted,
                None if pool.contains(cpu) => CpuState::Reserved,
                None if managed.contains(cpu) => CpuState::Shared,
                None => CpuState::Unmanaged,
            };
            CpuStatus {
                cpu,
                node,
                physical_core,
                state,
                pid: holding.map(|held| self.connections[&held.client].pid),
            }
        };
        let clients = self.connections.iter().filter_map(|(&id, connection)| {
            let (Stage::Member(member), Some(account)) =
                (&connection.stage, self.ledger.account(id))
            else {
                return None;
            };
            Some(ClientStatus {
                id,
                pid: connection.pid,
                uid: connection.uid,
                name: member.name.clone(),
                demand: account.requests.iter().sum(),
                demand_by_priority: account.requests,
                cpus: account.held.iter().collect(),
                forced_releases: account.forced_releases,
                no_shared_hypertwins: account.demand.no_shared_hypertwins,
                one_numa_node: account.demand.one_numa_node,
            })
        });
        Status {
            protocol: VERSION,
            isolating: self.isolator.is_some(),
            cpus: self.machine.places().iter().map(cpu_status).collect(),
            clients: clients.collect(),
        }
    }
}
