//! A topology, as sets that can be intersected.

use crate::CpuList;
use crate::cpus::Bits;
use crate::topology::{Place, Topology};

pub(super) struct Machine<const WORDS: usize> {
    pub(super) all: Bits<WORDS>,
    /// By CPU: it and its hypertwins.
    pub(super) twins: Vec<Bits<WORDS>>,
    /// By CPU: those on both its socket and its node.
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

    pub(super) fn narrow(&self, cpus: &CpuList) -> Bits<WORDS> {
        Bits(std::array::from_fn(|word| cpus.0.0[word])) & self.all
    }

    pub(super) fn widen(cpus: Bits<WORDS>) -> CpuList {
        CpuList(Bits(std::array::from_fn(|word| cpus.0.get(word).copied().unwrap_or(0))))
    }
}
