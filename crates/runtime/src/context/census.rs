//! Describing contexts from outside, while they run. Nothing here stops them, or has their rights.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

use arachne_policy::CoreId;

use super::desk::DESKS;
use super::state::{ABANDONED, DONE};
use super::{Awaited, Context, ContextId, Desk, Kind, Runnable, Site, Tokens, Traits, Wait, pool};

/// What a thread or task is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It has a worker's turn. It may be blocked in the kernel.
    Running,
    /// It waits for a turn. A blocking job has this state whether it is queued or running.
    Runnable,
    /// It waits to be woken.
    Blocked(Wait),
    /// It was unfinished when its runtime shut down.
    Abandoned,
}

/// One context, as it was at about one moment.
#[derive(Clone, Debug)]
pub(crate) struct Sighting {
    pub(crate) id: ContextId,
    pub(crate) kind: Kind,
    pub(crate) site: Site,
    pub(crate) name: Option<Arc<String>>,
    pub(crate) state: State,
    /// The number of the worker that is running it, or on which it last blocked, and its core.
    pub(crate) place: Option<(usize, Option<CoreId>)>,
}

/// Every thread, task and blocking job of the process.
pub(crate) fn census() -> Vec<Sighting> {
    let in_use = |desk: &'static Desk| Some((ptr::from_ref(desk.work()?.context()), desk));
    let desks: HashMap<_, _> = DESKS.iter().filter_map(in_use).collect();
    let desk_of = |context| desks.get(&ptr::from_ref(context)).copied();
    pool::all().filter_map(|context| sight(context, desk_of(context))).collect()
}

impl Desk {
    /// The work that its worker is running.
    pub(crate) fn sight(&'static self) -> Option<Sighting> {
        sight(self.work()?.context(), Some(self))
    }
}

impl Runnable {
    pub(crate) fn sight(&self) -> Option<Sighting> {
        sight(self.context(), None)
    }
}

/// `desk` is the one that names the context, if any does.
fn sight(context: &'static Context, desk: Option<&'static Desk>) -> Option<Sighting> {
    let seen = context.state.load();
    if seen.has(DONE) && !seen.has(ABANDONED) {
        return None;
    }
    let (kind, site) = context.origin()?;
    let state = match seen.waits() {
        _ if seen.has(ABANDONED) => State::Abandoned,
        Tokens::NONE if desk.is_some() => State::Running,
        Tokens::NONE => State::Runnable,
        waits if waits.has(Tokens::SIGNAL) => State::Blocked(Wait::plain(Awaited::Signal)),
        _ => State::Blocked(context.noted_wait().unwrap_or(Wait::plain(Awaited::Future))),
    };
    // Only parking writes traits to the state, and they stay there afterwards.
    let has_parked = seen.traits().has(Traits::STARTED | Traits::TASK);
    let desk = match state {
        State::Running => desk,
        State::Abandoned => None,
        _ => has_parked.then(|| Desk::at(seen.home())),
    };
    let id = ContextId { context, generation: seen.generation() };
    let (name, place) = (context.name_from_outside(), desk.map(|it| (it.number(), it.core())));
    (ContextId::of(context) == id).then_some(Sighting { id, kind, site, name, state, place })
}
