//! Isolation beside a group that has CPUs to itself: a partition on cgroup v2, `cpu_exclusive` on v1.

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal;
use support::daemon::Actor;
use support::hold_until;
use support::process::cpus_allowed_for;

use crate::{ROOT, assert_in_guest, await_grants, isolating_daemon, join};

#[test]
#[ignore = "runs in the guest"]
fn the_daemon_leaves_such_a_group_alone_and_grants_the_other_cpus() {
    assert_in_guest();
    let (root, group) = (Path::new(ROOT), Path::new(ROOT).join("exclusive"));
    let is_v2 = root.join("cgroup.controllers").exists();
    let write = |file, text: &str| fs::write(group.join(file), text).unwrap();
    let (file, [on, off]) = if is_v2 {
        fs::write(root.join("cgroup.subtree_control"), "+cpuset").unwrap();
        ("cpuset.cpus.partition", ["root", "member"])
    } else {
        ("cpuset.cpu_exclusive", ["1", "0"])
    };
    fs::create_dir(&group).unwrap();
    [("cpuset.mems", "0-1"), ("cpuset.cpus", "6-7"), (file, on)]
        .into_iter()
        .for_each(|(file, text)| write(file, text));
    let tenant = Actor::start(std::process::Command::new("sleep").arg("600"));
    write("cgroup.procs", &tenant.pid().to_string());
    let state = || [file, "cpuset.cpus"].map(|file| fs::read_to_string(group.join(file)).unwrap());
    let before = state();

    let mut daemon = isolating_daemon();
    let mut program = join(&daemon, &["4", "8"]);
    assert_eq!(await_grants(&daemon, [(&mut program, 5)])[0].to_string(), "1-5");
    hold_until("others have left", || cpus_allowed_for(1).to_string() == "0");
    assert_eq!(
        (state(), cpus_allowed_for(tenant.pid()).to_string()),
        (before.clone(), "6-7".into())
    );
    assert!(daemon.process.end_with(Signal::SIGTERM));
    assert_eq!(state(), before);

    drop(tenant);
    write(file, off);
    fs::remove_dir(&group).unwrap();
    if is_v2 {
        fs::write(root.join("cgroup.subtree_control"), "-cpuset").unwrap();
    }
}
