//! The command line, and the daemon's start-up. `serve` checks its settings before it creates the
//! socket or isolates anything.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, value_parser};
use nix::sys::signal::{SigSet, Signal};

use super::caps::{Cap, Caps};
use super::isolation::{IsolationRoot, Isolator};
use super::ledger::{Ledger, Timing};
use super::listener::Listener;
use super::server::Server;
use super::status::Status;
use super::top::Top;
use super::{Failure, log};
use crate::topology::Topology;
use crate::{CpuList, Options, paths, sys};

/// Moves whole CPU cores between programs as their load changes.
#[derive(Parser)]
#[command(name = "arachne-arbiter", version)]
enum Command {
    /// Run the daemon until SIGTERM or SIGINT
    Serve(Serve),
    /// Show who holds each core, and what each client asks for
    Status {
        #[command(flatten)]
        socket: Socket,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print Prometheus text
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
    },
    /// Watch the cores and their holders, until q or Ctrl-C
    Top {
        #[command(flatten)]
        socket: Socket,
        /// The time between frames
        #[arg(long, value_name = "MS", default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
        interval_ms: u32,
        /// Stop after this many frames
        #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
        count: Option<u64>,
    },
    /// Undo the isolation that a killed daemon left behind
    Restore(Cgroups),
}

#[derive(Args)]
struct Socket {
    /// The daemon's socket [default: $ARACHNE_SOCKET; for root /run/arachne/arbiter.sock, and for
    /// others arachne/arbiter.sock in $XDG_RUNTIME_DIR, or /tmp/arachne-UID/arbiter.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

#[derive(Args)]
struct Cgroups {
    /// Confine isolation to this cgroup and those below it [default: the whole cpuset hierarchy]
    #[arg(long, value_name = "PATH")]
    cgroup_root: Option<PathBuf>,
    /// Where the isolation journal is kept
    #[arg(long, value_name = "PATH", default_value = paths::SYSTEM_DIRECTORY)]
    state_dir: PathBuf,
}

#[derive(Args)]
struct Serve {
    #[command(flatten)]
    socket: Socket,
    /// The CPUs to work with, such as 0-3,8 [default: all that the daemon may use]
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    cpus: Option<String>,
    /// How many of those CPUs are never granted, but stay shared
    #[arg(long, value_name = "N", default_value_t = 1)]
    unmanaged: usize,
    /// Keep all other processes and threads off the granted cores. Needs root
    #[arg(long)]
    isolate: bool,
    #[command(flatten)]
    cgroups: Cgroups,
    /// How long a client has to release a core before its thread is moved
    #[arg(long, value_name = "MS", default_value_t = 10)]
    release_timeout_ms: u32,
    /// Limit a user, as in alice:priority=4,cores=2. The user * stands for all who have no cap of
    /// their own, except root. May be repeated
    #[arg(long, value_name = "USER:LIMITS")]
    cap: Vec<Cap>,
    /// Also log each grant and release
    #[arg(long, short)]
    verbose: bool,
}

/// Runs the command that `arguments` give. The first is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let result = match Command::parse_from(arguments) {
        Command::Serve(settings) => serve(settings),
        Command::Status { socket, json, prometheus } => {
            Status::fetch(&socket.options()).and_then(|status| {
                print(&match (json, prometheus) {
                    (true, _) => status.to_json() + "\n",
                    (_, true) => status.to_prometheus(),
                    _ => status.to_table(),
                })
            })
        }
        Command::Top { socket, interval_ms, count } => {
            let interval = Duration::from_millis(interval_ms.into());
            Top { options: socket.options(), interval, count }.run()
        }
        Command::Restore(cgroups) => {
            cgroups.root().and_then(|root| root.restore()).and_then(|did_anything| {
                print(if did_anything {
                    "Isolation has been undone.\n"
                } else {
                    "There was nothing to undo.\n"
                })
            })
        }
    };
    result.map_or_else(
        |failure| {
            eprintln!("arachne-arbiter: {failure}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot print: {error}"))
        }
        _ => Ok(()),
    }
}

impl Socket {
    fn options(&self) -> Options {
        self.socket.iter().fold(Options::new(), Options::socket)
    }
}

impl Cgroups {
    fn root(&self) -> Result<IsolationRoot, Failure> {
        IsolationRoot::find(self.cgroup_root.as_deref(), &self.state_dir)
    }
}

fn serve(settings: Serve) -> Result<(), Failure> {
    let last_cpu = std::fs::read_to_string("/sys/devices/system/cpu/possible").ok();
    let last_cpu = last_cpu.and_then(|list| list.parse::<CpuList>().ok()?.iter().last());
    let parse = |list: &String| {
        CpuList::parse(list, last_cpu).map_err(|error| format!("invalid --cpus: {error}"))
    };
    let listed = settings.cpus.as_ref().map(parse).transpose()?;
    if settings.isolate && !nix::unistd::geteuid().is_root() {
        return Err("--isolate needs root".to_owned());
    }
    let root = settings.isolate.then(|| settings.cgroups.root()).transpose()?;
    if let Some(root) = &root {
        if settings.unmanaged == 0 {
            return Err(
                "invalid --unmanaged 0: with --isolate, other processes need a CPU".to_owned()
            );
        }
        root.check_rights()?;
    }

    // Every thread inherits this mask, so the signals reach only the event loop.
    let stop_signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    stop_signals.thread_block().map_err(|error| format!("cannot block signals: {error}"))?;
    let _log = log::start(settings.verbose);
    // Isolation left by a killed daemon may be restricting this process's CPUs, so undo it before
    // reading them.
    match &root {
        Some(root) => _ = root.restore()?,
        None => _ = settings.cgroups.root().and_then(|root| root.restore()),
    }

    let own =
        sys::affinity(0).map_err(|error| format!("cannot read the CPU affinity mask: {error}"))?;
    let available = root.as_ref().map_or(Ok(own), |root| root.cpus().map(|cpus| cpus & own))?;
    let machine = Topology::of_this_machine(check_cpus(listed, available, settings.unmanaged)?);
    let managed: CpuList =
        machine.places().iter().skip(settings.unmanaged).map(|place| place.cpu).collect();
    let socket = settings.socket.options().sockets().pop().expect("there is a default");
    let listener = Listener::bind(&socket)?;
    // Keep the daemon off the managed CPUs, where it would have to preempt a client to run.
    let _ = sys::set_affinity(0, &(own - managed).or_else(own));
    let isolator = root.map(|root| Isolator::start(root, managed)).transpose()?;

    let timing = Timing {
        release_timeout: Duration::from_millis(settings.release_timeout_ms.into()),
        ..Timing::default()
    };
    let ledger = Ledger::new(&machine.restricted_to(managed), timing);
    tracing::info!(socket = %socket.display(), %managed, isolate = settings.isolate, "listening");
    let served =
        Server::new(listener, ledger, machine, Caps::new(settings.cap), isolator, &stop_signals);
    served.map_err(|error| format!("cannot start: {error}"))?.run()
}

fn check_cpus(
    listed: Option<CpuList>,
    available: CpuList,
    unmanaged: usize,
) -> Result<CpuList, Failure> {
    let cpus = listed.unwrap_or(available);
    let usable = cpus & available;
    if usable.is_empty() {
        return Err(format!(
            "invalid --cpus \"{cpus}\": it has none of the CPUs that the daemon may use, which are {available}"
        ));
    }
    if usable.len() <= unmanaged {
        return Err(format!(
            "invalid --unmanaged {unmanaged}: it leaves none of CPUs {usable} to grant"
        ));
    }
    if usable != cpus {
        tracing::warn!(cpus = %(cpus - usable), "leaving out CPUs that are offline or not allowed");
    }
    Ok(usable)
}
