//! Draws the cores: as a list if there is room, or else as a map with one character for each.

use std::collections::BTreeMap;

use super::terminal::Size;
use crate::daemon::status::{ClientStatus, CpuState, CpuStatus, Status};

const HEADING: &str = "CPU  NODE STATE     PID     NAME";
/// The width of a row of the list, with the longest process name that Linux allows.
const LIST_WIDTH: usize = 43;
const GAP: usize = 2;

const LEGEND: &str = "A granted   a recalled   + reserved   . shared   - unmanaged";
const LABEL_WIDTH: usize = 4;
const GROUP: usize = 8;

/// The map's character for a core in `state`, whose holder, if any, is the `nth` client.
pub(super) fn key(nth: usize, state: CpuState) -> char {
    match state {
        CpuState::Unmanaged => '-',
        CpuState::Shared => '.',
        CpuState::Reserved => '+',
        CpuState::Granted => ('A'..='Z').nth(nth).unwrap_or('#'),
        CpuState::Recalled => ('a'..='z').nth(nth).unwrap_or('!'),
    }
}

/// By CPU number: its status, and its holder's index in `clients`.
fn by_number<'a>(
    status: &'a Status,
    clients: &[&ClientStatus],
) -> BTreeMap<usize, (&'a CpuStatus, Option<usize>)> {
    let holder = |cpu| clients.iter().position(|client| client.cpus.contains(&cpu));
    status.cpus.iter().map(|status| (status.cpu, (status, holder(status.cpu)))).collect()
}

/// A heading, and a row for each CPU.
pub(super) fn list(status: &Status, clients: &[&ClientStatus]) -> Vec<String> {
    let row = |(CpuStatus { cpu, node, state, .. }, holder): (&CpuStatus, Option<usize>)| {
        let holder = holder.map(|nth| format!("{:<7} {}", clients[nth].pid, clients[nth].name));
        format!("{cpu:<4} {node:<4} {:<9} {}", state.name(), holder.unwrap_or_default())
    };
    let rows = by_number(status, clients).into_values().map(row);
    [HEADING.to_owned()].into_iter().chain(rows).collect()
}

/// Lays `list` out in the fewest columns that fit the height. `None` if they exceed the width.
pub(super) fn in_columns(list: &[String], room: Size) -> Option<Vec<String>> {
    let (heading, cpus) = list.split_first()?;
    let most_rows = room.rows.checked_sub(1).filter(|&rows| rows > 0)?;
    let columns = cpus.len().div_ceil(most_rows).max(1);
    let rows = cpus.len().div_ceil(columns);
    let cell = |text: &String| format!("{text:<0$}", LIST_WIDTH + GAP);
    let row = |first| cpus.iter().skip(first).step_by(rows).map(cell).collect();
    (columns * (LIST_WIDTH + GAP) - GAP <= room.columns)
        .then(|| [cell(heading).repeat(columns)].into_iter().chain((0..rows).map(row)).collect())
}

/// A legend, and rows that each begin with the number of their first CPU.
pub(super) fn map(status: &Status, clients: &[&ClientStatus], columns: usize) -> Vec<String> {
    let cpus = by_number(status, clients);
    // A power of two of groups in each row makes the row labels round numbers.
    let groups = 1 << (columns.saturating_sub(LABEL_WIDTH) / (1 + GROUP)).max(1).ilog2();
    let mut firsts: Vec<_> = cpus.keys().map(|cpu| cpu - cpu % (groups * GROUP)).collect();
    firsts.dedup();
    let row =
        |first: usize| {
            let mut row = format!("{first:<LABEL_WIDTH$}");
            for cpu in first..first + groups * GROUP {
                row.extend((cpu % GROUP == 0).then_some(' '));
                row.push(cpus.get(&cpu).map_or(' ', |&(status, holder)| {
                    key(holder.unwrap_or(usize::MAX), status.state)
                }));
            }
            row
        };
    [LEGEND.to_owned()].into_iter().chain(firsts.into_iter().map(row)).collect()
}
