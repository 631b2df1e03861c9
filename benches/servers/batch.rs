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
    isolation: Option<(Daemon, Subtree)>,
}

impl Batch {
    pub fn start(cpus: &[usize]) -> Batch {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([support::subprocess::FLAG, "hog"]);
        let hogs = on_cpus(cpus, || cpus.iter().map(|_| Actor::start(&mut command)).collect());
        Batch { hogs, isolation: None }
    }

    /// In a new cpuset subtree, whose arbiter keeps it off the cores that it grants. That takes
    /// root, and a writable cpuset hierarchy.
    pub fn start_isolated(cpus: &[usize]) -> Option<Batch> {
        let subtree = Subtree::create(cpus.iter().copied().collect())?;
        let mut batch = Batch::start(cpus);
        for hog in &batch.hogs {
            fs::write(subtree.path().join("cgroup.procs"), hog.pid().to_string()).unwrap();
        }
        let flags = ["--isolate", "--cgroup-root", subtree.path().to_str().unwrap()];
        let daemon = on_cpus(cpus, || Daemon::start(env::current_exe().unwrap(), &flags));
        batch.isolation = Some((daemon, subtree));
        Some(batch)
    }

    pub fn can_isolate(cpus: &[usize]) -> bool {
        Subtree::create(cpus.iter().copied().collect()).is_some()
    }

    pub fn arbiter(&self) -> Option<PathBuf> {
        self.isolation.as_ref().map(|(daemon, _)| daemon.socket())
    }

    pub fn cpu_time(&self) -> Duration {
        self.hogs.iter().map(|hog| cpu_time_of(hog.pid() as u32)).sum()
    }
}
