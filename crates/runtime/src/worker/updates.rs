//! The rare events that a worker must act on between turns: a new layout, a request to ask for a
//! core, news from the arbiter, and work that it could not deliver.

use std::iter;
use std::sync::atomic::Ordering::Relaxed;

use arachne_arbiter::internal::Watch;

use super::WorkerRefs;
use crate::context::WorkerId;
use crate::ops::wake;
use crate::sched::{ClassSet, Layout, Mailbox, Phase};
use crate::sys::atomics::lock;
use crate::sys::pin_mark;

pub(super) struct Updates<'a> {
    refs: WorkerRefs<'a>,
    /// The version and the classes of the last layout that the loop acted on. The worker's cached
    /// layout can be newer, because a spawn refreshes that in the middle of a turn.
    layout_version: u64,
    served: ClassSet,
    /// The runtime has no core for shared work but could get one, so this worker should ask as soon
    /// as it has work of normal priority.
    needs_first_core: bool,
    arbiter: Option<Watch>,
}

impl<'a> Updates<'a> {
    pub(super) fn new(refs: WorkerRefs<'a>) -> Updates<'a> {
        let served = ClassSet::default();
        Updates { refs, layout_version: 0, served, needs_first_core: false, arbiter: None }
    }

    #[inline(always)]
    pub(super) fn are_pending(&self) -> bool {
        self.refs.scheduler.layout_version() != self.layout_version
            || self.refs.shared.should_request_core.load(Relaxed)
            || self.arbiter.as_ref().is_some_and(Watch::has_news)
            || self.refs.local.borrow().outbox.has_undeliverable()
    }

    pub(super) fn apply(&mut self) {
        if self.refs.shared.should_request_core.swap(false, Relaxed) {
            self.refs.scheduler.report_backlog(Some(self.refs.id));
        }
        self.end_takeover();
        self.apply_layout();
        if self.arbiter.as_mut().is_some_and(Watch::take_news) {
            self.refs.scheduler.control().inspect(|control| control.poll_arbiter());
            self.apply_layout();
        }
        self.cancel_undeliverable();
    }

    /// A worker comes here only between turns. So if it has a stand-in, it no longer needs one.
    fn end_takeover(&self) {
        let WorkerRefs { scheduler, shared, id, .. } = self.refs;
        let layout = scheduler.layout();
        if has_stand_in(&layout, id) {
            scheduler.control().inspect(|control| control.end_takeover(id));
        }
        if shared.long_job().is_some()
            && layout.assignment(id).is_some_and(|own| own.serves.is_empty())
        {
            // One job fewer competes for the CPUs, so the next can be resumed.
            scheduler.alarm.driver.unpark();
        }
    }

    fn apply_layout(&mut self) {
        let local = &mut *self.refs.local();
        local.refresh_layout();
        let layout = &local.layout;
        // A takeover that began only just now must be ended at the next upkeep.
        let is_replaced =
            has_stand_in(layout, self.refs.id) && !self.refs.scheduler.is_in(Phase::Stopped);
        self.layout_version = layout.version - u64::from(is_replaced);
        self.needs_first_core =
            !layout.has_core && layout.core_requester.is_some() && !layout.has_open_core();
        // A watch remembers what it has seen, so it is replaced only by a different one.
        let watch = layout.assignment(self.refs.id).and_then(|own| own.watch.as_ref());
        if self.arbiter.as_ref() != watch {
            self.arbiter = watch.cloned();
            // The runtime may have joined since this worker started.
            pin_mark::set_on_caller();
        }
        let has_lost_a_class = !layout.classes.serves.covers(self.served);
        self.served = layout.classes.serves;
        let (ready, background) = (&mut local.ready, &mut local.background);
        let doubtful: Vec<_> = if layout.is_lent {
            iter::from_fn(|| ready.pop().or_else(|| background.pop())).collect()
        } else if has_lost_a_class {
            iter::from_fn(|| ready.pop_movable().or_else(|| background.pop_movable())).collect()
        } else {
            return;
        };
        doubtful.into_iter().for_each(|runnable| local.admit(runnable));
    }

    /// If the layout lends this worker to a tenant, tells the controller whether threads live here.
    pub(super) fn answer_loan(&self, has_threads: impl FnOnce() -> bool) {
        if self.refs.local.borrow().layout.is_lent {
            *lock(&self.refs.shared.answer_to_loan) = (self.layout_version, has_threads());
        }
    }

    /// Call it when the worker has work of normal priority.
    #[inline(always)]
    pub(super) fn request_first_core(&mut self) {
        if self.needs_first_core {
            self.needs_first_core = false;
            self.refs.scheduler.report_backlog(Some(self.refs.id));
        }
    }

    pub(super) fn cancel_undeliverable(&mut self) {
        let undeliverable = self.refs.local().outbox.take_undeliverable();
        for (worker, runnable) in undeliverable {
            wake::cancel_for(Mailbox::at(worker), runnable);
        }
    }
}

fn has_stand_in(layout: &Layout, worker: WorkerId) -> bool {
    layout.assignment(worker).is_some_and(|own| own.stand_in.is_some())
}
