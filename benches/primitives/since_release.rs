//! Rows for default threads, which in the release were light. `benches/against-release` leaves this file out of its build.

use support::bench::runtimes::{named_spawns, pinned, pinned_settings};
use support::bench::{Comparison, Goal, Table};

use crate::{ROUNDS, local};

pub fn report(table: &mut Table) {
    const LIGHT: &str = "remote spawn, light, beside independent";
    let independent = |cores| pinned_settings(cores).build().unwrap();
    let (light, one_core, two_cores) = (pinned(2), independent(1), independent(2));
    let tokio = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let mut comparison = Comparison::default();
    comparison.remote(LIGHT, Goal::LineFloor(None)).with("Arachne", || named_spawns(&light));
    (comparison.remote("remote spawn, independent", Goal::Row(LIGHT, Some(1.3))))
        .with("Arachne", || named_spawns(&two_cores));
    (comparison.local("yield, independent", Goal::Peer("tokio", Some(0.7))))
        .with("Arachne", || local::yields_in(&one_core))
        .with("tokio", || local::yields_in_tokio(&tokio));
    comparison.run(ROUNDS, table);
}
