//! Short sleeps that end on time, even while another thread is computing on the same CPU.
//!
//! If a waking thread has just had more than its share of the CPU, as it has after any hiccup, the kernel keeps it waiting. It
//! does not think again until its next tick, which is milliseconds away, or until some other thread wakes there. So while a
//! nap is overdue, a second thread keeps waking, and does nothing else.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::clock::{self, MICROSECOND, MILLISECOND, Nanos};
use super::thread_state;
use super::threads::ThreadFactory;

/// Nothing can cut a nap short, so it must be no longer than this.
pub(crate) const LONGEST_NAP: Nanos = MILLISECOND;
/// A thread that sleeps for less has always had more than its share.
const SHORTEST_NAP: Nanos = 40 * MICROSECOND;
const BETWEEN_NUDGES: Nanos = 80 * MICROSECOND;

pub(crate) struct Napper {
    /// Unlike a timeout, it has no slack.
    alarm: TimerFd,
    nudges: Arc<TimerFd>,
    is_dropped: Arc<AtomicBool>,
    nudger: Option<JoinHandle<()>>,
}

impl Napper {
    pub(crate) fn new(threads: &Arc<ThreadFactory>) -> io::Result<Napper> {
        let timer = || TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC);
        let (alarm, nudges) = (timer()?, Arc::new(timer()?));
        let is_dropped = Arc::new(AtomicBool::new(false));
        let shared = (Arc::clone(&nudges), Arc::clone(&is_dropped));
        let main = move || {
            thread_state::shorten_own_slice();
            let (nudges, is_dropped) = shared;
            while nudges.wait().is_ok() && !is_dropped.load(Relaxed) {}
        };
        let nudger =
            threads.spawn(thread::Builder::new().name("arachne-nudger".to_owned()), main)?;
        Ok(Napper { alarm, nudges, is_dropped, nudger: Some(nudger) })
    }

    /// Call [`stop_nudging`](Self::stop_nudging) before any other kind of sleep.
    pub(crate) fn nap_until(&self, deadline: Nanos) {
        let length = deadline.saturating_sub(clock::now()).max(SHORTEST_NAP);
        set(&self.alarm, length, 0);
        set(&self.nudges, length + BETWEEN_NUDGES, BETWEEN_NUDGES);
        let _ = self.alarm.wait();
    }

    pub(crate) fn stop_nudging(&self) {
        set(&self.nudges, 0, 0);
    }
}

fn set(timer: &TimerFd, first: Nanos, period: Nanos) {
    let [first, period] = [first, period].map(|it| Duration::from_nanos(it).into());
    let _ = timer.set(Expiration::IntervalDelayed(first, period), TimerSetTimeFlags::empty());
}

impl Drop for Napper {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
        set(&self.nudges, 1, BETWEEN_NUDGES);
        let _ = self.nudger.take().map(JoinHandle::join);
    }
}
