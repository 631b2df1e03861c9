//! What the monitor does for a worker that is stuck.

use arachne_policy::Class;

use super::Controller;
use crate::context::Runnable;
use crate::ops::wake;
use crate::sched::{Assignment, CoreControl, Layout, Scheduler, StuckFor, WorkerShared};
use crate::sys::clock::Nanos;
use crate::worker::Rescuer;

/// The most work to move from one worker in one tick.
const MAX_RESCUED: usize = 1024;

/// Does a stuck worker's upkeep, and moves its movable work to other workers. If some of that work
/// might have nowhere to go, it first asks the `controller` for another core.
pub(super) fn rescue(
    stuck: &Assignment,
    scheduler: &Scheduler,
    controller: Option<&Controller>,
    rescuer: &mut Rescuer,
    now: Nanos,
) {
    let victim = &*stuck.worker;
    if let Some(controller) = controller.filter(|_| stuck.watch.is_some()) {
        controller.poll_arbiter();
    }
    rescuer.do_upkeep_for(victim, now);
    victim.mailbox.spend_budget();
    let mut layout = scheduler.layout();
    if let Some(controller) = controller.filter(|_| victim.needs_help())
        && !classes_of(stuck).all(|class| helpers(&layout, victim, class, now).next().is_some())
    {
        controller.report_backlog(None);
        if !scheduler.layout().has_open_core() {
            controller.replace_fallback_worker(now);
        }
        layout = scheduler.layout();
    }
    let all_helpers = || classes_of(stuck).flat_map(|class| helpers(&layout, victim, class, now));
    if all_helpers().next().is_none() {
        return victim.status.set_displaced(0);
    }
    let mut rescued: Vec<Runnable> = Vec::new();
    while rescued.len() < MAX_RESCUED && victim.has_movable_work() {
        let before = rescued.len();
        rescuer.take(victim, MAX_RESCUED, now, &mut rescued);
        if rescued.len() == before {
            // The victim's turn has ended, and it will see to the rest itself.
            break;
        }
    }
    for (index, runnable) in rescued.into_iter().enumerate() {
        let candidates: Vec<_> = helpers(&layout, victim, runnable.flags().class(), now).collect();
        let helper = index.checked_rem(candidates.len()).map_or(victim, |at| candidates[at]);
        wake::post(helper.mailbox, runnable);
    }
    victim.status.set_displaced(all_helpers().map(WorkerShared::waiting).min().unwrap_or(0));
}

/// The classes whose movable work may be waiting on a worker.
fn classes_of(assignment: &Assignment) -> impl Iterator<Item = Class> {
    // A coreless worker serves no class, but its threads may spawn and wake normal work.
    let serves = assignment.serves;
    serves.iter().chain(serves.is_empty().then_some(Class::NORMAL))
}

/// The other workers that run `class` and are not stuck.
fn helpers<'a>(
    layout: &'a Layout,
    victim: &'a WorkerShared,
    class: Class,
    now: Nanos,
) -> impl Iterator<Item = &'a WorkerShared> {
    let serving = layout.assignments.iter().filter(move |it| it.serves.contains(class));
    serving
        .map(|it| &*it.worker)
        .filter(move |&it| it != victim && !it.status.is_stuck(now, StuckFor::RESCUE))
}
