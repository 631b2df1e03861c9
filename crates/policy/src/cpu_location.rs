//! Where a core is in the machine.

/// The NUMA node and the physical core to which a CPU belongs. The numbers are only labels: CPUs
/// with equal numbers share that part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CpuLocation {
    /// The CPU's NUMA node.
    pub node: usize,
    /// The CPU's physical core, which its hypertwins share.
    pub physical_core: usize,
}

impl CpuLocation {
    /// A location from its parts.
    pub fn new(node: usize, physical_core: usize) -> CpuLocation {
        CpuLocation { node, physical_core }
    }
}
