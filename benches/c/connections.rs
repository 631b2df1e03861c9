//! A thread for each connection, with the server on one CPU and `wrk` on the other.

use std::path::Path;
use std::process::Command;

use support::bench::wrk::{has_wrk, wrk};
use support::bench::{Figure, Table, is_quick, is_selected, on_cpu, show_nanos, two_cpus};
use support::server::Server;

const FORMS: [(&str, &[&str]); 3] = [
    ("independent", &["--enableArbiter=0", "--independentThreads"]),
    ("light", &["--enableArbiter=0"]),
    ("pthreads", &["pthreads"]),
];

pub fn compare(program: &Path) {
    let (mut table, descriptors) =
        (Table::of_medians(&FORMS.map(|it| it.0)), support::process::raise_descriptor_limit());
    for connections in [50, 2000] {
        let name = format!("a thread for each of {connections} connections");
        if !is_selected(&name) || !has_wrk() || descriptors < 2 * connections {
            continue;
        }
        let measure = |(_, options): (_, &[&str])| {
            let server =
                on_cpu(two_cpus()[1], || Server::start(Command::new(program).args(options)));
            wrk(&server, connections, 1)
        };
        let rounds =
            Vec::from_iter((0..if is_quick() { 1 } else { 5 }).map(|_| FORMS.map(measure)));
        let medians = |at: usize| {
            [0, 1, 2].map(|form| Figure::of(rounds.iter().map(|it| it[form][at]).collect()).p50)
        };
        let mut row = |figure,
                       values: [f64; 3],
                       show: fn(f64) -> String,
                       target: &str,
                       is_met: fn(f64) -> bool| {
            let (cells, ratio) =
                ([0, 1, 2].map(|form| (FORMS[form].0, show(values[form]))), values[0] / values[2]);
            let target = (connections == 2000).then(|| (target.to_owned(), is_met(ratio)));
            table.row(
                &format!("{name}: {figure}"),
                &cells,
                format!("{ratio:.2} × pthreads"),
                target,
            );
        };
        row("rate", medians(0), |rate| format!("{rate:.0}/s"), "≥ 1", |ratio| ratio >= 1.0);
        row("p99", medians(3), show_nanos, "≤ 1.2", |ratio| ratio <= 1.2);
    }
    println!("{table}");
}
