//! `arachne-arbiter run`, with programs that know nothing of the daemon.

use std::io::Write;
use std::process::{Command, Stdio};

use arachne_arbiter::CpuList;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use support::daemon::{Actor, Daemon};
use support::hold_until;
use support::process::{cpus_allowed_for, real_time_priority};

use crate::{PLAYER, boosting, can, one_core};

/// Starts a child, and then answers each line with its own id and the child's. Both end with its input.
const FAMILY: &str = "exec 3> >(cat); while read -r; do echo $$ $!; done";

fn wrap(daemon: &Daemon, prefix: &[&str], flags: &[&str], script: &str) -> Command {
    let mut command = daemon.command(&[prefix, &["arbiter", "run"], flags].concat());
    command.args(["--", "bash", "-c", script]).current_dir("/");
    command
}

/// The program, and the processes of `FAMILY`.
fn family(daemon: &Daemon, prefix: &[&str], script: &str) -> (Actor, Vec<i32>) {
    let mut command = wrap(daemon, prefix, &["--min-cores", "1"], script);
    let mut wrapper = Actor::start(command.stderr(Stdio::null()));
    let pids = wrapper.ask("").split(' ').map(|pid| pid.parse().unwrap()).collect();
    (wrapper, pids)
}

#[track_caller]
fn await_all(pids: &[i32], cpus: CpuList, priority: u8) {
    hold_until(&format!("all are on {cpus} at priority {priority}"), || {
        pids.iter().all(|&pid| (cpus_allowed_for(pid), real_time_priority(pid)) == (cpus, priority))
    });
}

#[test]
fn a_program_has_a_core_while_it_is_busy_and_none_when_it_is_idle() {
    let (daemon, cpu) = one_core(&[]);
    let script = "while read -r; do until read -r -t 0; do :; done; read -r; done";
    let mut command = wrap(&daemon, &[], &["--priority", "3"], script);
    let mut wrapper = command.stdin(Stdio::piped()).spawn().unwrap();
    let client = || daemon.status()["clients"][0].clone();
    hold_until("the daemon knows the program", || client()["name"] == "bash");
    let program = client()["pid"].as_i64().unwrap() as i32;
    assert_eq!(program, wrapper.id() as i32);
    for (demand, cpus) in [(1, cpu), (0, cpus_allowed_for(0))] {
        writeln!(wrapper.stdin.as_ref().unwrap()).unwrap();
        hold_until("it follows", || {
            client()["demand"] == demand && cpus_allowed_for(program) == cpus
        });
    }
    assert!(wrapper.wait().is_ok());
}

#[test]
fn a_program_and_its_children_move_to_the_shared_cpus_when_their_core_is_taken() {
    let ((daemon, cpu), all) = (one_core(&crate::NO_FORCE), cpus_allowed_for(0));
    if can("two CPUs", all.len() > 1) {
        let (_wrapper, pids) = family(&daemon, &[], FAMILY);
        await_all(&pids, cpu, 0);
        let urgent = daemon.runtime().priority(1).min_cores(1).build().unwrap();
        await_all(&pids, all - cpu, 0);
        drop(urgent);
        await_all(&pids, cpu, 0);
    }
}

#[test]
fn a_program_carries_on_unconfined_and_unboosted_if_the_daemon_or_the_helper_dies() {
    let Some((mut daemon, cpu)) = boosting(&["--boost-user", "1234"]) else { return };
    let (mut wrapper, pids) = family(&daemon, &["as", "1234"], FAMILY);
    await_all(&pids, cpu, 1);
    daemon.process.end_with(Signal::SIGKILL);
    await_all(&pids, cpus_allowed_for(0), 0);
    daemon.restart();
    await_all(&pids, cpu, 1);
    let helper = daemon.client(pids[0]).unwrap()["helper_pid"].as_i64().unwrap();
    kill(Pid::from_raw(helper as i32), Signal::SIGKILL).unwrap();
    await_all(&pids, cpus_allowed_for(0), 0);
    assert!(wrapper.ask("").starts_with(&format!("{} ", pids[0])));
}

#[test]
fn a_child_with_another_users_id_is_not_boosted() {
    let Some((daemon, cpu)) = boosting(&[]) else { return };
    for change in ["--ruid", "--euid"] {
        let script = FAMILY.replace("cat", &format!("exec setpriv {change} 1234 cat"));
        let (_wrapper, pids) = family(&daemon, &[], &script);
        let name = || std::fs::read_to_string(format!("/proc/{}/comm", pids[1])).unwrap();
        hold_until("it has changed user", || name() == "cat\n");
        await_all(&pids[..1], cpu, 1);
        await_all(&pids[1..], cpu, 0);
    }
}

#[test]
fn a_wrapper_in_another_pid_namespace_is_boosted() {
    let unshare = || {
        let mut command = support::tools::command("unshare");
        command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
        command
    };
    let Some((daemon, cpu)) = boosting(&[]) else { return };
    if can("PID namespaces", unshare().arg("true").status().unwrap().success()) {
        let mut command = unshare();
        command.args([PLAYER, "--role", "arbiter", "run", "--min-cores=1", "cat"]);
        let _wrapper = Actor::start(command.env("ARACHNE_SOCKET", daemon.socket()));
        let client = || daemon.status()["clients"][0].clone();
        hold_until("the daemon knows the program", || client()["name"] == "cat");
        await_all(&[client()["pid"].as_i64().unwrap() as i32], cpu, 1);
    }
}

#[test]
fn it_plans_for_every_cpu_and_takes_its_settings_from_variables() {
    let (daemon, cpu) = one_core(&[]);
    let mut command = wrap(&daemon, &[], &[], "read -r; nproc; read -r");
    let socket = "\"unix:run/arbiter.sock\" \r";
    command.current_dir(&daemon.directory);
    command.envs([
        ("ARACHNE_MIN_CORES", "500m,"),
        ("ARACHNE_PRIORITY", "High"),
        ("ARACHNE_SOCKET", socket),
    ]);
    let (start, mut program) = (std::time::Instant::now(), Actor::start(&mut command));
    let counted = program.ask("");
    assert!(counted == cpus_allowed_for(0).len().to_string() || start.elapsed().as_secs() >= 1);
    await_all(&[program.pid()], cpu, 0);
    assert_eq!(daemon.client(program.pid()).unwrap()["demand_by_priority"][2], 1);
}

#[test]
fn an_orphan_is_freed_when_the_program_ends() {
    let (daemon, cpu) = one_core(&[]);
    let script = "while read -r; do (sleep 20 <&- >&- & echo $!); done";
    let mut command = wrap(&daemon, &[], &["--min-cores=1"], script);
    let mut program =
        Actor::start(std::os::unix::process::CommandExt::process_group(&mut command, 0));
    await_all(&[program.pid()], cpu, 0);
    let orphan = program.ask("").parse().unwrap();
    program.end_with(Signal::SIGKILL);
    await_all(&[orphan], cpus_allowed_for(0), 0);
    let _ = kill(Pid::from_raw(orphan), Signal::SIGKILL);
}

#[test]
fn a_boost_passes_over_what_it_would_harm_and_keeps_a_nice_value() {
    let Some((daemon, cpu)) = boosting(&[]) else { return };
    for prefix in ["nice -n 19", "prlimit --rttime=200000"] {
        let (_program, pids) =
            family(&daemon, &[], &FAMILY.replace("cat", &format!("exec {prefix} cat")));
        await_all(&pids[..1], cpu, 1);
        await_all(&pids[1..], cpu, 0);
    }
    let script = "renice -n -5 $$ >&2; while read -r; do exec 3> >(cat); echo $!; done";
    let (mut program, _) = family(&daemon, &[], script);
    await_all(&[program.pid()], cpu, 1);
    let stat = format!("/proc/{}/stat", program.ask(""));
    hold_until("the child has it", || {
        std::fs::read_to_string(&stat).unwrap().split(' ').nth(18) == Some("-5")
    });
}
