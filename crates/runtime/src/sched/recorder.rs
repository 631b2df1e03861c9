//! The buffers in which workers and the controller record the events of a trace.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use arachne_policy::CoreId;

use super::Layout;
use crate::context::{ContextSnapshot, Site};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, Nanos};

/// Each list keeps only this many of its latest events.
const KEPT: usize = 1 << 17;

pub(crate) type Events<T> = VecDeque<(Nanos, T)>;

/// One worker's turns. Each lasts until the next event, and `None` is the start of idleness.
#[derive(Default)]
pub(crate) struct Turns(pub(crate) Mutex<Events<Option<ContextSnapshot>>>);

#[derive(Default)]
pub(crate) struct Recorder {
    /// Indexed by the worker's number.
    pub(crate) turns: Mutex<Vec<Arc<Turns>>>,
    /// For each change of layout, the core that each worker then held, by its number.
    pub(crate) cores: Mutex<Events<Vec<Option<CoreId>>>>,
    /// For each takeover or preemption: which it was, the number of the worker, and the spawn site of the job.
    pub(crate) long_turns: Mutex<Events<(&'static str, usize, Site)>>,
}

impl Recorder {
    pub(crate) fn turns_of(&self, worker: usize) -> Arc<Turns> {
        let mut all = lock(&self.turns);
        let count = all.len().max(worker + 1);
        all.resize_with(count, Arc::default);
        Arc::clone(&all[worker])
    }

    pub(crate) fn record_cores(&self, layout: &Layout) {
        let mut cores = vec![None; layout.worker_numbers];
        layout.assignments.iter().for_each(|it| cores[it.worker.number] = it.core);
        record(&self.cores, cores);
    }

    pub(super) fn record_long_turn(&self, ending: &'static str, worker: usize, site: Site) {
        record(&self.long_turns, (ending, worker, site));
    }
}

impl Turns {
    #[cold]
    #[inline(never)]
    pub(crate) fn record(&self, turn: Option<ContextSnapshot>) {
        if turn.is_some() || lock(&self.0).back().is_some_and(|(_, last)| last.is_some()) {
            record(&self.0, turn);
        }
    }
}

fn record<T>(events: &Mutex<Events<T>>, event: T) {
    let mut events = lock(events);
    if events.len() == KEPT {
        events.pop_front();
    }
    events.push_back((clock::now(), event));
}
