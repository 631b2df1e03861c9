//! The command line. The manual pages and shell completions are made from it.

use std::ffi::{OsStr, OsString};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, ValueHint};

use super::Failure;
use super::caps::{Cap, parse_user};
use super::isolation::IsolationRoot;
use crate::settings::{self, cores, is_padding, priority, trim};
use crate::{Options, Priority, paths};

/// Moves whole CPU cores between programs as their load changes.
#[derive(Parser)]
#[command(name = "arachne-arbiter", version, args_override_self = true)]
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
        /// The time between frames, in milliseconds or with a unit
        #[arg(long, value_name = "MS", default_value = "1000", value_parser = interval)]
        interval_ms: Duration,
        /// Stop after this many frames
        #[arg(long, value_name = "N", value_parser = count)]
        count: Option<NonZero<u64>>,
    },
    /// Undo the boosts and isolation that a killed daemon left behind
    Restore(Cgroups),
}

#[derive(Args)]
pub(super) struct Socket {
    /// The daemon's socket [default: $ARACHNE_SOCKET; for root /run/arachne/arbiter.sock, and for
    /// others arachne/arbiter.sock in $XDG_RUNTIME_DIR, or /tmp/arachne-UID/arbiter.sock]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath, value_parser = path())]
    pub(super) socket: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Cgroups {
    /// Confine isolation to this cgroup and those below it [default: the whole cpuset hierarchy]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath, value_parser = path())]
    pub(super) cgroup_root: Option<PathBuf>,
    /// Where the journals of boosts and isolation are kept
    #[arg(long, value_name = "PATH", default_value = paths::SYSTEM_DIRECTORY, value_hint = ValueHint::DirPath, value_parser = path())]
    pub(super) state_dir: PathBuf,
}

#[derive(Args)]
pub(super) struct Serve {
    #[command(flatten)]
    pub(super) socket: Socket,
    /// The CPUs to work with, such as 0-3,8 [default: all that the daemon may use]
    #[arg(long, value_name = "LIST", allow_negative_numbers = true)]
    pub(super) cpus: Option<String>,
    /// How many of those CPUs are never granted, but stay shared
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = cores)]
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
    /// How long a client has to release a core before its thread is moved, in milliseconds or with a unit
    #[arg(long, value_name = "MS", default_value = "10", value_parser = time)]
    pub(super) release_timeout_ms: Duration,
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
    /// Ask for this many cores even when the program is idle [default: $ARACHNE_MIN_CORES, or 0]
    #[arg(long, value_name = "N", value_parser = cores)]
    pub(super) min_cores: Option<usize>,
    /// Never ask for more cores than this [default: $ARACHNE_MAX_CORES, or what its CPU affinity and quota allow]
    #[arg(long, value_name = "N", value_parser = cores)]
    pub(super) max_cores: Option<usize>,
    /// From 0, the highest, to 7, or high, normal or low [default: $ARACHNE_PRIORITY, or 4]
    #[arg(long, value_name = "P", value_parser = priority)]
    pub(super) priority: Option<Priority>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub(super) command: Vec<OsString>,
}

impl Command {
    /// A service manager splits the defaults file at every space, even inside a value. Only `run` takes a word that
    /// follows no flag, so for the other commands such a word is put back.
    pub(super) fn parse_typed(words: impl IntoIterator<Item = OsString>) -> Command {
        let mut words = words.into_iter();
        let mut line = Vec::from_iter(words.by_ref().take(2));
        if line.last().is_some_and(|command| command == "run") {
            return Command::parse_from(line.into_iter().chain(words));
        }
        let mut follows_value = false;
        for word in words {
            let mut word =
                word.to_str().map_or_else(|| word.clone(), |it| it.trim_matches(is_padding).into());
            let flag = word.to_str().filter(|it| it.starts_with("--") || ["-v", "-h"].contains(it));
            if let Some(flag) = flag {
                let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
                follows_value = !value.is_empty();
                word = (trim(name).to_lowercase() + value).into();
            } else if std::mem::replace(&mut follows_value, true) {
                line.last_mut().expect("it has a value").extend([OsStr::new(" "), &word]);
                continue;
            }
            line.push(word);
        }
        Command::parse_from(line)
    }
}

fn path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(|text| settings::path(&text))
}

fn count(text: &str) -> Result<NonZero<u64>, &'static str> {
    trim(text).parse().map_err(|_| "it must be a whole number above zero")
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let text = trim(text).to_lowercase();
    let time =
        text.parse().map(Duration::from_millis).or_else(|_| humantime::parse_duration(&text));
    time.ok()
        .filter(|time| time.as_secs() < 50 * 86_400)
        .ok_or("it must be a number of milliseconds, or a time such as 10ms or 1s, under 50 days")
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or("it must be above zero")
}

fn users(list: &str) -> Result<Vec<u32>, String> {
    list.split([',', ' ']).map(trim).filter(|name| !name.is_empty()).map(parse_user).collect()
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
