//! A PostgreSQL server on loopback.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use tempfile::TempDir;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// It is stopped, and its data removed, when this is dropped.
pub struct Postgres {
    child: Child,
    port: u16,
    _folder: TempDir,
}

impl Postgres {
    pub fn start() -> Postgres {
        crate::tools::require("postgres");
        let folder = tempfile::tempdir().unwrap();
        chown(&folder, Uid::effective().is_root().then_some(NOBODY), None).unwrap();
        let mut create = command("initdb", folder.path());
        let created = create
            .args(["--no-sync", "--no-locale", "-A", "trust", "-U", "test"])
            .output()
            .unwrap();
        assert!(created.status.success(), "{}", String::from_utf8_lossy(&created.stderr));
        // Another process may take the port before the server does.
        let (child, port) =
            (0..10).find_map(|_| listen(folder.path())).expect("postgres did not start");
        Postgres { child, port, _folder: folder }
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port)
    }
}

fn listen(folder: &Path) -> Option<(Child, u16)> {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (mut command, log) = (command("postgres", folder), folder.join("log"));
    command.args(["-h", "127.0.0.1", "-k", "", "-F", "-p", &port.to_string()]);
    let mut child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
    let is_ready = || fs::read_to_string(&log).unwrap().contains("ready to accept connections");
    crate::hold_until("postgres has started", || is_ready() || child.try_wait().unwrap().is_some());
    is_ready().then_some((child, port))
}

/// Debian keeps the server's programs out of `PATH`, in a folder for each version.
fn command(program: &str, folder: &Path) -> Command {
    let versions =
        fs::read_dir("/usr/lib/postgresql").unwrap().map(|it| it.unwrap().path().join("bin"));
    let mut command = Command::new(
        versions.filter(|it| it.join("postgres").exists()).max().unwrap().join(program),
    );
    if Uid::effective().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(folder).env("PGDATA", folder.join("data"));
    command
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike `SIGKILL`, this ends its own children too.
        let _ = kill(Pid::from_raw(self.child.id() as i32), Signal::SIGQUIT);
        let _ = self.child.wait();
    }
}
