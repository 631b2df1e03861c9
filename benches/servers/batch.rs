//! A batch job that takes all the CPU time it can get.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use support::bench::on_cpus;
use support::cpuset::Subtree;
use support::daemon::{Actor, Daemon};
use support::process::cpu_time_of;

/// The fields are dropped in order, so the subtree is empty when it is removed.
pub struct Batch {
    hogs: Vec<Actor>,
    daemon: Option<Daemon>,
    _subtree: Option<Subtree>,
}

impl Batch {
    pub fn start(cpus: &[usize]) -> Batch {
        Batch::start_by(Command::new(env::current_exe().unwrap()), cpus)
    }

    /// In the kernel's idle class, which needs no daemon.
    pub fn start_idle(cpus: &[usize]) -> Batch {
        let mut chrt = Command::new("chrt");
        chrt.args(["--idle", "0"]).arg(env::current_exe().unwrap());
        Batch::start_by(chrt, cpus)
    }

    fn start_by(mut command: Command, cpus: &[usize]) -> Batch {
        command.args([support::subprocess::FLAG, "hog"]);
        let hogs = on_cpus(cpus, || cpus.iter().map(|_| Actor::start(&mut command)).collect());
        Batch { hogs, daemon: None, _subtree: None }
    }

    /// Beside an arbiter that boosts its clients on all CPUs but the first.
    pub fn start_beside_boosts(cpus: &[usize]) -> Batch {
        let daemon = Daemon::start(env::current_exe().unwrap(), &["--boost"]);
        Batch { daemon: Some(daemon), ..Batch::start(cpus) }
    }

    pub fn can_boost() -> bool {
        Daemon::start(env::current_exe().unwrap(), &["--boost"]).status()["boosting"] == true
    }

    /// In a new cpuset subtree, whose arbiter keeps it off the cores that it grants. That takes
    /// root, and a writable cpuset hierarchy.
    pub fn start_isolated(cpus: &[usize]) -> Option<Batch> {
        let subtree = Subtree::create(cpus.iter().copied().collect())?;
        let batch = Batch::start(cpus);
        for hog in &batch.hogs {
            fs::write(subtree.path().join("cgroup.procs"), hog.pid().to_string()).unwrap();
        }
        let flags = ["--isolate", "--cgroup-root", subtree.path().to_str().unwrap()];
        let daemon = on_cpus(cpus, || Daemon::start(env::current_exe().unwrap(), &flags));
        Some(Batch { daemon: Some(daemon), _subtree: Some(subtree), ..batch })
    }

    pub fn can_isolate(cpus: &[usize]) -> bool {
        Subtree::create(cpus.iter().copied().collect()).is_some()
    }

    pub fn arbiter(&self) -> Option<PathBuf> {
        self.daemon.as_ref().map(Daemon::socket)
    }

    pub fn cpu_time(&self) -> Duration {
        self.hogs.iter().map(|hog| cpu_time_of(hog.pid() as u32)).sum()
    }
}
