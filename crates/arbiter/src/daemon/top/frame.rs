//! One frame, as lines of printable ASCII that fit the screen.

use super::cores;
use super::terminal::Size;
use crate::daemon::Failure;
use crate::daemon::status::{ClientStatus, CpuState, Status};

/// The rows taken by the summary, and by the blank lines above and below the cores.
const FIXED_ROWS: usize = 4;
const CLIENT_HEADING: &str = "KEY PID     UID    NAME            PRIORITY WANTED HELD FORCED CPUS";

/// Renders a frame that fits `size`. With no `size`, nothing is left out.
pub(super) fn lines(status: &Result<Status, Failure>, size: Option<Size>) -> Vec<String> {
    let Size { columns, rows } = size.unwrap_or(Size { columns: usize::MAX, rows: usize::MAX });
    let lines = match status {
        Ok(status) => describe(status, size),
        Err(failure) => vec!["Waiting for the arbiter.".to_owned(), failure.clone()],
    };
    // A process chooses its own name, which could hold escape codes, or characters of unknown
    // width. So show only printable ASCII.
    let printable = |c: char| if c == ' ' || c.is_ascii_graphic() { c } else { '?' };
    let fit = |line: &String| line.trim_end().chars().map(printable).take(columns).collect();
    lines.iter().take(rows).map(fit).collect()
}

fn describe(status: &Status, size: Option<Size>) -> Vec<String> {
    // Clients that hold cores come first, so that they get the letters on the map and are the last
    // to be cut off.
    let mut clients: Vec<_> = status.clients.iter().collect();
    clients.sort_by_key(|client| (client.cpus.is_empty(), client.id));

    let (mut cores, mut table) = (cores::list(status, &clients), client_table(&clients));
    if let Some(Size { columns, rows }) = size {
        let rows = rows.saturating_sub(FIXED_ROWS);
        let for_cores = rows - table.len().min(rows / 2);
        cores = cores::in_columns(&cores, Size { columns, rows: for_cores })
            .unwrap_or_else(|| cores::map(status, &clients, columns));
        shorten(&mut cores, for_cores, "rows");
        shorten(&mut table, rows - cores.len(), "clients");
    }
    [summary(status), vec![String::new()], cores, vec![String::new()], table].concat()
}

fn summary(status: &Status) -> Vec<String> {
    let in_state = |state: CpuState| {
        format!("{} {}", status.cpus.iter().filter(|cpu| cpu.state == state).count(), state.name())
    };
    let (clients, wanted) =
        (status.clients.len(), status.clients.iter().map(|client| client.demand).sum::<usize>());
    let isolation = if status.isolating { "on" } else { "off" };
    vec![
        format!("Clients: {clients}   Cores wanted: {wanted}   Isolation: {isolation}"),
        format!("CPUs: {}", CpuState::ALL.map(in_state).join(", ")),
    ]
}

fn client_table(clients: &[&ClientStatus]) -> Vec<String> {
    if clients.is_empty() {
        return vec!["No clients.".to_owned()];
    }
    let row = |(nth, client): (usize, &&ClientStatus)| {
        let ClientStatus { pid, uid, name, demand, forced_releases, .. } = client;
        let (held, levels, cpus) = (client.cpus.len(), client.priority_list(), client.cpu_list());
        let key = if held > 0 { cores::key(nth, CpuState::Granted) } else { ' ' };
        let twins = if client.no_shared_hypertwins { " (no shared hypertwins)" } else { "" };
        let node = if client.one_numa_node { " (one node)" } else { "" };
        format!(
            "{key:<3} {pid:<7} {uid:<6} {name:<15} {levels:<8} {demand:<6} {held:<4} {forced_releases:<6} {cpus}{twins}{node}"
        )
    };
    [CLIENT_HEADING.to_owned()].into_iter().chain(clients.iter().enumerate().map(row)).collect()
}

/// Cuts `lines` down to `rows`, of which the last says how many are missing.
fn shorten(lines: &mut Vec<String>, rows: usize, what: &str) {
    if lines.len() > rows {
        let missing = lines.drain(rows.saturating_sub(1)..).count();
        lines.push(format!("... and {missing} more {what}"));
        lines.truncate(rows);
    }
}
