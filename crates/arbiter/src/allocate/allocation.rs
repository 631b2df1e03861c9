//! An allocation in the making. Every step keeps it valid.

use super::Demand;
use super::machine::Machine;
use super::round_robin::{Rota, Turn};
use crate::cpus::Bits;
use crate::{CpuList, Priority};

/// The demands, in the form that the board consults.
pub(super) struct Claims<const WORDS: usize> {
    claims: Vec<Claim<WORDS>>,
    user_limits: Vec<usize>,
    /// The CPUs of programs that cannot use every CPU. Others leave these for last.
    contested: Bits<WORDS>,
    /// The union of the claims' levels.
    levels: u8,
}

struct Claim<const WORDS: usize> {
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

impl<const WORDS: usize> Claims<WORDS> {
    pub(super) fn new(machine: &Machine<WORDS>, demands: &[Demand]) -> Self {
        let mut by_user: Vec<_> = demands.iter().map(|demand| demand.user).zip(0..).collect();
        by_user.sort_unstable();
        let mut first_of_user = vec![0; demands.len()];
        for group in by_user.chunk_by(|a, b| a.0 == b.0) {
            group.iter().for_each(|&(_, index)| first_of_user[index] = group[0].1);
        }
        let mut all = Claims {
            claims: Vec::with_capacity(demands.len()),
            user_limits: Vec::new(),
            contested: Bits::EMPTY,
            levels: 0,
        };
        for (demand, first) in demands.iter().zip(first_of_user) {
            let user = all.claims.get(first).map_or(all.user_limits.len(), |claim| claim.user);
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
            all.claims.push(Claim {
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

impl<const WORDS: usize> Claim<WORDS> {
    fn total(&self) -> usize {
        self.wanted[Priority::COUNT - 1].into()
    }
}

pub(super) struct Board<'a, const WORDS: usize> {
    machine: &'a Machine<WORDS>,
    claims: &'a Claims<WORDS>,
    hands: Vec<Hand<WORDS>>,
    /// By user: how many more cores it may have.
    budgets: Vec<usize>,
    /// CPUs that anyone without a constraint may take.
    free: Bits<WORDS>,
    /// Those of them whose hypertwins are free too.
    whole: Bits<WORDS>,
    /// By node: how many cores the programs confined to it want.
    booked: Vec<usize>,
    /// Where programs that could run anywhere should not.
    avoided: Bits<WORDS>,
}

#[derive(Clone, Copy)]
struct Hand<const WORDS: usize> {
    held: Bits<WORDS>,
    count: usize,
    /// Its CPUs and their hypertwins. Under `no_shared_hypertwins`, all are kept for it.
    near: Bits<WORDS>,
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

impl<'a, const WORDS: usize> Board<'a, WORDS> {
    pub(super) fn new(machine: &'a Machine<WORDS>, claims: &'a Claims<WORDS>) -> Self {
        let hand = |claim: &Claim<WORDS>| Hand {
            held: Bits::EMPTY,
            count: 0,
            near: Bits::EMPTY,
            range: claim.allowed,
            needs_node: claim.one_numa_node,
        };
        Board {
            machine,
            claims,
            hands: claims.claims.iter().map(hand).collect(),
            budgets: claims.user_limits.clone(),
            free: machine.all,
            whole: machine.all,
            booked: vec![0; machine.nodes.len()],
            avoided: claims.contested,
        }
    }

    pub(super) fn into_grants(self) -> Vec<CpuList> {
        self.hands.iter().map(|hand| Machine::widen(hand.held)).collect()
    }

    /// The CPUs that a program could be given next.
    #[inline(always)]
    fn options(&self, who: usize) -> Bits<WORDS> {
        let (claim, hand) = (&self.claims.claims[who], &self.hands[who]);
        match (self.budgets[claim.user], claim.no_shared_hypertwins) {
            (0, _) => Bits::EMPTY,
            (_, true) => (self.whole | (hand.near - hand.held)) & hand.range,
            (_, false) => self.free & hand.range,
        }
    }

    #[inline(always)]
    fn give(&mut self, who: usize, cpu: usize) {
        let only = Bits(std::array::from_fn(|word| u64::from(word == cpu / 64) << (cpu % 64)));
        self.give_all(who, only, 1, self.machine.twins[cpu]);
    }

    /// `twins` are `cpus` and their hypertwins.
    #[inline(always)]
    fn give_all(&mut self, who: usize, cpus: Bits<WORDS>, count: usize, twins: Bits<WORDS>) {
        let (claim, hand) = (&self.claims.claims[who], &mut self.hands[who]);
        (hand.held, hand.near) = (hand.held | cpus, hand.near | twins);
        hand.count += count;
        self.budgets[claim.user] -= count;
        self.whole = self.whole - twins;
        self.free = self.free - if claim.no_shared_hypertwins { twins } else { cpus };
    }

    /// Confines a program to a node: its present one if that has room, and else the roomiest.
    fn choose_node(&mut self, who: usize) {
        let (claim, options, nodes) =
            (&self.claims.claims[who], self.options(who), &self.machine.nodes);
        let merit = |&node: &usize| {
            let room = (nodes[node] & claim.allowed).len().saturating_sub(self.booked[node]);
            let room = room.min((nodes[node] & options).len());
            (room.min(claim.total()), !(nodes[node] & claim.current).is_empty(), room)
        };
        let usable = (0..nodes.len()).rev().filter(|&node| !(nodes[node] & options).is_empty());
        if let Some(node) = usable.max_by_key(merit) {
            self.confine(who, node);
        }
    }

    fn confine(&mut self, who: usize, node: usize) {
        let (claim, cpus) = (&self.claims.claims[who], self.machine.nodes[node]);
        self.booked[node] += claim.total();
        self.avoided = self.avoided | cpus;
        (self.hands[who].range, self.hands[who].needs_node) = (claim.allowed & cpus, false);
    }

    /// Hands out cores in fair order until no request fits. It packs hypertwins tightly, which
    /// leaves the most room for programs that will not share them.
    pub(super) fn deal(&mut self) {
        let claims = &self.claims.claims;
        let mut rota = Rota::default();
        for level in (0..Priority::COUNT).filter(|level| self.claims.levels >> level & 1 != 0) {
            let wants = |board: &Self, who: usize| {
                board.hands[who].count < claims[who].wanted[level].into()
            };
            let askers = (0..claims.len()).filter(|&who| {
                claims[who].levels >> level & 1 != 0
                    && wants(self, who)
                    && !self.options(who).is_empty()
            });
            rota.fill(askers.map(|who| (claims[who].user, who)));
            rota.run(|who| match self.deal_one(who) {
                true if wants(self, who) => Turn::WantsMore,
                true => Turn::Satisfied,
                false => Turn::NothingFits,
            });
        }
    }

    #[inline(always)]
    fn deal_one(&mut self, who: usize) -> bool {
        if self.hands[who].needs_node {
            self.choose_node(who);
        }
        let options = self.options(who);
        let preferred =
            Some(options - self.avoided).filter(|cpus| !cpus.is_empty()).unwrap_or(options);
        let cpu = (preferred & self.hands[who].near)
            .first()
            .or_else(|| best(preferred, [preferred - self.whole]));
        cpu.inspect(|&cpu| self.give(who, cpu)).is_some()
    }

    /// A board with no cores given out, on which programs have the nodes that they have on this one.
    fn cleared(&self) -> Self {
        let mut board = Board::new(self.machine, self.claims);
        for (hand, dealt) in board.hands.iter_mut().zip(&self.hands) {
            (hand.range, hand.needs_node) = (dealt.range, dealt.needs_node);
        }
        board.booked.clone_from(&self.booked);
        board
    }

    /// Gives a program those of `cpus` that it may have, until it has `limit`.
    #[inline(always)]
    fn keep(&mut self, who: usize, cpus: Bits<WORDS>, limit: usize) {
        let (count, user) = (cpus.len(), self.claims.claims[who].user);
        let room = self.budgets[user].min(limit.saturating_sub(self.hands[who].count));
        if count <= room && !self.hands[who].needs_node && (cpus - self.options(who)).is_empty() {
            let twins = cpus.iter().fold(cpus, |all, cpu| all | self.machine.twins[cpu]);
            return self.give_all(who, cpus, count, twins);
        }
        for cpu in cpus.iter() {
            if self.hands[who].count < limit && self.options(who).contains(cpu) {
                if self.hands[who].needs_node {
                    let node = self.machine.nodes.iter().position(|node| node.contains(cpu));
                    self.confine(who, node.expect("every CPU is on a node"));
                }
                self.give(who, cpu);
            }
        }
    }

    /// The present allocation, if it is valid and everyone has at least what this deal gives them.
    pub(super) fn keep_everything(&self) -> Option<Self> {
        let claims = &self.claims.claims;
        if claims.iter().zip(&self.hands).any(|(claim, fair)| claim.current.len() < fair.count) {
            return None;
        }
        let mut board = self.cleared();
        (0..claims.len()).for_each(|who| board.keep(who, claims[who].current, claims[who].total()));
        board.matches(self).then_some(board)
    }

    /// This deal's numbers, on cores as near to the present ones as can be.
    pub(super) fn rearrange(&self) -> Option<Self> {
        let claims = &self.claims.claims;
        let kept: Vec<_> = (0..claims.len()).map(|who| self.worth_keeping(who)).collect();
        let unclaimed = kept.iter().fold(self.machine.all, |rest, &kept| rest - kept);
        let mut board = self.cleared();
        // Those with constraints go first, and displace others only if they must.
        for is_constrained in [true, false] {
            let group =
                || (0..claims.len()).filter(|&who| claims[who].is_constrained == is_constrained);
            group().for_each(|who| board.keep(who, kept[who], self.hands[who].count));
            group().for_each(|who| board.top_up(who, self.hands[who].count, unclaimed));
        }
        board.matches(self).then_some(board)
    }

    /// A program's present cores, less any surplus. Those without their twins go first.
    #[inline(always)]
    fn worth_keeping(&self, who: usize) -> Bits<WORDS> {
        let mut kept = self.claims.claims[who].current & self.hands[who].range;
        for _ in self.hands[who].count..kept.len() {
            let lone = kept.iter().filter(|&cpu| !(self.machine.twins[cpu] - kept).is_empty());
            kept.remove(lone.last().or(kept.iter().last()).expect("there is a surplus"));
        }
        kept
    }

    #[inline(always)]
    fn top_up(&mut self, who: usize, count: usize, unclaimed: Bits<WORDS>) {
        if self.hands[who].count >= count {
            return;
        }
        let is_alone = |&cpu: &usize| (self.machine.twins[cpu] - unclaimed).is_empty();
        let quiet: Bits<WORDS> = (self.whole & unclaimed).iter().filter(is_alone).collect();
        while self.hands[who].count < count {
            let hand = &self.hands[who];
            let home = hand
                .held
                .first()
                .map_or_else(|| self.roomiest(who, unclaimed), |cpu| self.machine.neighbours[cpu]);
            let Some(cpu) =
                best(self.options(who), [unclaimed, hand.near, home, quiet & self.whole])
            else {
                return;
            };
            self.give(who, cpu);
        }
    }

    fn roomiest(&self, who: usize, unclaimed: Bits<WORDS>) -> Bits<WORDS> {
        let room = self.options(who) & unclaimed;
        self.machine
            .nodes
            .iter()
            .rev()
            .copied()
            .max_by_key(|&node| (node & room).len())
            .unwrap_or(room)
    }

    fn matches(&self, fair: &Self) -> bool {
        self.hands.iter().zip(&fair.hands).all(|(hand, fair)| hand.count >= fair.count)
    }
}
