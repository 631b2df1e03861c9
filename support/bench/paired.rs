//! Compares two builds of one benchmark, which run as child processes and take turns.
//!
//! Differences of a few percent are far smaller than the host's drift. So each round measures both
//! builds back to back, in random order, and a row's result is the median of the rounds' ratios.
//! Where the kernel happens to map a process also moves its figures, so both are restarted often.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::json;

use super::figure::median;
use super::floor::{self, is_far, is_steady};
use super::{Figure, Table, is_quick, is_selected};

/// The flag that makes a benchmark [`serve`].
pub const SERVE: &str = "--serve";
const RESTARTS: usize = 30;

/// One row, as a build measures it. Lower figures are better.
pub struct Probe<'a> {
    pub name: String,
    pub unit: &'static str,
    /// Whether it depends on the distance between the CPUs.
    pub crosses_cpus: bool,
    /// How many rounds are worth their time.
    pub rounds: usize,
    pub measure: Box<dyn FnMut() -> f64 + 'a>,
}

impl<'a> Probe<'a> {
    pub fn new(
        name: impl Into<String>,
        unit: &'static str,
        rounds: usize,
        measure: impl FnMut() -> f64 + 'a,
    ) -> Probe<'a> {
        Probe { name: name.into(), unit, crosses_cpus: false, rounds, measure: Box::new(measure) }
    }
}

/// Lists the probes on stdout. Then, for each index on stdin, measures that probe and prints the
/// figure.
pub fn serve(mut probes: Vec<Probe<'_>>) {
    probes.retain(|probe| is_selected(&probe.name));
    let list = probes.iter().map(|it| json!([it.name, it.unit, it.crosses_cpus, it.rounds]));
    println!("{}", serde_json::Value::from_iter(list));
    for line in io::stdin().lines() {
        let index: usize = line.unwrap().parse().unwrap();
        println!("{}", (probes[index].measure)());
    }
}

/// A probe's name, unit, `crosses_cpus` and rounds.
type Listing = (String, String, bool, usize);

/// A process that serves probes.
struct Build {
    child: Child,
    replies: io::Lines<BufReader<ChildStdout>>,
    probes: Vec<Listing>,
}

impl Build {
    fn start(program: &Path) -> Build {
        let mut command = Command::new(program);
        command.args(std::env::args().skip(1)).arg(SERVE);
        let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn())
            .unwrap_or_else(|error| panic!("could not start {}: {error}", program.display()));
        let mut replies = BufReader::new(child.stdout.take().unwrap()).lines();
        let list = replies.next().expect("a build ended before it listed its rows").unwrap();
        Build { child, replies, probes: serde_json::from_str(&list).unwrap() }
    }

    fn measure(&mut self, index: usize) -> f64 {
        writeln!(self.child.stdin.as_mut().unwrap(), "{index}").unwrap();
        self.replies.next().expect("a build ended while it measured").unwrap().parse().unwrap()
    }
}

impl Drop for Build {
    fn drop(&mut self) {
        // This closes its input first, which ends it.
        self.child.wait().unwrap();
    }
}

struct Round {
    /// This build's, then the baseline's.
    figures: [f64; 2],
    floor: Option<f64>,
}

/// Compares this program with `baseline`. A row meets its target if the ratio is at most `limit`.
pub fn compare(baseline: &Path, limit: f64) -> Table {
    let programs = [&std::env::current_exe().unwrap(), baseline];
    let restarts = if is_quick() { 1 } else { RESTARTS };
    let (mut probes, mut results) = (Vec::new(), Vec::new());
    for restart in 0..restarts {
        let mut builds = programs.map(Build::start);
        assert_eq!(builds[0].probes, builds[1].probes, "the two builds have different rows");
        probes.clone_from(&builds[0].probes);
        results.resize_with(probes.len(), Vec::new);
        for (index, &(_, _, crosses_cpus, rounds)) in probes.iter().enumerate() {
            let share =
                (restart..rounds).step_by(restarts).take(if is_quick() { 1 } else { rounds });
            results[index].extend(share.filter_map(|_| round(&mut builds, index, crosses_cpus)));
        }
    }

    let lowest = results.iter().flatten().filter_map(|round| round.floor).fold(f64::MAX, f64::min);
    let mut table = Table::of_medians(&["this build", "baseline", "rounds"]);
    for ((name, unit, ..), rounds) in probes.iter().zip(results) {
        let (far, near): (Vec<_>, Vec<_>) = (rounds.into_iter())
            .partition(|round| round.floor.is_some_and(|floor| is_far(floor, lowest)));
        report(name, unit, &near, limit, &mut table);
        report(&format!("{name} (far)"), unit, &far, limit, &mut table);
    }
    table
}

/// `None` if the line floor changed during the round.
fn round(builds: &mut [Build; 2], index: usize, crosses_cpus: bool) -> Option<Round> {
    let floor = || crosses_cpus.then(|| Figure::of(floor::line()).p50);
    let (before, first) = (floor(), fastrand::usize(..2));
    let mut figures = [0.0; 2];
    for side in [first, 1 - first] {
        figures[side] = builds[side].measure(index);
        if before.zip(floor()).is_some_and(|(before, after)| !is_steady(before, after)) {
            return None;
        }
    }
    Some(Round { figures, floor: before })
}

fn report(name: &str, unit: &str, rounds: &[Round], limit: f64, table: &mut Table) {
    let ratio_of =
        |[ours, baseline]: [f64; 2]| if ours == baseline { 1.0 } else { ours / baseline };
    let mut ratios: Vec<f64> = rounds.iter().map(|round| ratio_of(round.figures)).collect();
    ratios.sort_by(f64::total_cmp);
    let Some(&ratio) = ratios.get(ratios.len() / 2) else { return };
    // Of n samples, those within √n places of the middle hold the true median 95 times in 100.
    let outside = (ratios.len() / 2).saturating_sub(ratios.len().isqrt());
    let (low, high) = (ratios[outside], ratios[ratios.len() - 1 - outside]);
    let figure = |side: usize| {
        format!("{:.1} {unit}", median(rounds.iter().map(|round| round.figures[side])).unwrap())
    };
    table.row(
        name,
        &[("this build", figure(0)), ("baseline", figure(1)), ("rounds", rounds.len().to_string())],
        format!("{ratio:.3} ({low:.3} to {high:.3})"),
        Some((format!("≤ {limit}"), ratio <= limit)),
    );
}
