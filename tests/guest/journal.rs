//! Today's `restore` undoes what the first release's daemon left when it was killed.
//! `journals/README.md` says how that daemon's journals were made.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use arachne_arbiter::CpuList;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::{Map, Value};
use support::daemon::Actor;
use support::process::cpus_allowed_for;

use crate::{ROOT, all, assert_in_guest};

const ON_CGROUP_V1: &str = include_str!("journals/0.1.0-cgroup-v1.json");
const ON_CGROUP_V2: &str = include_str!("journals/0.1.0-cgroup-v2.json");
/// The name holds a hash of the cgroup root's path. `restore` must look for the same one.
const FILE_NAME: &str = "isolation-7703a8b6a3fc55d8.json";
/// The CPUs that were not granted.
const SHARED_CPUS: &str = "0,6-7";

#[test]
#[ignore = "runs in the guest"]
fn restore_undoes_a_journal_of_the_first_release() {
    assert_in_guest();
    let is_v2 = group("cgroup.controllers").exists();
    let shared: CpuList = SHARED_CPUS.parse().unwrap();

    // Put the machine in the state that the journal describes.
    if is_v2 {
        fs::write(group("cgroup.subtree_control"), "+cpuset").unwrap();
    }
    let groups = ["arachne.shared", "arachne.slice", "old.slice", "old.slice/unit"];
    for name in groups {
        let cpus = if name == "arachne.slice" { all() } else { shared };
        fs::create_dir(group(name)).unwrap();
        // On version 2, a nested group has no cpuset files, and follows its parent.
        if group(name).join("cpuset.cpus").exists() {
            fs::write(group(name).join("cpuset.mems"), "0-1").unwrap();
            fs::write(group(name).join("cpuset.cpus"), cpus.to_string()).unwrap();
        }
    }
    let processes = ["arachne.shared", "old.slice/unit", "arachne.slice", "arachne.slice"];
    let processes = processes.map(start_in);
    let pids = processes.each_ref().map(Actor::pid);
    let [bystander, service, moved_client, resident_client] = pids;
    confine(moved_client, shared);
    confine(resident_client, shared);
    for thread in pids.into_iter().flat_map(threads) {
        assert_eq!(cpus_allowed_for(thread), shared);
    }
    let state = tempfile::tempdir().unwrap();
    let journal = state.path().join(FILE_NAME);
    let recorded = if is_v2 { ON_CGROUP_V2 } else { ON_CGROUP_V1 };
    fs::write(&journal, for_this_boot(recorded, moved_client, resident_client)).unwrap();

    let mut restore = Command::new("/player");
    restore.args(["--role", "arbiter", "restore", "--state-dir"]).arg(state.path());
    assert_eq!(support::c::run(&mut restore), "Isolation has been undone.\n");

    for thread in pids.into_iter().flat_map(threads) {
        assert_eq!(cpus_allowed_for(thread), all(), "thread {thread} of one of {pids:?}");
    }
    assert!(is_in("", bystander) && is_in("", moved_client), "what the daemon moved is back");
    assert!(
        is_in("old.slice/unit", service) && is_in("arachne.slice", resident_client),
        "what the daemon did not move has stayed"
    );
    assert!(!group("arachne.shared").exists(), "the group that the daemon made is gone");
    if is_v2 {
        let controllers = fs::read_to_string(group("cgroup.subtree_control")).unwrap();
        assert!(!controllers.contains("cpuset"), "the controller is off again");
    }
    assert!(!journal.exists());

    drop(processes);
    groups[1..].iter().rev().for_each(|name| fs::remove_dir(group(name)).unwrap());
}

/// The recorded journal, with this boot's id and these two clients in place of its own.
fn for_this_boot(recorded: &str, moved_client: i32, resident_client: i32) -> String {
    let mut journal: Value = serde_json::from_str(recorded).unwrap();
    journal["boot"] = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().into();
    let mut clients = Map::new();
    for mut client in journal["confined"].as_object().unwrap().values().cloned() {
        let pid = if client["moved"] == true { moved_client } else { resident_client };
        client["start_time"] = start_time(pid).into();
        clients.insert(pid.to_string(), client);
    }
    journal["confined"] = clients.into();
    journal.to_string()
}

fn group(name: &str) -> PathBuf {
    Path::new(ROOT).join(name)
}

/// Starts a process with two threads, and moves it to the group.
fn start_in(name: &str) -> Actor {
    let mut process = Actor::start(Command::new("/player").args(["--role", "hog"]));
    // It answers once both threads exist.
    process.ask("");
    fs::write(group(name).join("cgroup.procs"), process.pid().to_string()).unwrap();
    process
}

fn is_in(name: &str, pid: i32) -> bool {
    let members = fs::read_to_string(group(name).join("cgroup.procs")).unwrap();
    members.lines().any(|member| member == pid.to_string())
}

fn threads(pid: i32) -> Vec<i32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    tasks.map(|task| task.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect()
}

fn confine(pid: i32, cpus: CpuList) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(cpu).unwrap());
    for thread in threads(pid) {
        sched_setaffinity(Pid::from_raw(thread), &set).unwrap();
    }
}

/// Field 22 of the process's `stat` file. The name in field 2 has no spaces here.
fn start_time(pid: i32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.split(' ').nth(21).unwrap().parse().unwrap()
}
