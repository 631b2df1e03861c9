//! A private arbiter, and programs to be its clients, each in a process of its own.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use arachne::{Runtime, RuntimeBuilder, UseArbiter};
use arachne_arbiter::{Client, CpuList, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::hold_until;

/// A process that is killed on drop.
pub struct Actor {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Actor {
    pub fn start(command: &mut Command) -> Actor {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Actor { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    /// Returns whether it then exits with success.
    pub fn end_with(&mut self, signal: Signal) -> bool {
        self.signal(signal);
        self.wait().success()
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }

    /// Sends a line, and returns the line that comes back: empty, if the process has ended.
    pub fn ask(&mut self, line: &str) -> String {
        let _ = writeln!(self.child.stdin.as_ref().unwrap(), "{line}");
        let mut answer = String::new();
        self.output.read_line(&mut answer).unwrap();
        answer.trim_end().to_owned()
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub struct Daemon {
    pub process: Actor,
    /// A program whose `main` begins with [`subprocess::play`](crate::subprocess::play).
    player: PathBuf,
    flags: Vec<String>,
    pub directory: TempDir,
}

impl Daemon {
    /// Returns once it answers.
    pub fn start(player: impl AsRef<Path>, flags: &[&str]) -> Daemon {
        let (player, directory) = (player.as_ref().to_owned(), tempfile::tempdir().unwrap());
        let flags: Vec<_> = flags.iter().map(|&flag| flag.to_owned()).collect();
        let daemon =
            Daemon { process: serve(&player, directory.path(), &flags), player, flags, directory };
        daemon.await_answer();
        daemon
    }

    /// Starts another on the same socket. The last must have ended.
    pub fn restart(&mut self) {
        self.process = serve(&self.player, self.directory.path(), &self.flags);
        self.await_answer();
    }

    fn await_answer(&self) {
        hold_until("the daemon answers", || {
            let has_exited = std::fs::read_to_string(format!("/proc/{}/stat", self.process.pid()))
                .unwrap()
                .contains(") Z ");
            assert!(!has_exited, "the daemon exited: {}", self.log());
            self.socket().exists() && self.run(&["status"]).is_some()
        });
    }

    /// Lets other users reach the socket.
    pub fn open_to_all(&self) {
        std::fs::set_permissions(&self.directory, PermissionsExt::from_mode(0o755)).unwrap();
    }

    /// What `restore` prints.
    pub fn restore(&self) -> String {
        self.run(&["restore", "--state-dir", self.directory.path().to_str().unwrap()]).unwrap()
    }

    pub fn socket(&self) -> PathBuf {
        socket_in(self.directory.path())
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    /// A command that plays a role, with this daemon as its default.
    pub fn command(&self, role: &[&str]) -> Command {
        command(&self.player, self.directory.path(), role)
    }

    pub fn cast(&self, role: &[&str]) -> Actor {
        Actor::start(&mut self.command(role))
    }

    /// What `arachne-arbiter` prints, if it succeeds.
    pub fn run(&self, arguments: &[&str]) -> Option<String> {
        let output = self.command(&["arbiter"]).args(arguments).output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run(&["status", "--json"]).expect("the daemon answers")).unwrap()
    }

    /// The status of a process's first connection.
    pub fn client(&self, pid: i32) -> Option<Value> {
        self.status()["clients"]
            .as_array()
            .unwrap()
            .iter()
            .find(|client| client["pid"] == pid)
            .cloned()
    }

    pub fn cpus_of(&self, pid: i32) -> CpuList {
        let cpus = self.client(pid).map(|client| client["cpus"].as_array().unwrap().clone());
        cpus.into_iter().flatten().map(|cpu| cpu.as_u64().unwrap() as usize).collect()
    }

    pub fn connect(&self) -> Client {
        Client::connect_with(&Options::new().socket(self.socket())).unwrap()
    }

    pub fn runtime(&self) -> RuntimeBuilder {
        Runtime::builder().arbiter(UseArbiter::Required).socket(self.socket())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Unlike a kill, this undoes any isolation.
        if self.process.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.process.signal(Signal::SIGCONT);
            self.process.end_with(Signal::SIGTERM);
        }
        if std::thread::panicking() {
            eprintln!("The daemon's log:\n{}", self.log());
        }
    }
}

fn socket_in(directory: &Path) -> PathBuf {
    directory.join("run/arbiter.sock")
}

fn command(player: &Path, directory: &Path, role: &[&str]) -> Command {
    let mut command = Command::new(player);
    command.arg(crate::subprocess::FLAG).args(role).env("ARACHNE_SOCKET", socket_in(directory));
    command
}

fn serve(player: &Path, directory: &Path, flags: &[String]) -> Actor {
    let log =
        std::fs::File::options().create(true).append(true).open(directory.join("log")).unwrap();
    Actor::start(
        command(player, directory, &["arbiter", "serve", "--state-dir"])
            .arg(directory)
            .args(flags)
            .stderr(log),
    )
}
