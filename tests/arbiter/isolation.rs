//! Isolation inside a cpuset subtree that the test makes and removes. The whole machine is
//! isolated only in the guest.

use std::fs;
use std::path::{Path, PathBuf};

use arachne_arbiter::CpuList;
use nix::sys::signal::Signal;
use support::daemon::Daemon;
use support::hold_until;
use support::process::cpus_allowed_for;

use crate::{PLAYER, can, is_root};

struct Subtree(PathBuf);

impl Subtree {
    /// Only where that needs no change to the machine's top-level cgroup.
    fn create(cpus: CpuList) -> Option<Subtree> {
        let (v1, v2) = (Path::new("/sys/fs/cgroup/cpuset"), Path::new("/sys/fs/cgroup"));
        let has_v2 = fs::read_to_string(v2.join("cgroup.subtree_control"))
            .is_ok_and(|on| on.contains("cpuset"));
        let top = if has_v2 { v2 } else { v1 };
        let mems = fs::read_to_string(top.join(if has_v2 {
            "cpuset.mems.effective"
        } else {
            "cpuset.mems"
        }))
        .ok()?;
        let path = top.join(format!("arachne-test-{}", std::process::id()));
        fs::create_dir(&path).ok()?;
        let subtree = Subtree(path);
        fs::write(subtree.0.join("cpuset.mems"), mems).unwrap();
        fs::write(subtree.0.join("cpuset.cpus"), cpus.to_string()).unwrap();
        Some(subtree)
    }

    fn groups(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.0)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_dir())
            .collect()
    }
}

impl Drop for Subtree {
    fn drop(&mut self) {
        self.groups().iter().chain([&self.0]).for_each(|group| _ = fs::remove_dir(group));
    }
}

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
    let root = subtree.0.to_str().unwrap();
    let mut hog =
        support::daemon::Actor::start(std::process::Command::new(PLAYER).args(["--role", "hog"]));
    fs::write(subtree.0.join("cgroup.procs"), hog.pid().to_string()).unwrap();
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
