//! Which CPUs share a physical core, a socket or a NUMA node.

use std::fs;
use std::path::Path;

use crate::CpuList;

/// One CPU's position in the machine. The node, socket and core numbers are only labels: CPUs with
/// equal numbers share that part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Place {
    /// Its NUMA node.
    pub node: usize,
    /// Its socket.
    pub socket: usize,
    /// Its physical core, which its hypertwins share.
    pub physical_core: usize,
    /// Its own number.
    pub cpu: usize,
}

/// Some CPUs, and how they are related.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// Sorted, so that the CPUs of one node, socket or physical core are adjacent.
    places: Vec<Place>,
}

impl Topology {
    /// An imaginary machine of `nodes` sockets, each its own NUMA node, in which hypertwins have
    /// consecutive numbers.
    pub fn uniform(nodes: usize, physical_cores_each: usize, twins_each: usize) -> Topology {
        let place = |cpu| {
            let node = cpu / twins_each / physical_cores_each;
            Place { node, socket: node, physical_core: cpu / twins_each, cpu }
        };
        let count = (nodes * physical_cores_each * twins_each).min(CpuList::LIMIT);
        Topology { places: (0..count).map(place).collect() }
    }

    /// Reads the topology of `cpus` from sysfs. A CPU that is not described there is put on node 0,
    /// with no hypertwins.
    pub fn of_this_machine(cpus: CpuList) -> Topology {
        Topology::read(Path::new("/sys/devices/system"), cpus)
    }

    fn read(system: &Path, cpus: CpuList) -> Topology {
        let place = |cpu| {
            let directory = system.join(format!("cpu/cpu{cpu}"));
            let first_of = |file| {
                let list = fs::read_to_string(directory.join("topology").join(file)).ok()?;
                list.parse::<CpuList>().ok()?.iter().next()
            };
            let mut entries = fs::read_dir(&directory).into_iter().flatten().flatten();
            let node = entries
                .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok());
            Place {
                node: node.unwrap_or(0),
                socket: first_of("core_siblings_list").unwrap_or(0),
                physical_core: first_of("thread_siblings_list").unwrap_or(cpu),
                cpu,
            }
        };
        let mut places: Vec<_> = cpus.iter().map(place).collect();
        places.sort();
        Topology { places }
    }

    /// The same machine, with only these CPUs.
    #[must_use]
    pub fn restricted_to(&self, cpus: CpuList) -> Topology {
        Topology {
            places: self.places.iter().copied().filter(|place| cpus.contains(place.cpu)).collect(),
        }
    }

    /// Every CPU. Those of one node, socket or physical core are adjacent.
    pub fn places(&self) -> &[Place] {
        &self.places
    }

    /// The numbers of its CPUs.
    pub fn cpus(&self) -> CpuList {
        self.places.iter().map(|place| place.cpu).collect()
    }

    /// A CPU and its hypertwins.
    pub fn twins_of(&self, cpu: usize) -> CpuList {
        let core =
            self.places.iter().find(|place| place.cpu == cpu).map(|place| place.physical_core);
        self.places
            .iter()
            .filter(|place| Some(place.physical_core) == core)
            .map(|place| place.cpu)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_twins_and_nodes_across_gaps_in_the_numbering() {
        let system = tempfile::tempdir().unwrap();
        for (cpu, twins, node) in [(0, "0,8", 0), (8, "0,8", 0), (3, "3,11", 2), (11, "3,11", 2)] {
            let directory = system.path().join(format!("cpu/cpu{cpu}"));
            fs::create_dir_all(directory.join(format!("node{node}"))).unwrap();
            fs::create_dir_all(directory.join("topology")).unwrap();
            fs::write(directory.join("topology/thread_siblings_list"), format!("{twins}\n"))
                .unwrap();
        }
        let topology = Topology::read(system.path(), "0,3,5,8,11".parse().unwrap());
        let order: Vec<_> = topology.places().iter().map(|place| (place.cpu, place.node)).collect();
        assert_eq!(order, [(0, 0), (8, 0), (5, 0), (3, 2), (11, 2)]);
        assert_eq!(topology.twins_of(11).to_string(), "3,11");
        assert_eq!(topology.twins_of(5).to_string(), "5");
    }
}
