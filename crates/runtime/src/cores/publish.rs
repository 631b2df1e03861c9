//! Translates a plan, which speaks of cores, into a layout, which speaks of workers.

use std::sync::Arc;

use arachne_policy::{Class, CoreId, CoreUse, Placement, Plan, Priority};

use super::pool::{WorkerEntry, WorkerPool};
use crate::context::WorkerId;
use crate::sched::{Assignment, ClassSet, Layout, Route};

/// `fallback_worker` is the coreless worker that takes work while no core is open. `room` is how many more
/// cores the program could be granted.
pub(super) fn layout_of(
    plan: &Plan,
    crew: &WorkerPool,
    fallback_worker: WorkerId,
    room: usize,
) -> Layout {
    let worker_id = |member: &WorkerEntry| member.worker().worker_id();
    let holders = |cores: Vec<CoreId>| -> Vec<WorkerId> {
        cores.into_iter().filter_map(|core| crew.holder_of(core).map(worker_id)).collect()
    };
    let spares: Vec<WorkerId> =
        crew.members.iter().filter(|m| m.is_spare()).map(worker_id).collect();
    let route_of = |class| {
        let workers = Some(holders(plan.cores_for(class))).filter(|workers| !workers.is_empty())?;
        let may_grow = plan.placement(class) == Some(&Placement::Anywhere);
        let future = spares.iter().take(if may_grow { room } else { 0 });
        let mut by_node: Vec<Vec<WorkerId>> = Vec::new();
        for core in plan.cores_for(class).into_iter().filter(|_| plan.stays_on_node(class)) {
            by_node.resize(by_node.len().max(plan.node_of(core) + 1), Vec::new());
            by_node[plan.node_of(core)].extend(holders(vec![core]));
        }
        Some(Route {
            spread_targets: workers.iter().chain(future).copied().collect(),
            workers,
            by_node,
        })
    };
    let normal = route_of(Class::NORMAL).unwrap_or_else(|| {
        let others = spares.iter().copied().filter(|&spare| spare != fallback_worker);
        let spread_targets =
            [fallback_worker].into_iter().chain(others).take(room.max(1)).collect();
        Route { workers: vec![fallback_worker], spread_targets, by_node: Vec::new() }
    });

    let mut layout = Layout {
        assignments: crew.members.iter().map(assignment_of).collect(),
        ..Layout::default()
    };
    for class in (0..Class::LIMIT).map(Class::new) {
        let route = match plan.placement(class) {
            Some(Placement::Dedicated) => {
                layout.dedicated.insert(class);
                None
            }
            Some(_) => Some(route_of(class).unwrap_or_else(|| normal.clone())),
            None => None,
        };
        for assignment in &mut layout.assignments {
            // Work of a class that has since been dedicated goes where normal work does.
            if route.as_ref().unwrap_or(&normal).workers.contains(&assignment.worker.worker_id()) {
                assignment.serves.insert(class);
            }
        }
        if plan.priority(class) == Priority::Low {
            layout.low_priority.insert(class);
        }
        layout.routes.push(route);
    }
    let open_holder = |&core: &CoreId| {
        crew.holder_of(core).filter(|_| plan.use_of(core) == Some(CoreUse::Open)).map(worker_id)
    };
    layout.cores = plan.cores().iter().map(open_holder).collect();
    layout.max_cores = plan.max_cores();
    if layout.routes.iter().flatten().any(|route| !route.by_node.is_empty()) {
        let cpus = plan.machine().last().map_or(0, |last| last.number() + 1);
        layout.nodes = (0..cpus).map(|cpu| plan.node_of(CoreId::new(cpu))).collect();
    }
    layout.core_requester = spares.first().copied().filter(|_| room > 0);
    layout
}

fn assignment_of(member: &WorkerEntry) -> Assignment {
    Assignment {
        worker: Arc::clone(member.worker()),
        core: member.core,
        serves: ClassSet::default(),
        watch: None,
        held_since: member.held_since,
        held_before: member.held_before,
    }
}
