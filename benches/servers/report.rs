//! Alternating rounds with a display of progress, and the tables and files that come of them.

use std::fmt;
use std::io::{IsTerminal, stderr};
use std::path::PathBuf;
use std::time::Duration;

use support::bench::steal::{self, unspoiled};
use support::bench::{Table, is_quick, scaled, show_nanos};

use crate::arrivals::Outcome;
use crate::chart::Chart;

const ROUNDS: usize = 5;

pub fn round_length() -> Duration {
    Duration::from_millis(scaled(400) as u64)
}

pub fn show_share(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// What the first contender's figure must be.
#[derive(Clone, Copy)]
pub enum Target {
    None,
    /// As a multiple of the peer's.
    AtMost(f64),
    AtLeast(f64),
    /// On its own.
    Above(f64),
    Below(f64),
}

/// For each contender, the median of each of its figures.
#[derive(Clone)]
pub struct Figures<const N: usize> {
    all: Vec<(&'static str, [f64; N])>,
    /// The same for the lowest of each, and the highest.
    extremes: [Vec<(&'static str, [f64; N])>; 2],
    /// The contender that the first is compared with. At first it is the last.
    peer: &'static str,
}

impl<const N: usize> Figures<N> {
    pub fn of(&self, contender: &str) -> [f64; N] {
        self.all.iter().find(|(name, _)| *name == contender).unwrap().1
    }

    pub fn against(&self, peer: &'static str) -> Figures<N> {
        Figures { peer, ..self.clone() }
    }

    pub fn scaled(&self, at: usize, factor: f64) -> impl Iterator<Item = (String, f64)> {
        self.all.iter().map(move |(name, figures)| (name.to_string(), figures[at] * factor))
    }
}

pub struct Report {
    /// There is none if the figures mean nothing.
    directory: Option<PathBuf>,
    pub rounds: usize,
    /// One for each set of contenders.
    tables: Vec<(Vec<&'static str>, Table)>,
}

impl Report {
    pub fn new(directory: PathBuf) -> Report {
        let directory = if is_quick() { directory.join("quick") } else { directory };
        std::fs::create_dir_all(&directory).unwrap();
        Report { directory: Some(directory), rounds: ROUNDS, tables: Vec::new() }
    }

    /// For experiments that are run only to see that they work.
    pub fn discarded() -> Report {
        Report { directory: None, rounds: ROUNDS, tables: Vec::new() }
    }

    pub fn round_length(&self) -> Duration {
        if self.directory.is_some() { round_length() } else { round_length() / 10 }
    }

    pub fn comparison<T, const N: usize>(
        &self,
        name: &str,
        contenders: &[(&'static str, T)],
        measure: impl Fn(&T) -> [f64; N],
    ) -> Figures<N> {
        let count = if is_quick() || self.directory.is_none() { 1 } else { self.rounds };
        let round = |done: usize| -> Vec<_> {
            if stderr().is_terminal() {
                eprint!("\r[{:count$}] {name}", "#".repeat(done));
            }
            contenders.iter().map(|(_, contender)| unspoiled(|| measure(contender))).collect()
        };
        let rounds: Vec<_> = (0..count).map(round).collect();
        eprintln!("\r[{}] {name}", "#".repeat(count));
        let ranked = |rank: usize| {
            let figure = |contender: usize, at: usize| {
                let mut all: Vec<_> = rounds.iter().map(|round| round[contender][at]).collect();
                *all.select_nth_unstable_by(rank, f64::total_cmp).1
            };
            let names = contenders.iter().map(|(name, _)| *name).enumerate();
            names.map(|(it, name)| (name, std::array::from_fn(|at| figure(it, at)))).collect()
        };
        Figures {
            all: ranked(count / 2),
            extremes: [0, count - 1].map(ranked),
            peer: contenders[contenders.len() - 1].0,
        }
    }

    pub fn row<const N: usize>(
        &mut self,
        name: &str,
        figure: &str,
        compared @ Figures { all: figures, peer, .. }: &Figures<N>,
        at: usize,
        show: fn(f64) -> String,
        target: Target,
    ) {
        let (ours, theirs) = (figures[0].1, compared.of(peer));
        let ratio = ours[at] / theirs[at];
        let verdict = match target {
            Target::None => None,
            Target::AtMost(limit) => Some((format!("≤ {limit}"), ratio <= limit)),
            Target::AtLeast(limit) => Some((format!("≥ {limit}"), ratio >= limit)),
            Target::Above(limit) => Some((format!("≥ {}", show(limit)), ours[at] >= limit)),
            Target::Below(limit) => Some((format!("≤ {}", show(limit)), ours[at] <= limit)),
        };
        let ratio = if ratio.is_finite() { format!("{ratio:.2} × {peer}") } else { String::new() };
        let cells: Vec<_> = figures.iter().map(|(name, all)| (*name, show(all[at]))).collect();
        let columns: Vec<_> = figures.iter().map(|(name, _)| *name).collect();
        // Rows that have the same contenders share a table.
        let earlier = self.tables.iter().position(|(others, _)| *others == columns);
        let table = earlier.map_or_else(
            || (columns.clone(), Table::of_medians(&columns)),
            |at| self.tables.remove(at),
        );
        self.tables.push(table);
        self.tables.last_mut().unwrap().1.row(&format!("{name}: {figure}"), &cells, ratio, verdict);
    }

    /// A row for a time, and then one for its range over the rounds.
    pub fn row_with_range<const N: usize>(
        &mut self,
        name: &str,
        figure: &str,
        figures: &Figures<N>,
        at: usize,
        target: Target,
    ) {
        self.row(name, figure, figures, at, show_nanos, target);
        let [lowest, highest] = &figures.extremes;
        let range = |((name, low), (_, high)): (&(_, [f64; N]), &(_, [f64; N]))| {
            (*name, format!("{} to {}", show_nanos(low[at]), show_nanos(high[at])))
        };
        let cells: Vec<_> = lowest.iter().zip(highest).map(range).collect();
        self.tables.last_mut().unwrap().1.row("its range", &cells, String::new(), None);
    }

    /// A row for each of [`Outcome::FIGURES`], with which `figures` must begin.
    pub fn latency_rows<const N: usize>(
        &mut self,
        name: &str,
        figures: &Figures<N>,
        p50: Target,
        p99: Target,
    ) {
        for (at, target) in [p50, p99, Target::None].into_iter().enumerate() {
            self.row(name, Outcome::FIGURES[at], figures, at, show_nanos, target);
        }
    }

    pub fn save(&self, chart: &Chart) {
        self.directory.iter().for_each(|directory| chart.save(directory));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tables.iter().try_for_each(|(_, table)| writeln!(f, "{table}"))?;
        writeln!(f, "{}", steal::summary())?;
        self.directory.iter().try_for_each(|it| writeln!(f, "Data and plots: {}", it.display()))
    }
}
