//! Where isolation happens and is journalled, and undoing it from the journal alone.

use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::cgroup::Group;
use super::journal::{Confined, Journal};
use crate::CpuList;
use crate::daemon::listener::LockFile;
use crate::daemon::{Failure, failed, process};

pub(super) const CLIENTS: &str = "arachne.slice";
pub(super) const SHARED: &str = "arachne.shared";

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
        // Each root has its own journal. FNV-1a, because the name must be the same in every release.
        let bytes = group.path.as_os_str().as_encoded_bytes().iter();
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        Ok(IsolationRoot {
            group,
            journal: state_directory.join(format!("isolation-{hash:016x}.json")),
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.group.path
    }

    pub(crate) fn cpus(&self) -> Result<CpuList, Failure> {
        self.group.effective_cpus()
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

    /// Undoes what a killed daemon left. Returns whether there was anything.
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

    /// Every step can be repeated. If one fails the rest are still tried, and the journal is kept.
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
                    .map(|(path, cpus)| self.widen(&self.group.child(path), cpus)),
            );
            // Below the top, a version 2 group can have processes only while no controller is on.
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

    fn widen(&self, group: &Group, original: &str) -> Result<(), Failure> {
        let original: CpuList =
            original.parse().map_err(|error| format!("the journal has a bad CPU list: {error}"))?;
        // A version 2 group that has processes cannot go back to an empty list.
        group
            .set_cpus(original)
            .or_else(|_| group.set_cpus(original.or_else(self.cpus()?) & self.cpus()?))
    }

    fn remove_group(&self, group: &Group) -> Result<(), Failure> {
        // Groups that others have made inside it are theirs, and it must stay for them.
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
