//! The cache servers, each in a process of its own.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use support::bench::on_cpus;
use support::daemon::Actor;
use support::hold_until;

pub const STOCK: &str = "stock memcached";
pub const WRAPPED: &str = "wrapped";
pub const PER_REQUEST: &str = "thread per request";
pub const PER_CONNECTION: &str = "thread per connection";
pub const ALL: [&str; 3] = [PER_REQUEST, PER_CONNECTION, STOCK];

pub fn has_stock() -> bool {
    Command::new("memcached").arg("--version").output().is_ok()
}

pub struct Cache {
    pub process: Actor,
    pub address: SocketAddr,
}

impl Cache {
    /// Returns once it listens. Stock memcached gets a worker for each CPU, as it advises.
    pub fn start(name: &str, cpus: &[usize], connections: usize, arbiter: Option<&Path>) -> Cache {
        static OURS: LazyLock<PathBuf> = LazyLock::new(|| crate::example("memcached"));
        let address = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr()).unwrap();
        let mut command = match name {
            STOCK => Command::new("memcached"),
            WRAPPED => Command::new(std::env::current_exe().unwrap()),
            _ => Command::new(&*OURS),
        };
        if name == WRAPPED {
            command.args([support::subprocess::FLAG, "arbiter", "run", "--", "memcached"]);
        }
        command.arg(format!("--port={}", address.port())).arg("--listen=127.0.0.1");
        if name == STOCK || name == WRAPPED {
            // The user matters only to root, who must stay root to be boosted. The backlog is Arachne's.
            command.args(["--user=root", "--listen-backlog=65535"]);
            command.arg(format!("--threads={}", cpus.len()));
            command.arg(format!("--conn-limit={}", connections + 1000));
        } else if name == PER_CONNECTION {
            command.arg("--thread-per-connection");
        }
        command.envs(arbiter.map(|socket| ("ARACHNE_SOCKET", socket)));
        // The wrapper puts its program on the cores that it is granted.
        let cpus = if name == WRAPPED { &support::process::allowed_cpus() } else { cpus };
        let process = on_cpus(cpus, || Actor::start(&mut command));
        hold_until("the cache listens", || TcpStream::connect(address).is_ok());
        if name == WRAPPED {
            // It is left alone while it starts.
            std::thread::sleep(std::time::Duration::from_millis(1200));
        }
        Cache { process, address }
    }

    /// Under `run`, the process that measures it, which has kept its command line.
    pub fn helper(&self) -> Option<u32> {
        let port = format!("\0--\0memcached\0--port={}\0", self.address.port());
        let processes = std::fs::read_dir("/proc").unwrap().flatten();
        let mut pids = processes.filter_map(|it| it.file_name().to_str()?.parse().ok());
        pids.find(|pid| {
            std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|it| it.contains(&port))
        })
    }
}
