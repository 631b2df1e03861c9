//! Logging the work that a shutdown has given up.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::context::Kind;
use crate::runner::Crew;
use crate::sched::{Fate, GivenUpCounts, Scheduler};

/// Only this many spawn sites get a line each: those with the most work.
const MAX_LINES: usize = 20;

pub(super) fn log_given_up(scheduler: &Scheduler, crews: &[Arc<Crew>]) {
    let (mut counts, mut running) = (GivenUpCounts::default(), 0);
    let (spawned, finished) = scheduler.totals();
    for crew in crews {
        crew.shared.mailbox.given_up.drain_into(&mut counts);
        let of_runners = crew.runners().into_iter().filter_map(|it| it.debug_info.snapshot());
        for work in of_runners.chain(crew.shared.debug_info.snapshot()) {
            *counts.entry((Fate::LeftRunning, work.kind, work.site)).or_default() += 1;
            running += 1;
        }
    }
    for pool in scheduler.pools() {
        pool.given_up.drain_into(&mut counts);
        for site in pool.running_sites() {
            *counts.entry((Fate::LeftRunning, Kind::BlockingJob, site)).or_default() += 1;
        }
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let unlisted: u64 = counts.iter().skip(MAX_LINES).map(|(_, count)| count).sum();
    for ((fate, kind, site), count) in counts.into_iter().take(MAX_LINES) {
        let verb = match fate {
            Fate::Cancelled => "cancelled",
            Fate::Abandoned => "abandoned",
            Fate::LeftRunning => "did not wait for",
        };
        let plural = if count == 1 { "" } else { "s" };
        tracing::warn!("shutdown {verb} {count} {}{plural} from {site}", kind.word());
    }
    // If the deadline has passed, workers may still be cancelling these.
    let unlisted = unlisted + (spawned - finished).saturating_sub(running);
    if unlisted > 0 {
        tracing::warn!("shutdown gave up {unlisted} more threads, tasks and jobs");
    }
}
