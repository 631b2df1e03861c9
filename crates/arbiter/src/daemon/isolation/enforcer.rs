//! Applies isolation to cgroups and threads. Each change is written to the journal before it is
//! made.

use std::collections::BTreeMap;

use super::cgroup::Group;
use super::journal::{Confined, Journal};
use super::root::{CLIENTS, IsolationRoot, SHARED};
use super::threads::{Enrolled, OtherThreads};
use crate::daemon::ledger::ClientId;
use crate::daemon::state_file::{self, LockFile};
use crate::daemon::{Failure, process};
use crate::{CpuList, sys};

pub(super) struct Enforcer {
    root: IsolationRoot,
    _lock: LockFile,
    journal: Journal,
    managed: CpuList,
    enrolled: Enrolled,
    /// Each connection's process. A process may have several connections.
    pids: BTreeMap<ClientId, i32>,
    /// The processes that were moved for each wrapper.
    programs: BTreeMap<ClientId, Vec<i32>>,
    /// By process id.
    clients: BTreeMap<i32, OtherThreads>,
}

impl Enforcer {
    /// Creates the [`CLIENTS`] and [`SHARED`] groups. If that fails, it undoes what it has done.
    pub(super) fn begin(
        root: IsolationRoot,
        managed: CpuList,
        enrolled: Enrolled,
    ) -> Result<Enforcer, Failure> {
        let (_lock, (pids, clients)) = (root.lock()?, Default::default());
        let mut enforcer = Enforcer {
            root,
            _lock,
            journal: Journal::new(),
            managed,
            enrolled,
            pids,
            clients,
            programs: BTreeMap::new(),
        };
        match enforcer.make_groups() {
            Ok(()) => Ok(enforcer),
            Err(failure) => {
                let _ = enforcer.end();
                Err(failure)
            }
        }
    }

    fn make_groups(&mut self) -> Result<(), Failure> {
        let root = self.root.group.clone();
        let missing = [CLIENTS, SHARED].into_iter().filter(|name| !root.child(name).exists());
        self.journal.created = missing.map(str::to_owned).collect();
        self.journal.enabled_controller =
            root.is_v2 && !root.read("cgroup.subtree_control")?.contains("cpuset");
        self.save()?;
        self.journal.created.iter().try_for_each(|name| root.create(name, self.root.cpus()?))?;
        root.child(SHARED).attach_all_from(&root);
        if self.journal.enabled_controller {
            root.write("cgroup.subtree_control", "+cpuset")
        } else {
            Ok(())
        }
    }

    fn save(&self) -> Result<(), Failure> {
        state_file::save(&self.journal, &self.root.journal)
    }

    pub(super) fn end(mut self) -> Result<(), Failure> {
        self.root.undo(&self.journal, |pid, _| {
            self.clients
                .get_mut(&pid)
                .into_iter()
                .for_each(|threads| threads.keep_off(CpuList::EMPTY, &self.enrolled));
        })
    }

    /// Lets a process become a client, moving it into the clients' group if necessary. `claimed` is
    /// the affinity mask that it reported. Returns the CPUs that it may use.
    pub(super) fn admit(
        &mut self,
        id: ClientId,
        pid: i32,
        claimed: CpuList,
    ) -> Result<CpuList, Failure> {
        if !self.clients.contains_key(&pid) {
            let (root, clients) = (&self.root.group, self.root.group.child(CLIENTS));
            let moved =
                root.processes().contains(&pid) || root.child(SHARED).processes().contains(&pid);
            // Refuse a process in any other group: moving it would free it from that group's
            // limits.
            if !moved && !clients.contains(pid) && root.contains(pid) {
                return Err(format!(
                    "under isolation, a client must start in {}",
                    clients.path.display()
                ));
            }
            // Add the managed CPUs, which may be missing from the mask only because isolation has
            // narrowed this process or its parent.
            let allowed = claimed | self.managed;
            let start_time = process::start_time(pid).ok_or("the client has gone")?;
            self.journal
                .confined
                .insert(pid, Confined { start_time, cpus: allowed.to_string(), moved });
            self.save()?;
            if moved {
                clients.attach(pid)?;
            }
            self.clients.insert(
                pid,
                OtherThreads::new(pid, allowed, sys::affinity(pid).unwrap_or(claimed)),
            );
        }
        self.pids.insert(id, pid);
        Ok(self.clients[&pid].allowed)
    }

    /// If a wrapper had to be moved into the clients' group, moves its program there too. `uid` is its user.
    pub(super) fn admit_program(&mut self, wrapper: ClientId, program: i32, uid: u32) {
        let entry = self.pids.get(&wrapper).and_then(|pid| self.journal.confined.get(pid));
        let Some(cpus) = entry.filter(|it| it.moved).map(|it| it.cpus.clone()) else { return };
        let root = self.root.group.clone();
        let outside = [root.processes(), root.child(SHARED).processes()];
        let is_moved = |pid: &i32| {
            outside.iter().any(|group| group.contains(pid))
                && (uid == 0 || process::belongs_to(*pid, *pid, uid))
        };
        let moved = Vec::from_iter(
            process::trees([program]).into_iter().map(|(pid, _)| pid).filter(is_moved),
        );
        let entry = |&pid: &i32| {
            Some((
                pid,
                Confined { start_time: process::start_time(pid)?, cpus: cpus.clone(), moved: true },
            ))
        };
        self.journal.confined.extend(moved.iter().filter_map(entry));
        if self.save().is_ok() {
            moved.iter().for_each(|&pid| _ = root.child(CLIENTS).attach(pid));
        }
        self.programs.insert(wrapper, moved);
    }

    /// Undoes [`admit_program`](Self::admit_program), for the children that the program has had since too.
    fn dismiss_program(&mut self, wrapper: ClientId) {
        let Some(mut moved) = self.programs.remove(&wrapper) else { return };
        moved.retain(|pid| {
            !self.clients.contains_key(pid)
                && self
                    .journal
                    .confined
                    .remove(pid)
                    .is_some_and(|it| process::start_time(*pid) == Some(it.start_time))
        });
        let admitted = self.root.group.child(CLIENTS).processes();
        for (pid, _) in process::trees(moved) {
            if admitted.contains(&pid) && !self.clients.contains_key(&pid) {
                let _ = self.root.group.child(SHARED).attach(pid);
            }
        }
    }

    /// Forgets a connection. If it was its process's last, undoes what `admit` did.
    pub(super) fn dismiss(&mut self, id: ClientId) {
        self.dismiss_program(id);
        let Some(pid) =
            self.pids.remove(&id).filter(|pid| !self.pids.values().any(|other| other == pid))
        else {
            return;
        };
        let (Some(mut threads), Some(entry)) =
            (self.clients.remove(&pid), self.journal.confined.get(&pid))
        else {
            return;
        };
        if process::start_time(pid) == Some(entry.start_time) {
            if entry.moved {
                let _ = self.root.group.child(SHARED).attach(pid);
            }
            threads.keep_off(CpuList::EMPTY, &self.enrolled);
        }
        self.journal.confined.remove(&pid);
        let _ = self.save();
    }

    /// Keeps everything except the clients' enrolled threads off the `unshared` CPUs, and gives
    /// back the CPUs that are shared again.
    pub(super) fn keep_clear(&mut self, unshared: CpuList) -> Result<(), Failure> {
        self.clients.values_mut().for_each(|threads| threads.keep_off(unshared, &self.enrolled));
        let (root, shared) = (self.root.group.clone(), self.root.cpus()? - unshared);
        root.child(SHARED).attach_all_from(&root);
        let groups = root
            .children()
            .into_iter()
            .filter(|group| *group != root.child(CLIENTS) && !group.is_exclusive());
        groups.map(|group| self.narrow(&group, shared, unshared, None)).fold(Ok(()), Result::and)
    }

    /// Restricts `group` to those of its original CPUs that are in `parents`, the CPUs that its
    /// parent will have. If there are none, it gets all of `parents`.
    ///
    /// Below the top level, `parent` has the parent's CPUs as they are, and as they first were.
    fn narrow(
        &mut self,
        group: &Group,
        parents: CpuList,
        unshared: CpuList,
        parent: Option<(CpuList, CpuList)>,
    ) -> Result<(), Failure> {
        let Ok(present) = group.cpus() else { return Ok(()) };
        let recorded = self.journal.narrowed.get(&group.path).and_then(|cpus| cpus.parse().ok());
        // A container runtime gives a new group its parent's CPUs, as they are at that moment.
        let copied = parent.filter(|&(now, _)| now == present).map(|(_, at_first)| at_first);
        let original = recorded.or(copied).unwrap_or(present);
        if recorded.is_none() {
            // An empty list means on cgroup v1 that the group is not in use yet, and on v2 that it
            // inherits every CPU.
            let is_clear = if present.is_empty() {
                !group.is_v2 || unshared.is_empty()
            } else {
                parent.is_none() && (present - parents).is_empty()
            };
            if is_clear {
                return Ok(());
            }
            self.journal.narrowed.retain(|path, _| path.exists());
            self.journal.narrowed.insert(group.path.clone(), original.to_string());
            self.save()?;
        }
        let due = (original & parents).or_else(parents);
        if !group.is_v2 {
            // cgroup v1 requires a group's CPUs to be within its parent's at every step. So widen
            // this group, change its children, and only then narrow it.
            group.set_cpus(due | present)?;
            group
                .children()
                .iter()
                .map(|child| self.narrow(child, due, unshared, Some((present, original))))
                .fold(Ok(()), Result::and)?;
        }
        group.set_cpus(due)
    }
}
