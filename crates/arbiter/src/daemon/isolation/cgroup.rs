//! One cgroup with the cpuset controller, in cgroup v1 or v2.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::CpuList;
use crate::daemon::{Failure, failed};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Group {
    pub(super) path: PathBuf,
    pub(super) is_v2: bool,
}

impl Group {
    /// `None` if `path` is not a cgroup with the cpuset controller.
    pub(super) fn at(path: &Path) -> Option<Group> {
        let controllers = fs::read_to_string(path.join("cgroup.controllers"));
        let group = Group { path: path.canonicalize().ok()?, is_v2: controllers.is_ok() };
        let has_cpuset = controllers
            .map_or_else(|_| path.join("cpuset.cpus").exists(), |list| list.contains("cpuset"));
        has_cpuset.then_some(group)
    }

    pub(super) fn child(&self, name: impl AsRef<Path>) -> Group {
        Group { path: self.path.join(name), is_v2: self.is_v2 }
    }

    pub(super) fn children(&self) -> Vec<Group> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        directories.map(|entry| self.child(entry.file_name())).collect()
    }

    pub(super) fn exists(&self) -> bool {
        self.path.exists()
    }

    pub(super) fn read(&self, file: &str) -> Result<String, Failure> {
        let path = self.path.join(file);
        fs::read_to_string(&path).map_err(failed("read", &path))
    }

    pub(super) fn write(&self, file: &str, value: impl std::fmt::Display) -> Result<(), Failure> {
        let (path, line) = (self.path.join(file), format!("{value}\n"));
        let written = fs::File::options()
            .write(true)
            .open(&path)
            .and_then(|mut file| file.write_all(line.as_bytes()));
        written.map_err(failed(&format!("write \"{value}\" to"), &path))
    }

    fn read_cpus(&self, file: &str) -> Result<CpuList, Failure> {
        self.read(file)?
            .parse()
            .map_err(|error| format!("cannot read {}: {error}", self.path.join(file).display()))
    }

    /// The group's configured CPUs. On cgroup v2, an empty list means that it inherits its
    /// parent's.
    pub(super) fn cpus(&self) -> Result<CpuList, Failure> {
        self.read_cpus("cpuset.cpus")
    }

    pub(super) fn effective_cpus(&self) -> Result<CpuList, Failure> {
        self.read_cpus(if self.is_v2 { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" })
    }

    /// Sets the group's CPUs. Does nothing if it has these already, or has been removed.
    pub(super) fn set_cpus(&self, cpus: CpuList) -> Result<(), Failure> {
        let written =
            if self.cpus() == Ok(cpus) { Ok(()) } else { self.write("cpuset.cpus", cpus) };
        written.or_else(|failure| if self.exists() { Err(failure) } else { Ok(()) })
    }

    /// Whether the kernel keeps the group's siblings off its CPUs: on cgroup v2, whether it is a
    /// partition.
    pub(super) fn is_exclusive(&self) -> bool {
        let file = if self.is_v2 { "cpuset.cpus.partition" } else { "cpuset.cpu_exclusive" };
        self.read(file).is_ok_and(|value| matches!(value.trim(), "1" | "root" | "isolated"))
    }

    /// Creates a child group that may use these CPUs, and all the memory nodes of this one.
    pub(super) fn create(&self, name: &str, cpus: CpuList) -> Result<(), Failure> {
        let child = self.child(name);
        fs::create_dir(&child.path).map_err(failed("create", &child.path))?;
        if !self.is_v2 {
            child.write("cpuset.mems", self.read("cpuset.mems")?.trim())?;
            child.set_cpus(cpus)?;
        }
        Ok(())
    }

    /// The processes in this group itself, without those in its children.
    pub(super) fn processes(&self) -> Vec<i32> {
        let list = self.read("cgroup.procs").unwrap_or_default();
        list.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid != 0).collect()
    }

    pub(super) fn contains(&self, pid: i32) -> bool {
        self.processes().contains(&pid) || self.children().iter().any(|child| child.contains(pid))
    }

    pub(super) fn attach(&self, pid: i32) -> Result<(), Failure> {
        self.write("cgroup.procs", pid)
    }

    /// Moves the processes of `other`, except kernel threads, into this group. It makes several
    /// passes, to catch children that are forked meanwhile.
    pub(super) fn attach_all_from(&self, other: &Group) {
        let is_kernel_thread = |pid: &i32| {
            fs::read_to_string(format!("/proc/{pid}/statm"))
                .is_ok_and(|sizes| sizes.starts_with("0 "))
        };
        for _ in 0..10 {
            let movable = other.processes().into_iter().filter(|pid| !is_kernel_thread(pid));
            if movable.filter(|&pid| self.attach(pid).is_ok()).count() == 0 {
                return;
            }
        }
    }
}
