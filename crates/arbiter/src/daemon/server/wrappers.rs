//! Clients that take cores for another program. The [protocol](crate::protocol) describes them.

use super::connection::{Connection, Wrapped};
use super::{ClientId, Server};
use crate::daemon::boost::{Program, Programs};
use crate::daemon::process;
use crate::protocol::DaemonMessage;
use crate::{CpuList, sys};

/// Past this many that have yet to be added, a wrapper is refused, and tries again later.
const MOST_WAITING: usize = 64;

impl Server {
    /// Answers `Wrap`.
    pub(super) fn wrap(
        &mut self,
        id: ClientId,
        claimed: i32,
        cost: &mut usize,
    ) -> Result<(), String> {
        let connection = self.connections.get_mut(&id).expect("the caller found it");
        let Connection { pid, uid, .. } = *connection;
        let active = connection
            .active()
            .filter(|it| it.wrapped.is_none())
            .ok_or("it wraps a program already")?;
        let (wrapper, refusal) = (pid, || format!("process {claimed} is not of the client's user"));
        let pid = process::find_neighbour(wrapper, claimed, cost).ok_or_else(refusal)?;
        let program = Program::new(pid, (id, wrapper, uid), active.allowed, self.booster.as_ref())
            .ok_or_else(refusal)?;
        let programs = match &mut self.programs {
            Some(programs) if programs.backlog() >= MOST_WAITING => {
                return Err("it is busy".to_owned());
            }
            Some(programs) => programs,
            none => none.insert(
                Programs::start(self.booster.is_some()).map_err(|error| error.to_string())?,
            ),
        };
        let cores = (active.allowed & self.ledger.managed()).len();
        active.wrapped = Some(Wrapped { pid, cores, cpus: CpuList::EMPTY });
        tracing::info!(client = id, pid, "wraps a program");
        self.isolator.iter().for_each(|isolator| isolator.admit_program(id, pid, uid));
        programs.add(id, program);
        let sent = sys::send(&connection.socket, &DaemonMessage::Enrolled.encode(), &[]);
        sent.map_err(|error| format!("cannot answer: {error}"))
    }

    /// If the client is a wrapper, passes on which cores its program has now.
    pub(super) fn update_program(&mut self, id: ClientId) {
        let active = self.connections.get_mut(&id).and_then(Connection::active);
        if let (Some(wrapped), Some(state), Some(programs)) =
            (active.and_then(|it| it.wrapped.as_mut()), self.ledger.client(id), &self.programs)
            && std::mem::replace(&mut wrapped.cpus, state.held) != state.held
        {
            programs.set_cpus(id, state.held);
        }
    }
}
