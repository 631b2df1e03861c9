//! Tests the command line. Each mistake must print one line, exit with a failure, and change
//! nothing.

use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};

const BINARY: &str = env!("CARGO_BIN_EXE_arachne-arbiter");

fn arbiter(directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments).env("ARACHNE_SOCKET", directory.join("socket"));
    if matches!(arguments[0], "serve" | "restore") {
        command.arg("--state-dir").arg(directory);
    }
    command
}

#[track_caller]
fn assert_fails(mut command: Command, expected: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && stderr.lines().count() == 1 && stderr.contains(expected),
        "{stderr}"
    );
}

struct Daemon(Child);

impl Daemon {
    fn start(directory: &Path, cpus: &str) -> Daemon {
        let mut serve = arbiter(directory, &["serve", "--unmanaged", "0", "--cpus", cpus]);
        let (daemon, start) =
            (Daemon(serve.stderr(Stdio::null()).spawn().unwrap()), Instant::now());
        while !arbiter(directory, &["status"]).output().unwrap().status.success() {
            assert!(start.elapsed() < Duration::from_secs(60));
            thread::sleep(Duration::from_millis(5));
        }
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn bad_settings() {
    let directory = tempfile::tempdir().unwrap();
    let not_a_cgroup = directory.path().to_str().unwrap();
    for (arguments, expected) in [
        (&["serve", "--cpus", "0-x"][..], "--cpus: \"0-x\""),
        (&["serve", "--cpus", "3-1"], "backwards"),
        (&["serve", "--cpus", "-1"], "--cpus: \"-1\""),
        (&["serve", "--cpus", ""], "none of the CPUs"),
        (&["serve", "--cpus", "1023"], "none of the CPUs"),
        (&["serve", "--unmanaged", "1024"], "--unmanaged 1024"),
        (&["serve", "--unmanaged", " 1024\r"], "--unmanaged 1024"),
        (&["serve", "--release-timeout-ms", "5 ,", "--cpus", ""], "none of the CPUs"),
        (&["serve", "--release-timeout-ms", "1S", "--cpus", "1022,", "1023"], "\"1022-1023\""),
        (&["serve", "\u{201c}--Cpus=0", "--cpus", "1023\u{201d}\r"], "\"1023\""),
        (&["serve", "--boost", "--boost-user", "root,", "0", "--unmanaged=0"], "with --boost"),
        (&["serve", "--cap", "*:", "priority=High,", "cores=1.5", "--cpus="], "none of the CPUs"),
        (
            &["run", "--min-cores", "2.5", "--max-cores=9", "--max-cores", "2000m", "true"],
            "3: it is above --max-cores 2",
        ),
        (&["serve", "--boost", "--unmanaged", "0"], "with --boost, other processes need a CPU"),
        (&["serve", "--metrics", "localhost:port"], "invalid --metrics"),
        (&["run", "--min-cores", "3", "--max-cores", "2", "true"], "above --max-cores 2"),
        (&["serve", "--isolate", "--cgroup-root", not_a_cgroup], "not a cgroup"),
        (&["restore", "--cgroup-root", not_a_cgroup], "not a cgroup"),
        (&["status"], "no arbiter answers"),
    ] {
        assert_fails(arbiter(directory.path(), arguments), expected);
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    }
}

#[test]
fn isolation_without_root() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(BINARY);
    if geteuid().is_root() {
        // The test drops root, and the build directory may be unreadable to other users.
        let copy = directory.path().join("arachne-arbiter");
        assert!(Command::new("install").arg(BINARY).arg(&copy).status().unwrap().success());
        fs::set_permissions(&directory, std::os::unix::fs::PermissionsExt::from_mode(0o755))
            .unwrap();
        command = Command::new(copy);
        command.uid(65534);
    }
    command.args(["serve", "--isolate", "--socket"]).arg(directory.path().join("socket"));
    assert_fails(command, "--isolate needs root");
}

#[test]
fn one_daemon_has_the_socket_and_removes_it_on_sigterm() {
    let directory = tempfile::tempdir().unwrap();
    let (directory, socket) = (directory.path(), directory.path().join("socket"));
    let second = || arbiter(directory, &["serve", "--unmanaged", "0"]);
    fs::write(&socket, "precious").unwrap();
    assert_fails(second(), "not a socket");
    assert_eq!(fs::read_to_string(&socket).unwrap(), "precious");
    fs::remove_file(&socket).unwrap();
    let _another_program = UnixListener::bind(&socket).unwrap();
    assert_fails(second(), "another daemon");
    fs::remove_file(&socket).unwrap();

    drop(Daemon::start(directory, "all"));
    assert!(socket.exists(), "a killed daemon leaves a stale socket");
    let mut daemon = Daemon::start(directory, " 0 - 1023\n");
    assert_fails(second(), "another daemon");
    for (flags, expected) in [
        (&["status"][..], "No clients"),
        (&["status", "--json"], "\"clients\":[]"),
        (&["status", "--prometheus"], "arachne_arbiter_cpus{state=\"granted\"} 0"),
    ] {
        assert!(
            String::from_utf8(arbiter(directory, flags).output().unwrap().stdout)
                .unwrap()
                .contains(expected)
        );
    }
    kill(Pid::from_raw(daemon.0.id() as i32), Signal::SIGTERM).unwrap();
    assert!(daemon.0.wait().unwrap().success());
    assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
}

#[test]
fn a_near_miss_is_named_and_a_missing_program_fails_as_in_a_shell() {
    let directory = tempfile::tempdir().unwrap();
    for (arguments, code, expected) in [
        (&["run", "--max-core", "1", "true"][..], 2, "'--max-cores'"),
        (&["run", "--", "/no/such/program"], 127, "cannot run \"/no/such/program\""),
        (&["run", "/"], 126, "cannot run"),
    ] {
        let output = arbiter(directory.path(), arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(String::from_utf8(output.stderr).unwrap().contains(expected));
    }
}
