//! The command line. The manual pages and shell completions are made from it.

use std::ffi::OsString;
use std::fmt::Display;
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, Parser, ValueHint};

use super::Failure;
use super::caps::{Cap, parse_user};
use super::isolation::IsolationRoot;
use crate::{Options, Priority, paths};

/// Moves whole CPU cores between programs as their load changes.
#[derive(Parser)]
#[command(name = "arachne-arbiter", version)]
pub(super) enum Command {
    /// Run the daemon until SIGTERM or SIGINT
    Serve(Serve),
    /// Run any program as a client: measure its demand, and keep it on the cores that it is granted
    Run(Wrap),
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
        #[arg(long, value_name = "MS", default_value = "1000", value_parser = number::<NonZero<u32>>)]
        interval_ms: NonZero<u32>,
        /// Stop after this many frames
        #[arg(long, value_name = "N", value_parser = number::<NonZero<u64>>)]
        count: Option<NonZero<u64>>,
    },
    /// Undo the boosts and isolation that a killed daemon left behind
    Restore(Cgroups),
}

#[derive(Args)]
pub(super) struct Socket {
    /// The daemon's socket [default: $ARACHNE_SOCKET; for root /run/arachne/arbiter.sock, and for
    /// others arachne/arbiter.sock in $XDG_RUNTIME_DIR, or /tmp/arachne-UID/arbiter.sock]
    #[arg(long, value_name = "PATH")]
    pub(super) socket: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Cgroups {
    /// Confine isolation to this cgroup and those below it [default: the whole cpuset hierarchy]
    #[arg(long, value_name = "PATH")]
    pub(super) cgroup_root: Option<PathBuf>,
    /// Where the journals of boosts and isolation are kept
    #[arg(long, value_name = "PATH", default_value = paths::SYSTEM_DIRECTORY)]
    pub(super) state_dir: PathBuf,
}

#[derive(Args)]
pub(super) struct Serve {
    #[command(flatten)]
    pub(super) socket: Socket,
    /// The CPUs to work with, such as 0-3,8 [default: all that the daemon may use]
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    pub(super) cpus: Option<String>,
    /// How many of those CPUs are never granted, but stay shared
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = number::<usize>)]
    pub(super) unmanaged: usize,
    /// Let a thread preempt other processes while it holds a core. This is for the daemon's own user,
    /// and those of --boost-user
    #[arg(long)]
    pub(super) boost: bool,
    /// Also boost these users, who are then trusted with a real-time class. May be repeated
    #[arg(long, value_name = "USER,...", value_parser = users, requires = "boost")]
    pub(super) boost_user: Vec<std::vec::Vec<u32>>,
    /// Serve /metrics for Prometheus, and /healthz, over HTTP at an address such as 127.0.0.1:9479
    #[arg(long, value_name = "ADDRESS")]
    pub(super) metrics: Option<String>,
    /// Keep all other processes and threads off the granted cores. Needs root
    #[arg(long)]
    pub(super) isolate: bool,
    #[command(flatten)]
    pub(super) cgroups: Cgroups,
    /// How long a client has to release a core before its thread is moved
    #[arg(long, value_name = "MS", default_value_t = 10, value_parser = number::<u32>)]
    pub(super) release_timeout_ms: u32,
    /// Limit a user, as in alice:priority=4,cores=2. The user * stands for all who have no cap of
    /// their own, except root. May be repeated
    #[arg(long, value_name = "USER:LIMITS")]
    pub(super) cap: Vec<Cap>,
    /// Also log each grant and release
    #[arg(long, short)]
    pub(super) verbose: bool,
}

#[derive(Args)]
pub(super) struct Wrap {
    #[command(flatten)]
    pub(super) socket: Socket,
    /// Ask for this many cores even when the program is idle
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = number::<usize>)]
    pub(super) min_cores: usize,
    /// Never ask for more cores than this [default: what its CPU affinity and quota allow]
    #[arg(long, value_name = "N", value_parser = number::<NonZero<usize>>)]
    pub(super) max_cores: Option<NonZero<usize>>,
    /// From 0, the highest, to 7
    #[arg(long, value_name = "P", default_value_t = Priority::DEFAULT, value_parser = priority)]
    pub(super) priority: Priority,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub(super) command: Vec<OsString>,
}

/// A value from a file or a unit often has spaces, a carriage return or a comma with it.
fn number<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.trim().trim_end_matches(',').trim_end().parse().map_err(|error: T::Err| error.to_string())
}

fn priority(text: &str) -> Result<Priority, String> {
    number(text)
        .ok()
        .and_then(Priority::new)
        .ok_or("it must be from 0, the highest, to 7".to_owned())
}

fn users(list: &str) -> Result<Vec<u32>, String> {
    list.split(',').filter(|name| !name.trim().is_empty()).map(parse_user).collect()
}

impl Socket {
    pub(super) fn options(&self) -> Options {
        self.socket.iter().fold(Options::new(), Options::socket)
    }
}

impl Cgroups {
    pub(super) fn root(&self) -> Result<IsolationRoot, Failure> {
        IsolationRoot::find(self.cgroup_root.as_deref(), &self.state_dir)
    }
}
