//! Decides which program gets which core, as a pure function.
//!
//! There are two passes. The first fixes how many cores each program should have. It gives out the
//! cores of an empty machine one at a time: by priority, round robin among the users at a priority,
//! and round robin among a user's programs. The second chooses which cores: each program keeps as
//! many of its current ones as it can, and the rest are placed near them.
//!
//! ```
//! use arachne_arbiter::internal::allocate::{Allocator, Demand};
//! use arachne_arbiter::internal::Topology;
//! use arachne_arbiter::Priority;
//!
//! let allocator = Allocator::new(&Topology::uniform(1, 2, 2));
//! let demands = [Demand::new(0, 3, Priority::LOWEST), Demand::new(1, 2, Priority::HIGHEST)];
//! let grants = allocator.allocate(&demands);
//! assert_eq!([grants[0].len(), grants[1].len()], [2, 2]);
//! ```

mod allocation;
mod machine;
mod round_robin;

use allocation::{Allocation, PreparedDemands};
use machine::Machine;

use crate::topology::Topology;
use crate::{CpuList, Priority};

/// One program's request, and what it has now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Demand {
    /// Programs of one user divide a single share.
    pub user: u32,
    /// The most cores that the user's programs may have together. If their demands disagree, the
    /// lowest limit applies.
    pub user_limit: usize,
    /// The number of cores wanted at each priority, highest first.
    pub cores: [usize; Priority::COUNT],
    /// No other program may run on a hypertwin of its cores.
    pub no_shared_hypertwins: bool,
    /// All its cores must be on one NUMA node.
    pub one_numa_node: bool,
    /// The CPUs that the program can use.
    pub allowed: CpuList,
    /// The CPUs allocated to the program now.
    pub current: CpuList,
}

impl Demand {
    /// A request with no constraints, from a program that has nothing yet.
    pub fn new(user: u32, cores: usize, priority: Priority) -> Demand {
        Demand {
            user,
            user_limit: usize::MAX,
            cores: std::array::from_fn(|level| if level == priority.index() { cores } else { 0 }),
            no_shared_hypertwins: false,
            one_numa_node: false,
            allowed: CpuList::ALL,
            current: CpuList::EMPTY,
        }
    }
}

/// Allocates the CPUs of one topology.
pub struct Allocator(Width);

/// The machine, with the narrowest bit sets that hold its highest CPU number, for speed.
enum Width {
    Small(Box<Machine<1>>),
    Medium(Box<Machine<4>>),
    Large(Box<Machine<16>>),
}

impl Allocator {
    /// An allocator for all the CPUs of `topology`.
    pub fn new(topology: &Topology) -> Allocator {
        Allocator(match topology.cpus().iter().last().unwrap_or(0) {
            ..64 => Width::Small(Box::new(Machine::new(topology))),
            64..256 => Width::Medium(Box::new(Machine::new(topology))),
            _ => Width::Large(Box::new(Machine::new(topology))),
        })
    }

    /// Returns the CPUs for each demand. Where shares cannot be even, earlier demands get more.
    ///
    /// No CPU is granted twice, every constraint holds, and no CPU stays free that some request
    /// could use. Given its own result as `current`, it moves nothing.
    pub fn allocate(&self, demands: &[Demand]) -> Vec<CpuList> {
        match &self.0 {
            Width::Small(machine) => allocate(machine, demands),
            Width::Medium(machine) => allocate(machine, demands),
            Width::Large(machine) => allocate(machine, demands),
        }
    }
}

impl std::fmt::Debug for Allocator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Allocator").finish_non_exhaustive()
    }
}

fn allocate<const WORDS: usize>(machine: &Machine<WORDS>, demands: &[Demand]) -> Vec<CpuList> {
    let prepared = PreparedDemands::new(machine, demands);
    let mut fair = Allocation::new(machine, &prepared);
    fair.distribute();
    // Constraints may leave no way to reach the fair counts from the current cores. The fair
    // allocation is then used as it is. The last step gives out any cores that are still free.
    let mut allocation = fair.keep_everything().or_else(|| fair.rearrange()).unwrap_or(fair);
    allocation.distribute();
    allocation.into_grants()
}
