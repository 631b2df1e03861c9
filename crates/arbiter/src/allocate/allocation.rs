//! An allocation in the making. Every step keeps it valid.

use super::Demand;
use super::machine::Machine;
use super::round_robin::{Outcome, RoundRobin};
use crate::cpus::Bits;
use crate::{CpuList, Priority};

/// The demands, in the form that the board consults.
pub(super) struct PreparedDemands<const WORDS: usize> {
    programs: Vec<PreparedDemand<WORDS>>,
    user_limits: Vec<usize>,
    /// The CPUs of programs that cannot use every CPU. Others leave these for last.
    contested: Bits<WORDS>,
    /// The union of the claims' levels.
    levels: u8,
}

struct PreparedDemand<const WORDS: usize> {
    /// Users are numbered in order of their first demand.
    user: usize,
    /// The cores wanted at each priority and all above it.
    wanted: [u16; Priority::COUNT],
    /// A bit for each priority at which it wants any.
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

pub(super) struct Allocation<'a, const WORDS: usize> {
    machine: &'a Machine<WORDS>,
    prepared: &'a PreparedDemands<WORDS>,
    shares: Vec<Share<WORDS>>,
    /// By user: how many more cores it may have.
    budgets: Vec<usize>,
    /// CPUs that anyone without a constraint may take.
    free: Bits<WORDS>,
    /// Those of them whose hypertwins are free too.
    free_with_twins: Bits<WORDS>,
    /// By node: how many cores the programs confined to it want.
    node_demand: Vec<usize>,
    /// Where programs that could run anywhere should not.
    avoided: Bits<WORDS>,
}

#[derive(Clone, Copy)]
struct Share<const WORDS: usize> {
    held: Bits<WORDS>,
    count: usize,
    /// Its CPUs and their hypertwins. Under `no_shared_hypertwins`, all are kept for it.
    with_twins: Bits<WORDS>,
    /// The CPUs that it may use, which are on one node once one is chosen.
    range: Bits<WORDS>,
    needs_node: bool,
}

/// The first of `candidates` that is in as many of the `preferences` as can be, taken in order.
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

    /// `twins` are `cpus` and their hypertwins.
    #[inline(always)]
    fn give_all(&mut self, program: usize, cpus: Bits<WORDS>, count: usize, twins: Bits<WORDS>) {
        let (demand, share) = (&self.prepared.programs[program], &mut self.shares[program]);
        (share.held, share.with_twins) = (share.held | cpus, share.with_twins | twins);
        share.count += count;
        self.budgets[demand.user] -= count;
        self.free_with_twins = self.free_with_twins - twins;
        self.free = self.free - if demand.no_shared_hypertwins { twins } else { cpus };
    }

    /// Confines a program to a node: its present one if that has room, and else the roomiest.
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

    /// Hands out cores in fair order until no request fits. It packs hypertwins tightly, which
    /// leaves the most room for programs that will not share them.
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

    /// A board with no cores given out, on which programs have the nodes that they have on this one.
    fn cleared(&self) -> Self {
        let mut allocation = Allocation::new(self.machine, self.prepared);
        for (share, fair) in allocation.shares.iter_mut().zip(&self.shares) {
            (share.range, share.needs_node) = (fair.range, fair.needs_node);
        }
        allocation.node_demand.clone_from(&self.node_demand);
        allocation
    }

    /// Gives a program those of `cpus` that it may have, until it has `limit`.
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

    /// The present allocation, if it is valid and everyone has at least what this deal gives them.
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

    /// This deal's numbers, on cores as near to the present ones as can be.
    pub(super) fn rearrange(&self) -> Option<Self> {
        let demands = &self.prepared.programs;
        let kept: Vec<_> = (0..demands.len()).map(|program| self.worth_keeping(program)).collect();
        let unclaimed = kept.iter().fold(self.machine.all, |rest, &kept| rest - kept);
        let mut allocation = self.cleared();
        // Those with constraints go first, and displace others only if they must.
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

    /// A program's present cores, less any surplus. Those without their twins go first.
    #[inline(always)]
    fn worth_keeping(&self, program: usize) -> Bits<WORDS> {
        let mut kept = self.prepared.programs[program].current & self.shares[program].range;
        for _ in self.shares[program].count..kept.len() {
            let lone = kept.iter().filter(|&cpu| !(self.machine.twins[cpu] - kept).is_empty());
            kept.remove(lone.last().or(kept.iter().last()).expect("there is a surplus"));
        }
        kept
    }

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

    fn covers(&self, fair: &Self) -> bool {
        self.shares.iter().zip(&fair.shares).all(|(share, fair)| share.count >= fair.count)
    }
}
