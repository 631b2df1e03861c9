//! Translates a plan, which says what each core does, into a layout, which says what each worker
//! does.

use arachne_policy::{Class, CoreId, CoreUse, Placement, Plan, Priority};

use super::pool::{WorkerEntry, WorkerPool};
use crate::context::WorkerId;
use crate::sched::{ClassSet, Layout, Route};

/// `fallback_worker` is the coreless worker that takes work while no core is open. `room` is how
/// many more cores the runtime could be granted.
pub(super) fn layout_of(
    plan: &Plan,
    pool: &WorkerPool,
    fallback_worker: WorkerId,
    room: usize,
) -> Layout {
    let id_of = |entry: &WorkerEntry| entry.worker().id();
    let holders = pool.holders();
    let holder_of = |core| holders.get(&core).map(|&index| id_of(&pool.entries[index]));
    let coreless: Vec<WorkerId> =
        pool.entries.iter().filter(|entry| entry.is_coreless()).map(id_of).collect();
    let unstarted = room.saturating_sub(coreless.len());
    // `None` if the class has no core.
    let route_of = |class| {
        let cores = plan.cores_for(class);
        let workers: Vec<WorkerId> = cores.iter().copied().filter_map(holder_of).collect();
        let may_grow = plan.placement(class) == Some(&Placement::Anywhere);
        let future_holders = coreless.iter().take(if may_grow { room } else { 0 });
        let spread_targets = workers.iter().chain(future_holders).copied().collect();
        let unstarted_targets = if may_grow { unstarted } else { 0 };
        let mut by_node: Vec<Vec<WorkerId>> = Vec::new();
        for &core in cores.iter().filter(|_| plan.stays_on_node(class)) {
            by_node.resize(by_node.len().max(plan.node_of(core) + 1), Vec::new());
            by_node[plan.node_of(core)].extend(holder_of(core));
        }
        (!workers.is_empty()).then_some(Route {
            workers,
            spread_targets,
            unstarted_targets,
            by_node,
        })
    };
    let normal = route_of(Class::NORMAL).unwrap_or_else(|| {
        let others = coreless.iter().copied().filter(|&worker| worker != fallback_worker);
        let spread_targets =
            [fallback_worker].into_iter().chain(others).take(room.max(1)).collect();
        Route {
            workers: vec![fallback_worker],
            spread_targets,
            unstarted_targets: unstarted,
            by_node: Vec::new(),
        }
    });

    let mut layout = Layout {
        assignments: pool.entries.iter().map(|entry| entry.assignment.clone()).collect(),
        indexes: pool.entries.iter().map(id_of).zip(0..).collect(),
        worker_numbers: pool.next_number,
        ..Layout::default()
    };
    let mut like_normal = ClassSet::default();
    for class in (0..Class::LIMIT).map(Class::new) {
        let route = match plan.placement(class) {
            Some(Placement::Dedicated) => {
                layout.dedicated.insert(class);
                None
            }
            Some(_) => Some(route_of(class).unwrap_or_else(|| normal.clone())),
            None => None,
        };
        // A class with no route may still have work, spawned before the policy dropped or dedicated the
        // class. That work runs where normal work does.
        match route.as_ref().filter(|route| route.workers != normal.workers) {
            Some(route) => serve(&mut layout, route, ClassSet::of(class)),
            None => like_normal.insert(class),
        }
        match plan.priority(class) {
            Priority::Low => layout.background.insert(class),
            Priority::High => layout.high_priority.insert(class),
            _ if route
                .as_ref()
                .is_some_and(|it| it.workers == normal.workers && it.by_node.is_empty()) =>
            {
                layout.shared.insert(class);
            }
            _ => {}
        }
        layout.routes.push(route);
    }
    serve(&mut layout, &normal, like_normal);
    let is_serving = |&index: &usize| !layout.assignments[index].serves.is_empty();
    layout.serving = (0..layout.assignments.len()).filter(is_serving).collect();
    let holder_if_open =
        |&core: &CoreId| holder_of(core).filter(|_| plan.use_of(core) == Some(CoreUse::Open));
    layout.cores = plan.cores().iter().map(holder_if_open).collect();
    (layout.min_cores, layout.max_cores, layout.room) = (plan.min_cores(), plan.max_cores(), room);
    if layout.routes.iter().flatten().any(|route| !route.by_node.is_empty()) {
        let cpus = plan.machine().last().map_or(0, |last| last.number() + 1);
        layout.nodes = (0..cpus).map(|cpu| plan.node_of(CoreId::new(cpu))).collect();
    }
    layout.core_requester = coreless.first().copied().filter(|_| room > 0);
    layout
}

fn serve(layout: &mut Layout, route: &Route, classes: ClassSet) {
    for worker in &route.workers {
        let assignment = &mut layout.assignments[layout.indexes[worker]];
        assignment.serves = assignment.serves.union(classes);
    }
}
