//! Logging takeovers, and those that the kernel has prevented.

use std::sync::Arc;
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
        self.takeovers.log(scheduler, now, move || {
            let length = Duration::from_nanos(length);
            format!(
                "a spare took over from a turn that had lasted {length:.0?}: {}",
                Entry(culprit.clone())
            )
        });
    }

    pub(super) fn refused(&mut self, scheduler: &Scheduler, error: io::Error, now: Nanos) {
        let reason = Error::os("start a spare")(error);
        self.refusals.log(scheduler, now, move || {
            format!("work waits behind a long turn, with no takeover: {reason}")
        });
    }
}

impl RateLimit {
    /// `describe` may have to read the program's symbols, so that is left to the writer too.
    fn log(
        &mut self,
        scheduler: &Scheduler,
        now: Nanos,
        describe: impl Fn() -> String + Send + Sync + 'static,
    ) {
        if now < self.next_at || self.writer.as_ref().is_some_and(|writer| !writer.is_finished()) {
            self.skipped += 1;
            return;
        }
        let skipped = std::mem::take(&mut self.skipped);
        let write = Arc::new(move || match skipped {
            0 => tracing::warn!("{}", describe()),
            _ => tracing::warn!("{} ({skipped} more since the last report)", describe()),
        });
        let (builder, copy) =
            (thread::Builder::new().name("arachne-log".to_owned()), Arc::clone(&write));
        self.writer = scheduler.settings.threads.spawn_detached(builder, move || copy()).ok();
        if self.writer.is_none() {
            write();
        }
        self.next_at = now + LOG_PERIOD;
    }
}
