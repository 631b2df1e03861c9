//! Jobs that keep their worker for as long as a test likes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Once};
use std::time::Instant;

use crate::{PATIENCE, hold_until};

/// How a job keeps its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    Computing,
    /// It sleeps in the kernel.
    Blocked,
}

pub const STALLS: [Stall; 2] = [Stall::Computing, Stall::Blocked];

/// Its jobs end when it is dropped.
#[derive(Default)]
pub struct Stalls(Arc<Shared>);

struct Shared {
    started: AtomicUsize,
    is_over: AtomicBool,
    over: Once,
}

impl Default for Shared {
    fn default() -> Shared {
        Shared { started: 0.into(), is_over: false.into(), over: Once::new() }
    }
}

impl Stalls {
    pub fn job(&self, stall: Stall) -> impl FnOnce() + Send + use<> {
        let shared = Arc::clone(&self.0);
        move || {
            shared.started.fetch_add(1, SeqCst);
            let start = Instant::now();
            while stall == Stall::Computing && !shared.is_over.load(SeqCst) {
                assert!(start.elapsed() < PATIENCE, "nothing ended the stall");
            }
            shared.over.wait();
        }
    }

    pub fn started(&self) -> usize {
        self.0.started.load(SeqCst)
    }

    #[track_caller]
    pub fn await_started(&self, count: usize) {
        hold_until(&format!("{count} jobs have stalled"), || self.started() >= count);
    }
}

impl Drop for Stalls {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
        self.0.over.call_once(|| ());
    }
}
