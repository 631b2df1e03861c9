//! The machine's topology as bit sets, so that the allocator can intersect them cheaply.

use crate::CpuList;
use crate::cpus::Bits;
use crate::topology::{Place, Topology};

pub(super) struct Machine<const WORDS: usize> {
    pub(super) all: Bits<WORDS>,
    /// By CPU: that CPU and its hypertwins.
    pub(super) twins: Vec<Bits<WORDS>>,
    /// By CPU: the CPUs that share both its socket and its NUMA node.
    pub(super) neighbours: Vec<Bits<WORDS>>,
    pub(super) nodes: Vec<Bits<WORDS>>,
}

impl<const WORDS: usize> Machine<WORDS> {
    pub(super) fn new(topology: &Topology) -> Self {
        let set = |places: &[Place]| places.iter().map(|place| place.cpu).collect::<Bits<WORDS>>();
        let by_cpu = |are_together: fn(&Place, &Place) -> bool| {
            let mut sets = vec![Bits::EMPTY; 64 * WORDS];
            for group in topology.places().chunk_by(are_together).map(set) {
                group.iter().for_each(|cpu| sets[cpu] = group);
            }
            sets
        };
        Machine {
            all: set(topology.places()),
            twins: by_cpu(|a, b| a.physical_core == b.physical_core),
            neighbours: by_cpu(|a, b| (a.node, a.socket) == (b.node, b.socket)),
            nodes: topology.places().chunk_by(|a, b| a.node == b.node).map(set).collect(),
        }
    }

    /// Converts a full-width list to this machine's width, dropping CPUs that the machine lacks.
    pub(super) fn narrow(&self, cpus: &CpuList) -> Bits<WORDS> {
        Bits(std::array::from_fn(|word| cpus.0.0[word])) & self.all
    }

    pub(super) fn widen(cpus: Bits<WORDS>) -> CpuList {
        CpuList(Bits(std::array::from_fn(|word| cpus.0.get(word).copied().unwrap_or(0))))
    }
}
