//! Isolation inside a cpuset subtree that the test makes and removes. The whole machine is
//! isolated only in the guest.

use std::fs;

use arachne_arbiter::CpuList;
use nix::sys::signal::Signal;
use support::cpuset::Subtree;
use support::daemon::Daemon;
use support::hold_until;
use support::process::cpus_allowed_for;

use crate::{PLAYER, can, is_root};

#[test]
fn a_hog_in_the_subtree_leaves_granted_cores_and_is_restored_three_ways() {
    let both: CpuList = cpus_allowed_for(0).iter().take(2).collect();
    if !is_root() || !can("two CPUs", both.len() == 2) {
        return;
    }
    let Some(subtree) = Subtree::create(both) else {
        can("a writable cpuset hierarchy", false);
        return;
    };
    let root = subtree.path().to_str().unwrap();
    let mut hog =
        support::daemon::Actor::start(std::process::Command::new(PLAYER).args(["--role", "hog"]));
    fs::write(subtree.path().join("cgroup.procs"), hog.pid().to_string()).unwrap();
    let mut daemon = Daemon::start(PLAYER, &["--isolate", "--cgroup-root", root]);
    let state = daemon.directory.path().to_str().unwrap().to_owned();
    let restore = ["restore", "--cgroup-root", root, "--state-dir", &state];
    assert_eq!(daemon.run(&restore), None, "a running daemon's isolation is not undone");

    for way in ["next start", "restore", "exit"] {
        let program = daemon.cast(&["program", "4", "1"]);
        hold_until("the program has a core", || daemon.cpus_of(program.pid()).len() == 1);
        let shared = both - daemon.cpus_of(program.pid());
        hold_until("the hog has left", || {
            cpus_allowed_for(hog.pid()) == shared && hog.ask("") == shared.to_string()
        });
        hold_until("so has the client's main thread", || {
            (cpus_allowed_for(program.pid()) & both) == shared
        });
        assert_eq!(
            daemon.process.end_with(if way == "exit" { Signal::SIGTERM } else { Signal::SIGKILL }),
            way == "exit"
        );
        drop(program);
        match way {
            "next start" => daemon.restart(),
            "restore" => assert!(daemon.run(&restore).unwrap().contains("undone")),
            _ => {}
        }
        assert_eq!(cpus_allowed_for(hog.pid()), both, "{way}");
        if way == "restore" {
            assert_eq!(subtree.groups().len(), 0);
            daemon.restart();
        }
    }
    assert!(subtree.groups().is_empty() && daemon.run(&restore).unwrap().contains("nothing"));
}
