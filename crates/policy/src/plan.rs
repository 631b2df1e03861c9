//! The plan: a policy's decisions, as data that the runtime carries out.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Class, CoreId, CoreUse, CpuLocation, Priority, Tenant};

/// Where the work of one class goes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// On any open core.
    Anywhere,
    /// On those of these cores that are open.
    On(Vec<CoreId>),
    /// Each thread is a [`Tenant`], which the policy seats on a core of its own.
    Dedicated,
}

/// The cores that a program holds and wants, and the use of each.
///
/// An edit that names a core which is not held, or a tenant which has left, does nothing.
#[derive(Debug)]
pub struct Plan {
    min_cores: usize,
    max_cores: usize,
    requested: usize,
    /// The cores held, oldest first.
    cores: Vec<CoreId>,
    uses: BTreeMap<CoreId, CoreUse>,
    tenants: BTreeMap<Tenant, Class>,
    classes: BTreeMap<Class, (Placement, Priority)>,
    release_first: Option<CoreId>,
    preferred: Vec<CoreId>,
    kept_on_node: BTreeSet<Class>,
    /// The location of every core that the program might be granted.
    locations: BTreeMap<CoreId, CpuLocation>,
}

/// Edits.
impl Plan {
    /// Asks for this many cores in all, within the program's minimum and maximum.
    pub fn request(&mut self, cores: usize) {
        self.requested = cores;
    }

    /// Names the core to give up when the request next falls below the number held.
    pub fn release_first(&mut self, core: CoreId) {
        self.release_first = Some(core);
    }

    /// Names the cores to take first when the program gains more. It has no effect under the
    /// arbiter, which chooses the cores itself.
    pub fn prefer(&mut self, cores: impl IntoIterator<Item = CoreId>) {
        self.preferred = cores.into_iter().collect();
    }

    /// Sets whether new work of a class starts on its spawner's NUMA node, while the class has a
    /// core there. Work that is left waiting may still be stolen by another node.
    pub fn keep_on_node(&mut self, class: Class, keeps: bool) {
        _ = if keeps { self.kept_on_node.insert(class) } else { self.kept_on_node.remove(&class) };
    }

    /// Lets a class run on any open core.
    pub fn share(&mut self, class: Class) {
        self.place(class, Placement::Anywhere);
    }

    /// Keeps a class on these cores. While none of them is open, the class runs where normal work
    /// does.
    pub fn share_on(&mut self, class: Class, cores: impl IntoIterator<Item = CoreId>) {
        self.place(class, Placement::On(cores.into_iter().collect()));
    }

    /// Makes each later thread of a class a [`Tenant`]. [`Class::NORMAL`] cannot be dedicated.
    pub fn dedicate(&mut self, class: Class) {
        if class != Class::NORMAL {
            self.place(class, Placement::Dedicated);
        }
    }

    /// Sets the priority of a class. Does nothing if the class has not been shared or dedicated.
    pub fn set_priority(&mut self, class: Class, priority: Priority) {
        if let Some((_, current)) = self.classes.get_mut(&class) {
            *current = priority;
        }
    }

    /// Stops new work from reaching a core. Work that can move leaves it, and the rest still runs
    /// there.
    pub fn close(&mut self, core: CoreId) {
        self.set_use(core, CoreUse::Closed);
    }

    /// Empties a core, which then stays idle until it is reopened or seated. Threads that cannot
    /// move carry on without a core.
    pub fn drain(&mut self, core: CoreId) {
        self.set_use(core, CoreUse::Idle);
    }

    /// Lets a core take spawns again.
    pub fn reopen(&mut self, core: CoreId) {
        self.set_use(core, CoreUse::Open);
    }

    /// Drains a core and gives it to a tenant. A core that the tenant had before is left idle.
    pub fn seat(&mut self, tenant: Tenant, core: CoreId) {
        if self.class_of(tenant).is_some() && self.use_of(core).is_some() {
            self.unseat(tenant);
            self.set_use(core, CoreUse::Seated(tenant));
        }
    }

    fn place(&mut self, class: Class, placement: Placement) {
        if class.number() < Class::LIMIT {
            self.classes.insert(class, (placement, self.priority(class)));
        }
    }

    fn set_use(&mut self, core: CoreId, new: CoreUse) {
        if let Some(current) = self.uses.get_mut(&core) {
            *current = new;
        }
    }

    fn unseat(&mut self, tenant: Tenant) {
        if let Some(core) = self.seat_of(tenant) {
            self.drain(core);
        }
    }
}

/// Queries.
impl Plan {
    /// The fewest cores that the program asks for.
    pub fn min_cores(&self) -> usize {
        self.min_cores
    }

    /// The most cores that the program asks for. It rises if the process is given more CPUs.
    pub fn max_cores(&self) -> usize {
        self.max_cores
    }

    /// The number of cores asked for. Fewer may be granted.
    pub fn requested(&self) -> usize {
        self.requested.clamp(self.min_cores, self.max_cores)
    }

    /// The cores held, oldest first.
    pub fn cores(&self) -> &[CoreId] {
        &self.cores
    }

    /// The cores that take spawns, oldest first.
    pub fn open_cores(&self) -> Vec<CoreId> {
        self.cores.iter().copied().filter(|core| self.uses[core] == CoreUse::Open).collect()
    }

    /// The cores given to [`prefer`](Self::prefer).
    pub fn preferred(&self) -> &[CoreId] {
        &self.preferred
    }

    /// Whether [`keep_on_node`](Self::keep_on_node) is set for a class.
    pub fn stays_on_node(&self, class: Class) -> bool {
        self.kept_on_node.contains(&class)
    }

    /// Every core whose location is known, held or not, in order of number.
    pub fn machine(&self) -> Vec<CoreId> {
        self.locations.keys().copied().collect()
    }

    /// A core's NUMA node, or 0 if that is unknown.
    pub fn node_of(&self, core: CoreId) -> usize {
        self.locations.get(&core).map_or(0, |location| location.node)
    }

    /// The other hypertwins of a core, held or not.
    pub fn twins_of(&self, core: CoreId) -> Vec<CoreId> {
        let location = self.locations.get(&core);
        self.locations
            .iter()
            .filter(|&(&id, it)| id != core && Some(it) == location)
            .map(|(&id, _)| id)
            .collect()
    }

    /// What a core is doing, if it is held.
    pub fn use_of(&self, core: CoreId) -> Option<CoreUse> {
        self.uses.get(&core).copied()
    }

    /// The live threads of dedicated classes, seated or not, oldest first.
    pub fn tenants(&self) -> Vec<Tenant> {
        self.tenants.keys().copied().collect()
    }

    /// The class that a live tenant was spawned in.
    pub fn class_of(&self, tenant: Tenant) -> Option<Class> {
        self.tenants.get(&tenant).copied()
    }

    /// The core on which a tenant is seated, if any.
    pub fn seat_of(&self, tenant: Tenant) -> Option<CoreId> {
        let seated = CoreUse::Seated(tenant);
        self.uses.iter().find(|&(_, &using)| using == seated).map(|(&core, _)| core)
    }

    /// How a class is placed; `None` if it is unknown.
    pub fn placement(&self, class: Class) -> Option<&Placement> {
        self.classes.get(&class).map(|(placement, _)| placement)
    }

    /// The priority at which a class runs.
    pub fn priority(&self, class: Class) -> Priority {
        self.classes.get(&class).map_or(Priority::Normal, |&(_, priority)| priority)
    }

    /// The open cores that a class is placed on.
    pub fn cores_for(&self, class: Class) -> Vec<CoreId> {
        match self.placement(class) {
            Some(Placement::Anywhere) => self.open_cores(),
            Some(Placement::On(set)) => {
                self.open_cores().into_iter().filter(|c| set.contains(c)).collect()
            }
            Some(Placement::Dedicated) | None => Vec::new(),
        }
    }

    /// The core to give up next. Among those with no tenant, it is the one named by
    /// [`release_first`](Self::release_first), or else the newest. If all have tenants, it is the
    /// newest.
    pub fn next_to_release(&self) -> Option<CoreId> {
        let spare = |&core: &CoreId| {
            self.use_of(core).is_some_and(|using| !matches!(using, CoreUse::Seated(_)))
        };
        let chosen = self.release_first.filter(spare);
        chosen.or_else(|| self.cores.iter().copied().rfind(spare)).or(self.cores.last().copied())
    }
}

/// Records of what has happened, which only the [`Planner`](crate::Planner) makes.
impl Plan {
    pub(crate) fn new(
        min_cores: usize,
        max_cores: usize,
        locations: BTreeMap<CoreId, CpuLocation>,
    ) -> Plan {
        Plan {
            min_cores,
            max_cores,
            requested: min_cores,
            cores: Vec::new(),
            uses: BTreeMap::new(),
            tenants: BTreeMap::new(),
            classes: BTreeMap::from([(Class::NORMAL, (Placement::Anywhere, Priority::Normal))]),
            release_first: None,
            preferred: Vec::new(),
            kept_on_node: BTreeSet::new(),
            locations,
        }
    }

    pub(crate) fn raise_max_cores(&mut self, max_cores: usize) {
        self.max_cores = self.max_cores.max(max_cores);
    }

    pub(crate) fn add_core(&mut self, core: CoreId) {
        self.cores.push(core);
        self.uses.insert(core, CoreUse::Open);
    }

    pub(crate) fn remove_core(&mut self, core: CoreId) {
        self.cores.retain(|&held| held != core);
        self.uses.remove(&core);
        self.release_first.take_if(|chosen| *chosen == core);
    }

    pub(crate) fn add_tenant(&mut self, tenant: Tenant, class: Class) {
        self.tenants.insert(tenant, class);
    }

    pub(crate) fn remove_tenant(&mut self, tenant: Tenant) {
        self.unseat(tenant);
        self.tenants.remove(&tenant);
    }

    /// Cleans up after a policy that has panicked: reopens its cores, and lets its shared classes
    /// run anywhere. Its classes stay known, and its tenants keep their cores.
    pub(crate) fn reset(&mut self) {
        for using in self.uses.values_mut() {
            if !matches!(using, CoreUse::Seated(_)) {
                *using = CoreUse::Open;
            }
        }
        for (placement, _) in self.classes.values_mut() {
            if *placement != Placement::Dedicated {
                *placement = Placement::Anywhere;
            }
        }
    }
}
