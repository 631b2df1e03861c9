//! Finds the cgroup under which the daemon isolates, and undoes isolation using only the journal.

use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::cgroup::Group;
use super::journal::{Confined, Journal};
use crate::CpuList;
use crate::daemon::state_file::{LockFile, journal_name};
use crate::daemon::{Failure, failed, process};

/// The group in which clients run. Its cpuset is never narrowed.
pub(super) const CLIENTS: &str = "arachne.slice";
/// The group to which processes in the root itself are moved, so that they can be narrowed.
pub(super) const SHARED: &str = "arachne.shared";

/// The top of the cgroup subtree that the daemon may change, and the path of its journal.
pub(crate) struct IsolationRoot {
    pub(super) group: Group,
    pub(super) journal: PathBuf,
}

impl IsolationRoot {
    pub(crate) fn find(
        root: Option<&Path>,
        state_directory: &Path,
    ) -> Result<IsolationRoot, Failure> {
        let group = match root {
            Some(path) => Group::at(path).ok_or(format!(
                "invalid --cgroup-root {}: it is not a cgroup with the cpuset controller",
                path.display()
            ))?,
            None => mounted_hierarchy()
                .ok_or("no cgroup hierarchy with the cpuset controller is mounted")?,
        };
        let journal = state_directory.join(journal_name("isolation", &group.path));
        Ok(IsolationRoot { group, journal })
    }

    pub(super) fn path(&self) -> &Path {
        &self.group.path
    }

    /// The CPUs that no group has to itself.
    pub(crate) fn cpus(&self) -> Result<CpuList, Failure> {
        let exclusive = self.group.children().into_iter().filter(Group::is_exclusive);
        let taken = exclusive.filter_map(|group| group.cpus().ok());
        Ok(taken.fold(self.group.effective_cpus()?, |left, cpus| left - cpus))
    }

    pub(crate) fn check_rights(&self) -> Result<(), Failure> {
        access(self.path(), AccessFlags::W_OK)
            .map_err(failed("isolate, without write access to", self.path()))
    }

    pub(super) fn lock(&self) -> Result<LockFile, Failure> {
        let directory = self.journal.parent().expect("it was joined to one");
        fs::create_dir_all(directory).map_err(failed("create", directory))?;
        LockFile::beside(&self.journal)?
            .ok_or(format!("a running daemon is isolating {}", self.path().display()))
    }

    /// Undoes the isolation that a killed daemon left. Returns whether there was any.
    pub(crate) fn restore(&self) -> Result<bool, Failure> {
        if !self.journal.exists() {
            return Ok(false);
        }
        let _lock = self.lock()?;
        let Some(journal) = Journal::load(&self.journal)? else { return Ok(false) };
        self.undo(&journal, |pid, client| {
            let cpus = client.cpus.parse().unwrap_or(CpuList::ALL);
            process::threads(pid).for_each(|thread| _ = process::move_thread(pid, thread, &cpus));
        })?;
        tracing::info!(root = %self.path().display(), "undid the isolation of an earlier daemon");
        Ok(true)
    }

    /// Undoes what `journal` records, and removes its file. `free_threads` restores the affinity of
    /// one client's threads.
    ///
    /// Every step is idempotent. If one fails, the rest are still tried, and the file is kept for
    /// another attempt.
    pub(super) fn undo(
        &self,
        journal: &Journal,
        mut free_threads: impl FnMut(i32, &Confined),
    ) -> Result<(), Failure> {
        let mut steps = Vec::new();
        if journal.is_of_this_boot() {
            steps.extend(
                journal
                    .narrowed
                    .iter()
                    .map(|(path, cpus)| self.widen(&self.group.child(path), cpus, journal)),
            );
            // Except at the top of the hierarchy, a cgroup v2 group can hold processes only while
            // it enables no controller for its children. So do this before moving any back.
            if journal.enabled_controller {
                steps.push(self.group.write("cgroup.subtree_control", "-cpuset"));
            }
            for (&pid, client) in journal
                .confined
                .iter()
                .filter(|&(&pid, client)| process::start_time(pid) == Some(client.start_time))
            {
                if client.moved {
                    let _ = self.group.attach(pid);
                }
                free_threads(pid, client);
            }
            steps.extend(
                journal.created.iter().map(|name| self.remove_group(&self.group.child(name))),
            );
        }
        steps.into_iter().collect::<Result<(), _>>()?;
        fs::remove_file(&self.journal).map_err(failed("remove", &self.journal))
    }

    fn widen(&self, group: &Group, original: &str, journal: &Journal) -> Result<(), Failure> {
        // A container runtime gives a new group its parent's CPUs, as they are at that moment.
        let is_new_copy = |child: &Group| {
            journal.lists_every_child
                && !group.is_v2
                && !journal.narrowed.contains_key(&child.path)
                && child.cpus() == group.cpus()
        };
        let copies: Vec<_> = group.children().into_iter().filter(is_new_copy).collect();
        let cpus: CpuList =
            original.parse().map_err(|error| format!("the journal has a bad CPU list: {error}"))?;
        // A cgroup v2 group that has processes cannot go back to an empty list, so if the write
        // fails, fall back on CPUs that the root has.
        group
            .set_cpus(cpus)
            .or_else(|_| group.set_cpus(cpus.or_else(self.cpus()?) & self.cpus()?))?;
        copies.iter().try_for_each(|copy| self.widen(copy, original, journal))
    }

    fn remove_group(&self, group: &Group) -> Result<(), Failure> {
        // Leave a group in which others have created groups, since those are not the daemon's to
        // remove.
        if !group.exists() || !group.children().is_empty() {
            return Ok(());
        }
        let mut removed = Ok(());
        // A process that is exiting cannot be moved, and keeps its group busy for a moment.
        for _ in 0..100 {
            self.group.attach_all_from(group);
            removed = fs::remove_dir(&group.path);
            if removed.is_ok() {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        removed.map_err(failed("remove", &group.path))
    }
}

fn mounted_hierarchy() -> Option<Group> {
    let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
    mounts.lines().find_map(|mount| match mount.split(' ').collect::<Vec<_>>()[..] {
        [_, point, "cgroup" | "cgroup2", ..] => Group::at(Path::new(point)),
        _ => None,
    })
}
