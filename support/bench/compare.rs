//! Measures contenders in alternating rounds, and reports the median round of each.
//!
//! A virtual machine's host moves its CPUs about, which changes the line floor severalfold. So a
//! measurement that crosses CPUs is bracketed by the floor, dropped if that changed, and reported
//! with the others that had a like floor.

use std::io::{self, IsTerminal};

use super::figure::median;
use super::runtimes::{Kinds, LIGHT};
use super::{Figure, Table, floor, is_quick, is_selected};

const FEWEST_ROUNDS: usize = 5;

/// What the first contender of a row is compared with, and the ratio that it should not exceed.
#[derive(Clone, Copy)]
pub enum Goal {
    LineFloor(Option<f64>),
    Peer(&'static str, Option<f64>),
    /// The best of the row's other contenders.
    BestPeer(Option<f64>),
    /// The first contender of another row.
    Row(&'static str, Option<f64>),
}

type Measure<'a> = Box<dyn FnMut() -> Vec<f64> + 'a>;

pub struct Row<'a> {
    name: &'static str,
    crosses_cpus: bool,
    goal: Goal,
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    column: &'static str,
    measure: Measure<'a>,
    rounds: Vec<Round>,
}

#[derive(Clone, Copy)]
struct Round {
    figure: Figure,
    floor: Option<Figure>,
}

impl<'a> Row<'a> {
    /// Adds a contender, whose measure returns samples in nanoseconds.
    pub fn with(
        &mut self,
        column: &'static str,
        measure: impl FnMut() -> Vec<f64> + 'a,
    ) -> &mut Self {
        self.entries.push(Entry { column, measure: Box::new(measure), rounds: Vec::new() });
        self
    }

    /// Adds default threads, and then light ones.
    pub fn with_kinds(
        &mut self,
        kinds: &'a Kinds,
        measure: impl Fn(&arachne::Runtime) -> Vec<f64> + Copy + 'a,
    ) -> &mut Self {
        self.with("Arachne", move || measure(&kinds.default))
            .with(LIGHT, move || measure(&kinds.light))
    }
}

#[derive(Default)]
pub struct Comparison<'a> {
    rows: Vec<Row<'a>>,
}

impl<'a> Comparison<'a> {
    /// A row that is not measured against the line floor.
    pub fn local(&mut self, name: &'static str, goal: Goal) -> &mut Row<'a> {
        self.rows.push(Row { name, crosses_cpus: false, goal, entries: Vec::new() });
        self.rows.last_mut().unwrap()
    }

    /// A row that depends on the distance between the CPUs.
    pub fn remote(&mut self, name: &'static str, goal: Goal) -> &mut Row<'a> {
        let row = self.local(name, goal);
        row.crosses_cpus = true;
        row
    }

    pub fn run(mut self, rounds: usize, table: &mut Table) {
        self.rows.retain(|row| is_selected(row.name));
        let rounds = if is_quick() { 1 } else { rounds };
        for round in 1..=rounds {
            if io::stderr().is_terminal() {
                eprint!("round {round} of {rounds}\r");
            }
            for row in &mut self.rows {
                row.entries.iter_mut().for_each(|entry| entry.measure_once(row.crosses_cpus));
            }
        }
        let all = self.rows.iter().flat_map(|row| &row.entries).flat_map(|entry| &entry.rounds);
        let lowest = all.filter_map(|round| Some(round.floor?.p50)).fold(f64::MAX, f64::min);
        let is_far =
            |round: &Round| round.floor.is_some_and(|floor| floor::is_far(floor.p50, lowest));
        for row in &self.rows {
            for far in [false, true] {
                self.report(row, &|round| is_far(round) == far, far, table);
            }
        }
    }

    fn report(
        &self,
        row: &Row<'_>,
        in_state: &dyn Fn(&Round) -> bool,
        far: bool,
        table: &mut Table,
    ) {
        let rounds: Vec<Round> = row.entries[0].rounds.iter().copied().filter(in_state).collect();
        let Some(ours) = summarize(rounds.iter().map(|round| round.figure)) else { return };
        let figure = |entry: &Entry<'_>| {
            summarize(entry.rounds.iter().filter(|round| in_state(round)).map(|round| round.figure))
        };
        let mut cells: Vec<_> = row
            .entries
            .iter()
            .filter_map(|entry| Some((entry.column, figure(entry)?.to_string())))
            .collect();
        let floor = summarize(rounds.iter().filter_map(|round| round.floor));
        cells.extend(floor.map(|floor| ("floor", floor.to_string())));

        let against = |entry: &Entry<'_>| Some(ours.p50 / figure(entry)?.p50);
        let (ratio, base, limit) = match row.goal {
            Goal::LineFloor(limit) => {
                let ratios = rounds.iter().filter_map(|r| Some(r.figure.p50 / r.floor?.p50));
                (median(ratios), "floor", limit)
            }
            Goal::Peer(peer, limit) => (
                row.entries.iter().find(|entry| entry.column == peer).and_then(against),
                peer,
                limit,
            ),
            Goal::BestPeer(limit) => (
                row.entries[1..]
                    .iter()
                    .filter(|it| it.column != LIGHT)
                    .filter_map(against)
                    .reduce(f64::max),
                "best peer",
                limit,
            ),
            Goal::Row(name, limit) => {
                let other = self.rows.iter().find(|other| other.name == name);
                (other.and_then(|other| against(&other.entries[0])), name, limit)
            }
        };
        let is_enough = rounds.len() >= FEWEST_ROUNDS || is_quick();
        let name = match (far, is_enough) {
            (false, true) => row.name.to_owned(),
            (true, true) => format!("{} (far)", row.name),
            (_, false) => format!(
                "{} ({}{} rounds only)",
                row.name,
                if far { "far, " } else { "" },
                rounds.len()
            ),
        };
        let target = limit
            .zip(ratio)
            .filter(|_| is_enough)
            .map(|(limit, ratio)| (format!("≤ {limit}"), ratio <= limit));
        table.row(
            &name,
            &cells,
            ratio.map(|ratio| format!("{ratio:.3} × {base}")).unwrap_or_default(),
            target,
        );
    }
}

impl Entry<'_> {
    fn measure_once(&mut self, crosses_cpus: bool) {
        let floor = || crosses_cpus.then(|| Figure::of(floor::line()));
        let (before, figure, after) = (floor(), Figure::of((self.measure)()), floor());
        let floor = before.zip(after).map(|(before, after)| {
            let is_steady = floor::is_steady(before.p50, after.p50);
            let mean =
                Figure { p50: before.p50.midpoint(after.p50), p99: before.p99.midpoint(after.p99) };
            (mean, is_steady || is_quick())
        });
        if floor.is_none_or(|(_, is_steady)| is_steady) {
            self.rounds.push(Round { figure, floor: floor.map(|(mean, _)| mean) });
        }
    }
}

fn summarize(figures: impl Iterator<Item = Figure> + Clone) -> Option<Figure> {
    let p50 = median(figures.clone().map(|figure| figure.p50))?;
    Some(Figure { p50, p99: median(figures.map(|figure| figure.p99))? })
}
