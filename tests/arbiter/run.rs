//! `arachne-arbiter run`, with programs that know nothing of the daemon.

use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use arachne_arbiter::CpuList;
use nix::sys::signal::Signal;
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

/// The wrapper, and the processes of `FAMILY`.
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
fn arguments_streams_and_the_exit_status_pass_through_with_or_without_a_daemon() {
    let (mut daemon, _) = one_core(&[]);
    for has_daemon in [true, false] {
        let script = r#"printf '<%s>' "$@"; cat; echo trouble >&2; exit 42"#;
        let mut command = wrap(&daemon, &[], &[], script);
        command.args(["name", "--help", "", "a b;$c", "--"]);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let wrapper = piped.spawn().unwrap();
        wrapper.stdin.as_ref().unwrap().write_all(b"\xffinput").unwrap();
        let output = wrapper.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(42));
        assert_eq!(output.stdout, b"<--help><><a b;$c><-->\xffinput");
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(errors.contains("trouble\n"), "{errors}");
        assert_eq!(errors.contains("no arbiter answers"), !has_daemon, "{errors}");
        if has_daemon {
            daemon.process.end_with(Signal::SIGTERM);
        }
    }
}

#[test]
fn signals_reach_the_program_and_its_death_by_one_is_the_wrappers() {
    let (daemon, _) = one_core(&[]);
    let script = "trap 'count=$((count + 1))' USR1 WINCH; while read -r; do echo ${count:-0}; done";
    let mut wrapper = Actor::start(&mut wrap(&daemon, &[], &[], script));
    assert_eq!(wrapper.ask(""), "0");
    for (signal, count) in [(Signal::SIGWINCH, "1"), (Signal::SIGUSR1, "2")] {
        wrapper.signal(signal);
        hold_until("it has had the signal", || wrapper.ask("") == count);
    }
    let mut wrapper = Actor::start(&mut wrap(&daemon, &[], &[], "echo started; exec sleep 60"));
    assert_eq!(wrapper.ask(""), "started");
    wrapper.signal(Signal::SIGTERM);
    assert_eq!(wrapper.wait().signal(), Some(libc::SIGTERM));
}

#[test]
fn the_wrapper_stops_only_when_the_program_does() {
    let (daemon, _) = one_core(&[]);
    let script = "trap 'had=yes' TSTP; while read -r line; do eval $line; echo $had; done";
    // The kernel discards SIGTSTP in a group that has no parent in its session.
    let mut wrapper = Actor::start(wrap(&daemon, &[], &[], script).process_group(0));
    assert_eq!(wrapper.ask(""), "");
    wrapper.signal(Signal::SIGTSTP);
    hold_until("it has had the signal", || wrapper.ask("") == "yes");
    let stat = format!("/proc/{}/stat", wrapper.pid());
    let is_stopped = || std::fs::read_to_string(&stat).unwrap().contains(") T ");
    assert_eq!((wrapper.ask("trap - TSTP"), is_stopped()), ("yes".to_owned(), false));
    wrapper.signal(Signal::SIGTSTP);
    hold_until("the wrapper has stopped", is_stopped);
    wrapper.signal(Signal::SIGCONT);
    assert_eq!(wrapper.ask(""), "yes");
}

#[test]
fn ignored_signals_and_other_descriptors_are_the_programs() {
    let (daemon, _) = one_core(&[]);
    // The last `read` ends only when the wrapper, too, has closed its copy of descriptor 3.
    let script = r#"trap '' PIPE
        exec 4<&0 5< <("$0" --role arbiter run -- bash -c 'trap -p PIPE >&3; exec 3>&-; read' 3>&1 >&2 <&4 &)
        read -r ignored <&5; read -r _ <&5; echo "$ignored""#;
    let mut shell = support::tools::command("bash");
    shell.args(["-c", script, PLAYER]).env("ARACHNE_SOCKET", daemon.socket());
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let _input = shell.stdin.take();
    assert_eq!(shell.wait_with_output().unwrap().stdout, b"trap -- '' SIGPIPE\n");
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
    assert_ne!(program, wrapper.id() as i32);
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
fn a_program_carries_on_unconfined_and_unboosted_if_the_daemon_or_the_wrapper_dies() {
    let Some((mut daemon, cpu)) = boosting(&["--boost-user", "1234"]) else { return };
    let (mut wrapper, pids) = family(&daemon, &["as", "1234"], FAMILY);
    await_all(&pids, cpu, 1);
    daemon.process.end_with(Signal::SIGKILL);
    await_all(&pids, cpus_allowed_for(0), 0);
    daemon.restart();
    await_all(&pids, cpu, 1);
    wrapper.signal(Signal::SIGKILL);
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
