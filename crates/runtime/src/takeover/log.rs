//! Logging takeovers, and those that the kernel has prevented.

use std::time::Duration;
use std::{io, thread};

use crate::Error;
use crate::context::ContextSnapshot;
use crate::inspect::Entry;
use crate::sched::Scheduler;
use crate::sys::clock::{MILLISECOND, Nanos};
use crate::sys::threads::Detached;

/// Each kind of line is logged at most this often.
const LOG_PERIOD: Nanos = 10_000 * MILLISECOND;

#[derive(Default)]
pub(super) struct TakeoverLog {
    takeovers: RateLimit,
    refusals: RateLimit,
}

#[derive(Default)]
struct RateLimit {
    next_at: Nanos,
    skipped: u64,
    /// The thread that is writing the last line. The subscriber may need a lock that the stuck job
    /// holds, so the monitor leaves that to another thread if it can.
    writer: Option<Detached>,
}

impl TakeoverLog {
    pub(super) fn taken_over(
        &mut self,
        scheduler: &Scheduler,
        culprit: ContextSnapshot,
        length: Nanos,
        now: Nanos,
    ) {
        self.takeovers.log(scheduler, now, || {
            let length = Duration::from_nanos(length);
            format!(
                "a spare took over from a turn that had lasted {length:.0?}: {}",
                Entry(culprit)
            )
        });
    }

    pub(super) fn refused(&mut self, scheduler: &Scheduler, error: io::Error, now: Nanos) {
        self.refusals.log(scheduler, now, || {
            let reason = Error::os("start a spare")(error);
            format!("work waits behind a long turn, with no takeover: {reason}")
        });
    }
}

impl RateLimit {
    fn log(&mut self, scheduler: &Scheduler, now: Nanos, describe: impl FnOnce() -> String) {
        if now < self.next_at || self.writer.as_ref().is_some_and(|writer| !writer.is_finished()) {
            self.skipped += 1;
            return;
        }
        let line = match std::mem::take(&mut self.skipped) {
            0 => describe(),
            skipped => format!("{} ({skipped} more since the last report)", describe()),
        };
        let (builder, copy) = (thread::Builder::new().name("arachne-log".to_owned()), line.clone());
        let spawned =
            scheduler.settings.threads.spawn_detached(builder, move || tracing::warn!("{copy}"));
        self.writer = spawned.inspect_err(|_| tracing::warn!("{line}")).ok();
        self.next_at = now + LOG_PERIOD;
    }
}
