//! Where a core is in the machine.

/// What a core shares with others. Only equality of the numbers matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CpuLocation {
    /// Its NUMA node.
    pub node: usize,
    /// Its physical core, which its hypertwins share.
    pub physical_core: usize,
}

impl CpuLocation {
    /// A site from its parts.
    pub fn new(node: usize, physical_core: usize) -> CpuLocation {
        CpuLocation { node, physical_core }
    }
}
