//! Rows for default threads, which in the release were light. `benches/against-release` leaves this file out of its build.

use support::bench::runtimes::{named_spawns, pinned_settings, signals};
use support::bench::{Comparison, Goal, Table};

use crate::{ROUNDS, local};

pub fn report(table: &mut Table) {
    let independent = |cores| pinned_settings(cores).build().unwrap();
    let (one_core, two_cores) = (independent(1), independent(2));
    let tokio = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let mut comparison = Comparison::default();
    (comparison.remote("remote spawn, independent", Goal::LineFloor(Some(1.45))))
        .with("Arachne", || named_spawns(&two_cores));
    (comparison.remote("remote signal, independent", Goal::LineFloor(Some(1.45))))
        .with("Arachne", || signals(&two_cores));
    (comparison.local("yield, independent", Goal::Peer("tokio", Some(0.45))))
        .with("Arachne", || local::yields_in(&one_core))
        .with("tokio", || local::yields_in_tokio(&tokio));
    (comparison.local("local spawn+join, independent", Goal::Peer("tokio", Some(0.45))))
        .with("Arachne", || local::pairs_in(&one_core))
        .with("tokio", || local::pairs_in_tokio(&tokio));
    comparison.run(ROUNDS, table);
}
