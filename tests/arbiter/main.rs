//! The daemon and its clients, on this machine. Each test has its own daemon, socket and processes.

mod boost;
mod filters;
mod hosted_tokio;
mod isolation;
mod library;
mod metrics;
mod misbehaviour;
mod run;
mod runtime;
mod start_up;
mod top;
mod transparency;

use arachne_arbiter::CpuList;
use support::daemon::Daemon;

const PLAYER: &str = env!("CARGO_BIN_EXE_player");

/// A daemon that has one core to grant, and that CPU.
fn one_core(flags: &[&str]) -> (Daemon, CpuList) {
    let cpu = CpuList::from_iter(support::process::allowed_cpus().pop());
    let list = cpu.to_string();
    (Daemon::start(PLAYER, &[&["--cpus", &list, "--unmanaged", "0"], flags].concat()), cpu)
}

/// A daemon that boosts on one CPU and leaves another alone, and the first of those. A thread that spins
/// there would hold up other tests, so those that need one run in the guest.
fn boosting(flags: &[&str]) -> Option<(Daemon, CpuList)> {
    let cpus = support::process::allowed_cpus();
    let may_boost = || support::tools::command("chrt").args(["2", "true"]).output().unwrap().status;
    let is_normal = support::tools::command("nice").output().unwrap().stdout == b"0\n";
    let is_possible = is_root()
        && can("two CPUs", cpus.len() > 1)
        && can("SCHED_RR", may_boost().success())
        && can("a nice value of 0", is_normal);
    is_possible.then(|| {
        let list = format!("{},{}", cpus[0], cpus[cpus.len() - 1]);
        let daemon = Daemon::start(PLAYER, &[&["--boost", "--cpus", &list], flags].concat());
        daemon.open_to_all();
        let cpu = daemon.connect().grantable_cpus();
        (daemon, cpu)
    })
}

/// On a busy machine even a willing client can miss the default 10 ms.
const NO_FORCE: [&str; 2] = ["--release-timeout-ms", "600000"];

/// Says so if the test has to be skipped.
fn can(what: &str, is_possible: bool) -> bool {
    if !is_possible {
        // Unlike `eprintln`, this gets past the harness's capture.
        let line = format!("skipped {}: it needs {what}\n", std::thread::current().name().unwrap());
        std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
    }
    is_possible
}

fn is_root() -> bool {
    can("root", nix::unistd::geteuid().is_root())
}
