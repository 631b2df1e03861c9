//! Snapshots of contexts, taken from outside while they run. Nothing here stops a context, or holds
//! its `Runnable` or `Joiner`, so it reads only atomics and the locked name.

use std::collections::HashMap;
use std::panic::Location;
use std::ptr;
use std::sync::Arc;

use arachne_policy::CoreId;
use tracing::Span;

use super::Holder;
use crate::context::state::{ABANDONED, DONE};
use crate::context::{
    Awaited, Context, ContextId, Kind, SchedFlags, Site, Wait, WakeReasons, WorkerDebugInfo,
    WorkerId, annex, current, pool,
};

/// What a thread or task is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// A worker is running it. It may be blocked in a system call.
    Running,
    /// It is waiting for a worker to run it. A blocking job has this state whether it is queued or
    /// running.
    Runnable,
    /// It waits to be woken.
    Blocked(Wait),
    /// It was unfinished when its runtime shut down.
    Abandoned,
}

/// A description of one context. Its fields are read one after another, so they may be from
/// slightly different moments.
#[derive(Clone, Debug)]
pub(crate) struct ContextSnapshot {
    pub(crate) id: ContextId,
    pub(crate) kind: Kind,
    pub(crate) site: Site,
    pub(crate) name: Option<Arc<String>>,
    pub(crate) state: State,
    pub(crate) span: Option<Span>,
    /// Who holds the lock that it waits for.
    pub(crate) holder: Option<ContextId>,
    /// The number of the worker that is running the context, or on which it last blocked, and that
    /// worker's core.
    pub(crate) place: Option<(usize, Option<CoreId>)>,
}

/// Every thread, task and blocking job of the process.
pub(crate) fn snapshot_all() -> Vec<ContextSnapshot> {
    let by_context =
        |worker: &'static WorkerDebugInfo| Some((ptr::from_ref(worker.work()?.context()), worker));
    let running: HashMap<_, _> = WorkerDebugInfo::all().filter_map(by_context).collect();
    let running_on = |context| running.get(&ptr::from_ref(context)).copied();
    with_holders(pool::all().filter_map(|context| snapshot(context, running_on(context))).collect())
}

fn with_holders(mut all: Vec<ContextSnapshot>) -> Vec<ContextSnapshot> {
    let by_word: HashMap<_, _> = pool::all()
        .map(ContextId::of)
        .filter(|it| !it.is_finished())
        .map(|it| (it.to_word().addr(), it))
        .collect();
    for seen in &mut all {
        if let State::Blocked(wait) = seen.state {
            seen.holder =
                wait.lock().and_then(Holder::peek).and_then(|word| by_word.get(&word).copied());
        }
    }
    all
}

/// The threads and tasks that are parked on a worker that `is_wanted`.
pub(crate) fn snapshot_parked(is_wanted: impl Fn(WorkerId) -> bool) -> Vec<ContextSnapshot> {
    let is_parked_there = |context: &&Context| {
        let state = context.state.load();
        state.waits() != WakeReasons::NONE
            && !state.flags().has(SchedFlags::KERNEL)
            && is_wanted(state.parked_on())
    };
    with_holders(
        pool::all().filter(is_parked_there).filter_map(|context| snapshot(context, None)).collect(),
    )
}

impl WorkerDebugInfo {
    /// Describes the work that this worker is running, if any.
    pub(crate) fn snapshot(&'static self) -> Option<ContextSnapshot> {
        snapshot(self.work()?.context(), Some(self))
    }

    /// What to blame for a long turn here. With no work, that is a callback.
    pub(crate) fn culprit(&'static self) -> ContextSnapshot {
        self.snapshot().unwrap_or_else(|| ContextSnapshot::of_other(Kind::Callback, Some(self)))
    }
}

impl ContextSnapshot {
    /// Stands for running work that has no context. It borrows the id of the calling kernel thread,
    /// which no thread or task has.
    pub(crate) fn of_other(kind: Kind, worker: Option<&WorkerDebugInfo>) -> ContextSnapshot {
        ContextSnapshot {
            id: current::get().id(),
            kind,
            site: Site::Source(Location::caller()),
            name: None,
            span: None,
            holder: None,
            state: State::Running,
            place: worker.map(|worker| (worker.number(), worker.core())),
        }
    }
}

impl ContextId {
    pub(crate) fn snapshot(self) -> Option<ContextSnapshot> {
        snapshot(self.context, None)
    }
}

/// Describes `context`. `worker` is the worker that is running it, if any. Returns `None` if the
/// work has ended, is a plain OS thread, or was replaced while it was being read.
fn snapshot(
    context: &'static Context,
    worker: Option<&'static WorkerDebugInfo>,
) -> Option<ContextSnapshot> {
    let seen = context.state.load();
    if seen.has(DONE) && !seen.has(ABANDONED) {
        return None;
    }
    let (kind, site) = context.origin()?;
    let state = match seen.waits() {
        _ if seen.has(ABANDONED) => State::Abandoned,
        WakeReasons::NONE if worker.is_some() => State::Running,
        WakeReasons::NONE => State::Runnable,
        waits if waits.has(WakeReasons::SIGNAL) => State::Blocked(Wait::plain(Awaited::Signal)),
        _ => State::Blocked(context.noted_wait().unwrap_or(Wait::plain(Awaited::Future))),
    };
    // Only parking writes the flags and the worker to the state word, and waking leaves them there.
    // So if either flag is set, the context has parked and `parked_on` is valid.
    let has_parked = seen.flags().has(SchedFlags::STARTED | SchedFlags::TASK)
        && !seen.flags().has(SchedFlags::KERNEL);
    let worker = match state {
        State::Running => worker,
        State::Abandoned => None,
        _ => has_parked.then(|| WorkerDebugInfo::at(seen.parked_on())),
    };
    let id = ContextId { context, generation: seen.generation() };
    let (name, place) = (context.name_from_outside(), worker.map(|it| (it.number(), it.core())));
    let span = annex::with(id, |it| it.span.clone());
    (ContextId::of(context) == id).then_some(ContextSnapshot {
        id,
        kind,
        site,
        name,
        state,
        span,
        holder: None,
        place,
    })
}
