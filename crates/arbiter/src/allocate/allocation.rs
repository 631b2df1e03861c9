//! An allocation under construction. After every step it satisfies every program's constraints.

use super::Demand;
use super::machine::Machine;
use super::round_robin::{Outcome, RoundRobin};
use crate::cpus::Bits;
use crate::{CpuList, Priority};

/// The [`Demand`]s, converted once to the bit sets and totals that an [`Allocation`] reads. A
/// program is identified by its index among them.
pub(super) struct PreparedDemands<const WORDS: usize> {
    programs: Vec<PreparedDemand<WORDS>>,
    /// By user: the most cores that its programs may have together.
    user_limits: Vec<usize>,
    /// The CPUs allowed to programs that cannot use the whole machine. Other programs take these
    /// last.
    contested: Bits<WORDS>,
    /// A bit for each priority at which any program wants cores.
    levels: u8,
}

struct PreparedDemand<const WORDS: usize> {
    /// An index into `user_limits`. Users are numbered in order of their first demand.
    user: usize,
    /// By priority: the number of cores wanted at that priority and all higher ones together.
    wanted: [u16; Priority::COUNT],
    /// A bit for each priority at which this program wants cores.
    levels: u8,
    no_shared_hypertwins: bool,
    one_numa_node: bool,
    is_constrained: bool,
    allowed: Bits<WORDS>,
    current: Bits<WORDS>,
}

impl<const WORDS: usize> PreparedDemands<WORDS> {
    pub(super) fn new(machine: &Machine<WORDS>, demands: &[Demand]) -> Self {
        let mut by_user: Vec<_> = demands.iter().map(|demand| demand.user).zip(0..).collect();
        by_user.sort_unstable();
        let mut first_of_user = vec![0; demands.len()];
        for group in by_user.chunk_by(|a, b| a.0 == b.0) {
            group.iter().for_each(|&(_, index)| first_of_user[index] = group[0].1);
        }
        let mut all = PreparedDemands {
            programs: Vec::with_capacity(demands.len()),
            user_limits: Vec::new(),
            contested: Bits::EMPTY,
            levels: 0,
        };
        for (demand, first) in demands.iter().zip(first_of_user) {
            let user = all.programs.get(first).map_or(all.user_limits.len(), |first| first.user);
            all.user_limits.resize(all.user_limits.len().max(user + 1), usize::MAX);
            all.user_limits[user] = all.user_limits[user].min(demand.user_limit);
            let allowed = machine.narrow(&demand.allowed);
            if allowed != machine.all {
                all.contested = all.contested | allowed;
            }
            let mut total = 0usize;
            let levels =
                demand.cores.iter().rev().fold(0, |bits, &cores| bits << 1 | u8::from(cores > 0));
            all.levels |= levels;
            all.programs.push(PreparedDemand {
                user,
                levels,
                wanted: demand.cores.map(|cores| {
                    total = total.saturating_add(cores).min(CpuList::LIMIT);
                    total as u16
                }),
                no_shared_hypertwins: demand.no_shared_hypertwins,
                one_numa_node: demand.one_numa_node,
                is_constrained: demand.no_shared_hypertwins
                    || demand.one_numa_node
                    || allowed != machine.all,
                allowed,
                current: machine.narrow(&demand.current) & allowed,
            });
        }
        all
    }
}

impl<const WORDS: usize> PreparedDemand<WORDS> {
    fn total(&self) -> usize {
        self.wanted[Priority::COUNT - 1].into()
    }
}

/// Which CPUs each program has been given so far, and which are left.
pub(super) struct Allocation<'a, const WORDS: usize> {
    machine: &'a Machine<WORDS>,
    prepared: &'a PreparedDemands<WORDS>,
    /// By program.
    shares: Vec<Share<WORDS>>,
    /// By user: how many more cores its programs may be given.
    budgets: Vec<usize>,
    /// CPUs that anyone without a constraint may take.
    free: Bits<WORDS>,
    /// The free CPUs whose hypertwins are all free too.
    free_with_twins: Bits<WORDS>,
    /// By NUMA node: how many cores are wanted by the programs confined to it.
    node_demand: Vec<usize>,
    /// CPUs that constrained programs depend on, so [`distribute`](Self::distribute) gives them out
    /// only when a program has no other option.
    avoided: Bits<WORDS>,
}

/// One program's part of an [`Allocation`].
#[derive(Clone, Copy)]
struct Share<const WORDS: usize> {
    held: Bits<WORDS>,
    count: usize,
    /// `held` and its hypertwins. Under `no_shared_hypertwins`, no other program gets any of them.
    with_twins: Bits<WORDS>,
    /// The CPUs that the program may use. Choosing a NUMA node narrows them to that node.
    range: Bits<WORDS>,
    /// The program asked for `one_numa_node`, and no node has been chosen yet.
    needs_node: bool,
}

/// Narrows `candidates` to each of the `preferences` in order, skipping any that would leave none,
/// and returns the lowest CPU that remains.
#[inline(always)]
fn best<const WORDS: usize, const N: usize>(
    mut candidates: Bits<WORDS>,
    preferences: [Bits<WORDS>; N],
) -> Option<usize> {
    for preferred in preferences {
        if !(candidates & preferred).is_empty() {
            candidates = candidates & preferred;
        }
    }
    candidates.first()
}

impl<'a, const WORDS: usize> Allocation<'a, WORDS> {
    pub(super) fn new(machine: &'a Machine<WORDS>, prepared: &'a PreparedDemands<WORDS>) -> Self {
        let share = |demand: &PreparedDemand<WORDS>| Share {
            held: Bits::EMPTY,
            count: 0,
            with_twins: Bits::EMPTY,
            range: demand.allowed,
            needs_node: demand.one_numa_node,
        };
        Allocation {
            machine,
            prepared,
            shares: prepared.programs.iter().map(share).collect(),
            budgets: prepared.user_limits.clone(),
            free: machine.all,
            free_with_twins: machine.all,
            node_demand: vec![0; machine.nodes.len()],
            avoided: prepared.contested,
        }
    }

    pub(super) fn into_grants(self) -> Vec<CpuList> {
        self.shares.iter().map(|share| Machine::widen(share.held)).collect()
    }

    /// The CPUs that a program could be given next.
    #[inline(always)]
    fn options(&self, program: usize) -> Bits<WORDS> {
        let (demand, share) = (&self.prepared.programs[program], &self.shares[program]);
        match (self.budgets[demand.user], demand.no_shared_hypertwins) {
            (0, _) => Bits::EMPTY,
            (_, true) => (self.free_with_twins | (share.with_twins - share.held)) & share.range,
            (_, false) => self.free & share.range,
        }
    }

    #[inline(always)]
    fn give(&mut self, program: usize, cpu: usize) {
        let only = Bits(std::array::from_fn(|word| u64::from(word == cpu / 64) << (cpu % 64)));
        self.give_all(program, only, 1, self.machine.twins[cpu]);
    }

    /// Gives a program `cpus`, of which there are `count`. `twins` is `cpus` and their hypertwins.
    #[inline(always)]
    fn give_all(&mut self, program: usize, cpus: Bits<WORDS>, count: usize, twins: Bits<WORDS>) {
        let (demand, share) = (&self.prepared.programs[program], &mut self.shares[program]);
        (share.held, share.with_twins) = (share.held | cpus, share.with_twins | twins);
        share.count += count;
        self.budgets[demand.user] -= count;
        self.free_with_twins = self.free_with_twins - twins;
        self.free = self.free - if demand.no_shared_hypertwins { twins } else { cpus };
    }

    /// Confines a program to the NUMA node that can meet the most of its demand. A tie goes to a
    /// node on which it has cores now, and then to the one with the most room.
    fn choose_node(&mut self, program: usize) {
        let (demand, options, nodes) =
            (&self.prepared.programs[program], self.options(program), &self.machine.nodes);
        let merit = |&node: &usize| {
            let room = (nodes[node] & demand.allowed).len().saturating_sub(self.node_demand[node]);
            let room = room.min((nodes[node] & options).len());
            (room.min(demand.total()), !(nodes[node] & demand.current).is_empty(), room)
        };
        let usable = (0..nodes.len()).rev().filter(|&node| !(nodes[node] & options).is_empty());
        if let Some(node) = usable.max_by_key(merit) {
            self.confine(program, node);
        }
    }

    fn confine(&mut self, program: usize, node: usize) {
        let (demand, cpus) = (&self.prepared.programs[program], self.machine.nodes[node]);
        self.node_demand[node] += demand.total();
        self.avoided = self.avoided | cpus;
        (self.shares[program].range, self.shares[program].needs_node) =
            (demand.allowed & cpus, false);
    }

    /// Gives out cores one at a time, by priority and then round robin, until no request fits. It
    /// fills partly used physical cores first, which leaves the most whole ones for programs that
    /// will not share hypertwins.
    pub(super) fn distribute(&mut self) {
        let demands = &self.prepared.programs;
        let mut round_robin = RoundRobin::default();
        for level in (0..Priority::COUNT).filter(|level| self.prepared.levels >> level & 1 != 0) {
            let wants = |allocation: &Self, program: usize| {
                allocation.shares[program].count < demands[program].wanted[level].into()
            };
            let wanting = (0..demands.len()).filter(|&program| {
                demands[program].levels >> level & 1 != 0
                    && wants(self, program)
                    && !self.options(program).is_empty()
            });
            round_robin.fill(wanting.map(|program| (demands[program].user, program)));
            round_robin.run(|program| match self.give_next(program) {
                true if wants(self, program) => Outcome::WantsMore,
                true => Outcome::Satisfied,
                false => Outcome::NothingFits,
            });
        }
    }

    #[inline(always)]
    fn give_next(&mut self, program: usize) -> bool {
        if self.shares[program].needs_node {
            self.choose_node(program);
        }
        let options = self.options(program);
        let preferred =
            Some(options - self.avoided).filter(|cpus| !cpus.is_empty()).unwrap_or(options);
        let cpu = (preferred & self.shares[program].with_twins)
            .first()
            .or_else(|| best(preferred, [preferred - self.free_with_twins]));
        cpu.inspect(|&cpu| self.give(program, cpu)).is_some()
    }

    /// An empty allocation that keeps this one's choice of NUMA node for each program.
    fn cleared(&self) -> Self {
        let mut allocation = Allocation::new(self.machine, self.prepared);
        for (share, fair) in allocation.shares.iter_mut().zip(&self.shares) {
            (share.range, share.needs_node) = (fair.range, fair.needs_node);
        }
        allocation.node_demand.clone_from(&self.node_demand);
        allocation
    }

    /// Gives a program as many of `cpus` as its constraints allow, until it has `limit` in all.
    #[inline(always)]
    fn keep(&mut self, program: usize, cpus: Bits<WORDS>, limit: usize) {
        let (count, user) = (cpus.len(), self.prepared.programs[program].user);
        let room = self.budgets[user].min(limit.saturating_sub(self.shares[program].count));
        if count <= room
            && !self.shares[program].needs_node
            && (cpus - self.options(program)).is_empty()
        {
            let twins = cpus.iter().fold(cpus, |all, cpu| all | self.machine.twins[cpu]);
            return self.give_all(program, cpus, count, twins);
        }
        for cpu in cpus.iter() {
            if self.shares[program].count < limit && self.options(program).contains(cpu) {
                if self.shares[program].needs_node {
                    let node = self.machine.nodes.iter().position(|node| node.contains(cpu));
                    self.confine(program, node.expect("every CPU is on a node"));
                }
                self.give(program, cpu);
            }
        }
    }

    /// Returns an allocation in which every program keeps its current cores, as far as it wants
    /// them and its constraints allow. `None` if a program would have fewer than in `self`, the
    /// fair allocation.
    pub(super) fn keep_everything(&self) -> Option<Self> {
        let demands = &self.prepared.programs;
        if demands.iter().zip(&self.shares).any(|(demand, fair)| demand.current.len() < fair.count)
        {
            return None;
        }
        let mut allocation = self.cleared();
        (0..demands.len()).for_each(|program| {
            allocation.keep(program, demands[program].current, demands[program].total())
        });
        allocation.covers(self).then_some(allocation)
    }

    /// Returns an allocation with the same counts as `self`, the fair allocation, that moves as few
    /// of the current cores as it can. `None` if the constraints prevent that.
    pub(super) fn rearrange(&self) -> Option<Self> {
        let demands = &self.prepared.programs;
        let kept: Vec<_> = (0..demands.len()).map(|program| self.worth_keeping(program)).collect();
        let unclaimed = kept.iter().fold(self.machine.all, |rest, &kept| rest - kept);
        let mut allocation = self.cleared();
        // Constrained programs have fewer options, so they choose first. They take a core that
        // another program could keep only if nothing else fits.
        for is_constrained in [true, false] {
            let group = || {
                (0..demands.len())
                    .filter(|&program| demands[program].is_constrained == is_constrained)
            };
            group().for_each(|program| {
                allocation.keep(program, kept[program], self.shares[program].count)
            });
            group().for_each(|program| {
                allocation.top_up(program, self.shares[program].count, unclaimed)
            });
        }
        allocation.covers(self).then_some(allocation)
    }

    /// A program's current cores, cut down to its count in this allocation. Cores whose hypertwins
    /// it lacks are dropped first, so that it keeps whole physical cores.
    #[inline(always)]
    fn worth_keeping(&self, program: usize) -> Bits<WORDS> {
        let mut kept = self.prepared.programs[program].current & self.shares[program].range;
        for _ in self.shares[program].count..kept.len() {
            let lone = kept.iter().filter(|&cpu| !(self.machine.twins[cpu] - kept).is_empty());
            kept.remove(lone.last().or(kept.iter().last()).expect("there is a surplus"));
        }
        kept
    }

    /// Adds cores until a program has `count`. In order, it prefers `unclaimed` CPUs, which no
    /// program is keeping, hypertwins of the program's own, its socket, and whole physical cores.
    #[inline(always)]
    fn top_up(&mut self, program: usize, count: usize, unclaimed: Bits<WORDS>) {
        if self.shares[program].count >= count {
            return;
        }
        let is_alone = |&cpu: &usize| (self.machine.twins[cpu] - unclaimed).is_empty();
        let untouched: Bits<WORDS> =
            (self.free_with_twins & unclaimed).iter().filter(is_alone).collect();
        while self.shares[program].count < count {
            let share = &self.shares[program];
            let nearby = share.held.first().map_or_else(
                || self.roomiest(program, unclaimed),
                |cpu| self.machine.neighbours[cpu],
            );
            let Some(cpu) = best(
                self.options(program),
                [unclaimed, share.with_twins, nearby, untouched & self.free_with_twins],
            ) else {
                return;
            };
            self.give(program, cpu);
        }
    }

    /// The CPUs of the NUMA node with the most `unclaimed` CPUs that the program could take.
    fn roomiest(&self, program: usize, unclaimed: Bits<WORDS>) -> Bits<WORDS> {
        let room = self.options(program) & unclaimed;
        self.machine
            .nodes
            .iter()
            .rev()
            .copied()
            .max_by_key(|&node| (node & room).len())
            .unwrap_or(room)
    }

    /// Whether every program has at least as many cores here as in `fair`.
    fn covers(&self, fair: &Self) -> bool {
        self.shares.iter().zip(&fair.shares).all(|(share, fair)| share.count >= fair.count)
    }
}
