//! A program observes the same, bare and under `run`, and so does whoever started it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use support::daemon::Daemon;

use crate::{PLAYER, one_core};

/// Each launcher's script ends in `exec`. A program prints `do`, and what it wants done to it.
const LAUNCHERS: [&str; 2] = ["", "trap '' PIPE CHLD; umask 027; exec 2>&- 7</dev/null;"];
const PROGRAMS: [&str; 8] = [
    r#"printf '<%s>' "$0" "$@"; echo "$(($$ - LAUNCHER)) $PPID"; env | grep -Ev '^(LAUNCHER|_)=' | sort | cksum; exit 42"#,
    r#"exec grep -E '^(Sig(Pnd|Blk|Ign|Cgt)|ShdPnd|Umask|Threads|NoNewPrivs):' /proc/self/status"#,
    r#"cd /proc/$$; echo fd/*; read -r children <task/$$/children; echo "[$children]"; wait; ulimit -a; [ -t 0 ]"#,
    r#"read -r _ _ _ _ group session _ </proc/$$/stat; echo $((group - $$)) $((session - $$))"#,
    r#"trap 'n=$((n + 1))' USR1; echo do signal the group; until read -r; do :; done; sleep 0.05; echo "$n""#,
    r#"echo do terminate; exec sleep 60"#,
    r#"echo do stop and continue; read -r; echo continued"#,
    r#"echo do interrupt; exec sleep 60"#,
];

fn observe(
    daemon: &Daemon,
    wrapper: &[&str],
    launcher: &str,
    program: &str,
    has_terminal: bool,
) -> String {
    let mut command = Command::new("setsid");
    command.args(has_terminal.then_some("--ctty")).args(["bash", "-c"]);
    command
        .arg(format!("export LAUNCHER=$$; {launcher} exec \"$@\""))
        .arg("launcher")
        .args(wrapper);
    command.args(["bash", "-c", program, "name", "--help", "", "a b;$c", "--"]);
    command.env("ARACHNE_SOCKET", daemon.socket()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let terminal = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    grantpt(&terminal).and_then(|()| unlockpt(&terminal)).unwrap();
    let device = || {
        let mut options = File::options();
        std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOCTTY);
        options.read(true).open(ptsname_r(&terminal).unwrap()).unwrap()
    };
    let mut child =
        command.stdin(if has_terminal { device().into() } else { Stdio::piped() }).spawn().unwrap();
    let (pid, mut seen) = (Pid::from_raw(child.id() as i32), String::new());
    let mut input: Box<dyn Write> = match child.stdin.take() {
        Some(pipe) => Box::new(pipe),
        None => Box::new(terminal),
    };
    for line in BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap) {
        match &*line {
            "do signal the group" => {
                killpg(pid, Signal::SIGUSR1).map(|()| writeln!(input).unwrap()).unwrap()
            }
            "do terminate" => kill(pid, Signal::SIGTERM).unwrap(),
            "do interrupt" if has_terminal => input.write_all(b"\x03").unwrap(),
            "do interrupt" => kill(pid, Signal::SIGKILL).unwrap(),
            "do stop and continue" => {
                kill(pid, Signal::SIGSTOP).unwrap();
                waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
                kill(pid, Signal::SIGCONT).map(|()| writeln!(input).unwrap()).unwrap();
            }
            _ => seen += &(line + "\n"),
        }
    }
    child.stderr.take().unwrap().read_to_string(&mut seen).unwrap();
    let status = child.wait().unwrap();
    format!("{seen}{:?} {:?}", status.code(), status.signal())
}

#[test]
fn a_program_cannot_tell_that_it_is_wrapped() {
    let (daemon, _) = one_core(&[]);
    let (bare, wrapped) = ([], [PLAYER, "--role", "arbiter", "run", "--min-cores=1", "--"]);
    for (launcher, program) in LAUNCHERS.iter().flat_map(|it| PROGRAMS.map(|program| (it, program)))
    {
        for has_terminal in [false, true] {
            let seen =
                |wrapper: &[&str]| observe(&daemon, wrapper, launcher, program, has_terminal);
            assert_eq!(
                seen(&wrapped),
                seen(&bare),
                "{launcher} {program}, terminal: {has_terminal}"
            );
        }
    }
}

#[test]
fn with_no_daemon_it_says_so_and_runs() {
    let (mut daemon, _) = one_core(&[]);
    daemon.process.end_with(Signal::SIGTERM);
    let output = daemon.command(&["arbiter", "run", "sh", "-c", "exit 3"]).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(String::from_utf8(output.stderr).unwrap().contains("no arbiter answers"));
}
