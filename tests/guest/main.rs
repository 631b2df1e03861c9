//! Whole-machine isolation on eight CPUs: two NUMA nodes, each of two physical cores with two
//! hypertwins. `tests/guest/run` boots that machine and runs these tests there, one at a time.

mod boost;
mod exclusive_cpus;
mod journal;

use std::fs;
use std::path::{Path, PathBuf};

use arachne_arbiter::CpuList;
use arachne_arbiter::internal::Topology;
use nix::sys::signal::Signal;
use support::daemon::{Actor, Daemon};
use support::hold_until;
use support::process::cpus_allowed_for;

const ROOT: &str = "/sys/fs/cgroup";

/// These tests move every process on the machine, so they refuse to run anywhere else.
fn assert_in_guest() {
    assert!(
        fs::read_to_string("/proc/cmdline").unwrap().contains("arachne_guest="),
        "run this with tests/guest/run"
    );
}

fn isolating_daemon() -> Daemon {
    assert_in_guest();
    Daemon::start("/player", &["--isolate"])
}

fn all() -> CpuList {
    (0..8).collect()
}

/// Starts a program, and waits until it has connected, so that seniority is known.
fn join(daemon: &Daemon, settings: &[&str]) -> Actor {
    let mut program = daemon.cast(&[&["program"], settings].concat());
    program.ask("");
    program
}

/// Waits until each has its number of cores, and finds its threads on just those CPUs.
#[track_caller]
fn await_grants<const N: usize>(
    daemon: &Daemon,
    mut expected: [(&mut Actor, usize); N],
) -> [CpuList; N] {
    let mut grants = [CpuList::EMPTY; N];
    hold_until("the grants are as expected", || {
        grants = expected.each_ref().map(|(program, _)| daemon.cpus_of(program.pid()));
        expected.iter_mut().zip(grants).all(|((program, count), grant)| {
            grant.len() == *count && program.ask("") == grant.to_string()
        })
    });
    grants
}

/// A cgroup such as a service manager would make, with a process in a child of it.
struct Service(Actor, [PathBuf; 2]);

impl Service {
    fn start(name: &str, process: Actor) -> Service {
        let groups = [Path::new(ROOT).join(name), Path::new(ROOT).join(name).join("unit")];
        for group in &groups {
            fs::create_dir(group).unwrap();
            if !group.join("cgroup.controllers").exists() {
                fs::write(group.join("cpuset.mems"), "0-1").unwrap();
                // The daemon may be narrowing the parent meanwhile.
                let parents = || fs::read_to_string(group.join("../cpuset.cpus")).unwrap();
                hold_until("it has CPUs", || {
                    fs::write(group.join("cpuset.cpus"), parents()).is_ok()
                });
            }
        }
        fs::write(groups[1].join("cgroup.procs"), process.pid().to_string()).unwrap();
        Service(process, groups)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.0.end_with(Signal::SIGKILL);
        self.1.iter().rev().for_each(|group| _ = fs::remove_dir(group));
    }
}

#[test]
#[ignore = "runs in the guest"]
fn three_programs_share_by_priority_and_a_killed_ones_cores_pass_on() {
    let daemon = isolating_daemon();
    let mut low = join(&daemon, &["6", "8"]);
    await_grants(&daemon, [(&mut low, 7)]);
    let (mut first, mut second) = (join(&daemon, &["2", "3"]), join(&daemon, &["2", "2"]));
    await_grants(&daemon, [(&mut first, 3), (&mut second, 2), (&mut low, 2)]);
    second.end_with(Signal::SIGKILL);
    await_grants(&daemon, [(&mut first, 3), (&mut low, 4)]);
    let mut greedy = join(&daemon, &["2", "8"]);
    await_grants(&daemon, [(&mut first, 3), (&mut greedy, 4), (&mut low, 0)]);
}

#[test]
#[ignore = "runs in the guest"]
fn hypertwins_are_not_shared_and_one_node_is_kept() {
    let (daemon, machine) = (isolating_daemon(), Topology::of_this_machine(all()));
    assert_eq!(machine.twins_of(5).to_string(), "4-5");
    let (mut whole, mut rest) = (join(&daemon, &["1", "3", "whole"]), join(&daemon, &["6", "8"]));
    let [own, others] = await_grants(&daemon, [(&mut whole, 3), (&mut rest, 3)]);
    assert!(
        own.iter().all(|cpu| (machine.twins_of(cpu) & others).is_empty()),
        "{own} and {others}"
    );
    drop(whole);
    let mut local = join(&daemon, &["1", "8", "one-node"]);
    assert_eq!(await_grants(&daemon, [(&mut local, 4), (&mut rest, 3)])[0].to_string(), "4-7");
}

#[test]
#[ignore = "runs in the guest"]
fn a_stubborn_client_is_moved_by_force() {
    let daemon = isolating_daemon();
    let mut stubborn = daemon.cast(&["holder", "6", "stubborn"]);
    hold_until("it has a core", || daemon.cpus_of(stubborn.pid()).len() == 1);
    let mut urgent = join(&daemon, &["1", "7"]);
    await_grants(&daemon, [(&mut urgent, 7)]);
    hold_until("it spins on the shared CPU", || stubborn.ask("") == "0");
    assert_eq!(daemon.client(stubborn.pid()).unwrap()["forced_releases"], 1);
}

#[test]
#[ignore = "runs in the guest"]
fn other_processes_are_evicted_and_come_back_after_the_daemon_is_killed() {
    let mut daemon = isolating_daemon();
    let (mut hog, mut service) =
        (daemon.cast(&["hog"]), Service::start("old.slice", daemon.cast(&["hog"])));
    let mut program = join(&daemon, &["4", "5"]);
    let [granted] = await_grants(&daemon, [(&mut program, 5)]);
    let late = Service::start("new.slice", daemon.cast(&["hog"]));
    let bystanders = [1, hog.pid(), service.0.pid(), late.0.pid(), program.pid()];
    hold_until("all others have left", || {
        bystanders.iter().all(|&pid| cpus_allowed_for(pid) == all() - granted)
    });
    for hog in [&mut hog, &mut service.0] {
        hold_until("it runs on a shared CPU", || !granted.contains(hog.ask("").parse().unwrap()));
    }

    daemon.process.end_with(Signal::SIGKILL);
    assert_eq!(cpus_allowed_for(hog.pid()), all() - granted);
    assert!(daemon.restore().contains("undone"));
    assert_eq!(bystanders.map(cpus_allowed_for), [all(); 5]);
    assert!(
        !Path::new(ROOT).join("arachne.shared").exists()
            && !Path::new(ROOT).join("arachne.slice").exists()
    );

    daemon.restart();
    let [granted] = await_grants(&daemon, [(&mut program, 5)]);
    hold_until("isolation is back", || cpus_allowed_for(service.0.pid()) == all() - granted);
    drop(program);
    hold_until("idle cores are shared", || cpus_allowed_for(service.0.pid()) == all());
}

#[test]
#[ignore = "runs in the guest"]
fn a_group_that_copies_a_narrowed_parents_cpus_is_widened_with_it() {
    let mut daemon = isolating_daemon();
    let parent = Service::start("pods.slice", daemon.cast(&["hog"]));
    for is_killed in [false, true] {
        let mut program = join(&daemon, &["4", "5"]);
        let [granted] = await_grants(&daemon, [(&mut program, 5)]);
        hold_until("it has left", || cpus_allowed_for(parent.0.pid()) == all() - granted);
        let pod = Service::start("pods.slice/pod", daemon.cast(&["hog"]));
        assert_eq!(cpus_allowed_for(pod.0.pid()), all() - granted);
        if is_killed {
            daemon.process.end_with(Signal::SIGKILL);
            daemon.restore();
        }
        drop(program);
        hold_until("it has every CPU", || cpus_allowed_for(pod.0.pid()) == all());
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_client_in_a_narrowed_group_is_told_where_to_start() {
    let daemon = isolating_daemon();
    let mut shell = std::process::Command::new("sh");
    shell
        .args(["-c", "read go; exec /player --role program 4 1"])
        .env("ARACHNE_SOCKET", daemon.socket());
    let mut service = Service::start("own.slice", Actor::start(&mut shell));
    assert!(service.0.ask("").contains("must start in /sys/fs/cgroup/arachne.slice"));
}

#[test]
#[ignore = "runs in the guest"]
fn a_cpu_quota_on_a_parent_group_caps_the_cores() {
    assert_in_guest();
    let mut program = Actor::start(
        std::process::Command::new("/player").args([support::subprocess::FLAG, "greedy"]),
    );
    let is_v2 = Path::new(ROOT).join("cgroup.controllers").exists();
    let parent = Path::new(if is_v2 { ROOT } else { "/cpu" }).join("limited");
    let groups = [parent.join("unit"), parent];
    fs::create_dir_all(&groups[0]).unwrap();
    fs::write(groups[0].join("cgroup.procs"), program.pid().to_string()).unwrap();
    assert_eq!(program.ask(""), "8");
    if is_v2 {
        fs::write(Path::new(ROOT).join("cgroup.subtree_control"), "+cpu").unwrap();
    }
    fs::write(groups[1].join(if is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" }), "250000")
        .unwrap();
    assert_eq!(program.ask(""), "3");
    fs::write(groups[1].join(if is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" }), "50000").unwrap();
    assert_eq!(program.ask("stall"), "1", "one core, and takeover still works");
    drop(program);
    groups.iter().for_each(|group| fs::remove_dir(group).unwrap());
}

#[test]
#[ignore = "runs in the guest"]
fn a_hosted_tokio_asks_for_cores_and_its_workers_follow_them() {
    let daemon = isolating_daemon();
    let runtime = daemon.runtime().max_cores(3).priority(6).tokio(true).build().unwrap();
    let (report, reports) = std::sync::mpsc::sync_channel(0);
    for report in vec![report; 3] {
        let task = async move { while report.send(cpus_allowed_for(0)).is_ok() {} };
        runtime.handle().enter(|| tokio::spawn(task));
    }
    let await_cores = |count| {
        hold_until("tokio's workers are on the granted cores", || {
            let granted = daemon.cpus_of(std::process::id() as i32);
            granted.len() == count && reports.iter().take(9).all(|cpus| cpus == granted)
        });
    };
    await_cores(3);
    let _urgent = join(&daemon, &["1", "6"]);
    await_cores(1);
    drop(reports);
}
