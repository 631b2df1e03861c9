//! The daemon's state as `status` shows it. Later versions may add fields, but not change these.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

use super::Failure;
use crate::client::DaemonSocket;
use crate::prometheus::Family;
use crate::protocol::{ClientMessage, DaemonMessage};
use crate::{CpuList, Error, Options, Priority};

const LONGEST_REPORT: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) protocol: u16,
    pub(super) isolating: bool,
    #[serde(default)]
    pub(super) boosting: bool,
    pub(super) cpus: Vec<CpuStatus>,
    pub(super) clients: Vec<ClientStatus>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct CpuStatus {
    pub(super) cpu: usize,
    pub(super) node: usize,
    pub(super) physical_core: usize,
    pub(super) state: CpuState,
    pub(super) pid: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum CpuState {
    Unmanaged,
    Shared,
    /// Not shared, but held by nobody: it is between two holders, or is kept idle as the hypertwin
    /// of a client that will not share them.
    Reserved,
    Granted,
    Recalled,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ClientStatus {
    pub(super) id: u64,
    pub(super) pid: i32,
    /// Under `run`, the process that stands for the program.
    #[serde(default)]
    pub(super) helper_pid: Option<i32>,
    pub(super) uid: u32,
    pub(super) name: String,
    pub(super) demand: usize,
    pub(super) demand_by_priority: [usize; Priority::COUNT],
    pub(super) cpus: Vec<usize>,
    pub(super) forced_releases: u64,
    pub(super) no_shared_hypertwins: bool,
    pub(super) one_numa_node: bool,
    #[serde(default)]
    pub(super) may_boost: bool,
}

impl CpuState {
    pub(super) const ALL: [CpuState; 5] =
        [Self::Unmanaged, Self::Shared, Self::Reserved, Self::Granted, Self::Recalled];

    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl ClientStatus {
    /// The priorities at which the client wants cores, as in `2,4-5`.
    pub(super) fn priority_list(&self) -> String {
        list_or_dash((0..Priority::COUNT).filter(|&level| self.demand_by_priority[level] > 0))
    }

    pub(super) fn cpu_list(&self) -> String {
        list_or_dash(self.cpus.iter().copied())
    }
}

fn list_or_dash(numbers: impl Iterator<Item = usize>) -> String {
    let list: CpuList = numbers.collect();
    if list.is_empty() { "-".to_owned() } else { list.to_string() }
}

impl Status {
    pub(super) fn fetch(options: &Options) -> Result<Status, Failure> {
        let read = || {
            let (daemon, mut json) = (DaemonSocket::open_for_status(options)?, Vec::new());
            let mut answer = daemon.request(&ClientMessage::Status)?.0;
            loop {
                match answer {
                    DaemonMessage::Status(part) if part.is_empty() => return Ok(json),
                    DaemonMessage::Status(part) if json.len() < LONGEST_REPORT => json.extend(part),
                    _ => return Err(Error::Disconnected),
                }
                answer = daemon.receive()?.0;
            }
        };
        // The daemon may be another user's, so its words must not reach a terminal as they are.
        let printable = |text: &str| text.replace(char::is_control, "?");
        let json = read().map_err(|error: Error| printable(&error.to_string()))?;
        let mut status: Status = serde_json::from_slice(&json)
            .map_err(|error| printable(&format!("cannot read the daemon's status: {error}")))?;
        status.clients.iter_mut().for_each(|client| client.name = printable(&client.name));
        Ok(status)
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it holds only numbers and text")
    }

    pub(super) fn to_table(&self) -> String {
        let [isolation, boost] =
            [self.isolating, self.boosting].map(|is_on| if is_on { "on" } else { "off" });
        let mut text = format!(
            "Isolation is {isolation}. Boost is {boost}.\n\nNODE  CPUS          STATE      PID\n"
        );
        for run in self.cpus.chunk_by(|a, b| (a.node, a.state, a.pid) == (b.node, b.state, b.pid)) {
            let (first, cpus) = (&run[0], run.iter().map(|status| status.cpu).collect::<CpuList>());
            let pid = first.pid.map_or("-".to_owned(), |pid| pid.to_string());
            let _ =
                writeln!(text, "{:<4}  {cpus:<12}  {:<9}  {pid}", first.node, first.state.name());
        }
        if self.clients.is_empty() {
            return text + "\nNo clients.\n";
        }
        text += "\nPID      UID     NAME             DEMAND  PRIORITY  GRANTED  FORCED  CPUS\n";
        for client in &self.clients {
            let ClientStatus { pid, uid, name, demand, forced_releases, .. } = client;
            let (levels, granted, cpus) =
                (client.priority_list(), client.cpus.len(), client.cpu_list());
            let _ = writeln!(
                text,
                "{pid:<7}  {uid:<6}  {name:<15}  {demand:<6}  {levels:<8}  {granted:<7}  {forced_releases:<6}  {cpus}"
            );
        }
        text
    }

    pub(super) fn to_prometheus(&self) -> String {
        let mut page = String::new();
        self.write_metrics(&mut page).expect("a string takes any text");
        page
    }

    fn write_metrics(&self, page: &mut String) -> fmt::Result {
        let name = |name| format!("arachne_arbiter_{name}");
        let mut family = Family::begin(page, name("cpus"), "gauge", "CPUs in each state")?;
        for state in CpuState::ALL {
            let count = self.cpus.iter().filter(|cpu| cpu.state == state).count();
            family.sample("", &[("state", &state.name())], count)?;
        }
        let mut of_clients = |suffix, kind, help, read: fn(&ClientStatus) -> u64| {
            let mut family = Family::begin(page, name(suffix), kind, help)?;
            self.clients.iter().try_for_each(
                |client @ ClientStatus { id, pid, uid, name, .. }| {
                    family.sample(
                        "",
                        &[("client", id), ("pid", pid), ("uid", uid), ("name", name)],
                        read(client),
                    )
                },
            )
        };
        of_clients("client_demand_cores", "gauge", "Cores requested", |it| it.demand as u64)?;
        of_clients("client_granted_cores", "gauge", "Cores held", |it| it.cpus.len() as u64)?;
        of_clients("client_forced_releases_total", "counter", "Cores taken by force", |it| {
            it.forced_releases
        })
    }
}
