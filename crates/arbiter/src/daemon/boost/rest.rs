//! Keeps boosted threads that never sleep from starving the rest of their CPUs, such as the kernel's own
//! threads there. The kernel has a limit too, but that may be turned off.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::daemon::process;

const PERIOD: Duration = Duration::from_secs(1);
/// For a client whose other threads have nowhere else to run. One of those carries out a takeover.
const PERIOD_IF_CRAMPED: Duration = Duration::from_millis(20);
/// The share of a CPU from which it counts as full.
const FULL: f64 = 0.95;

pub(super) struct Rest {
    period: Duration,
    since: Instant,
    /// How long each thread had run by then. It is not read at a grant, which must be quick.
    ran: Option<BTreeMap<i32, Duration>>,
}

impl Rest {
    pub(super) fn new(now: Instant, is_cramped: bool) -> Rest {
        Rest { period: if is_cramped { PERIOD_IF_CRAMPED } else { PERIOD }, since: now, ran: None }
    }

    /// Whether these threads, each given with its process, must do without their boost until the next check.
    pub(super) fn is_due(
        &mut self,
        now: Instant,
        cpus: usize,
        threads: impl IntoIterator<Item = (i32, i32)>,
    ) -> bool {
        let elapsed = now - self.since;
        if self.ran.is_some() && elapsed < self.period {
            return false;
        }
        let read = |(pid, thread)| Some((thread, process::run_and_wait_times(pid, thread)?[0]));
        let ran: BTreeMap<_, _> = threads.into_iter().filter_map(read).collect();
        let share = |before: &BTreeMap<_, _>, (thread, total): (&i32, &Duration)| {
            total
                .saturating_sub(before.get(thread).copied().unwrap_or_default())
                .div_duration_f64(elapsed)
        };
        let shares: Vec<f64> = self
            .ran
            .iter()
            .flat_map(|before| ran.iter().map(move |it| share(before, it)))
            .collect();
        (self.since, self.ran) = (now, Some(ran));
        // The kernel adds to a running thread's time only at its ticks, which a short period must allow for.
        let full = if self.period == PERIOD { FULL } else { 0.5 };
        shares.iter().any(|&share| share >= full)
            || shares.iter().sum::<f64>() >= full * cpus as f64
    }
}
