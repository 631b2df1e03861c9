//! Runs the command that the command line names.

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZero;
use std::process::ExitCode;
use std::thread;

use clap::CommandFactory;

use super::arguments::{Cgroups, Command, Wrap};
use super::run::Run;
use super::serve::serve;
use super::status::Status;
use super::top::Top;
use super::{Failure, boost};
use crate::{Priority, settings};

/// The definition of the command line.
pub fn command() -> clap::Command {
    Command::command()
}

/// Runs the command that `arguments` give. The first is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let result = match Command::parse_typed(arguments) {
        Command::Serve(settings) => serve(settings),
        Command::Run(settings) => run(settings),
        Command::Status { socket, json, prometheus } => {
            Status::fetch(&socket.options()).and_then(|status| {
                print(&match (json, prometheus) {
                    (true, _) => status.to_json() + "\n",
                    (_, true) => status.to_prometheus(),
                    _ => status.to_table(),
                })
            })
        }
        Command::Top { socket, interval_ms: interval, count } => {
            Top { options: socket.options(), interval, count: count.map(NonZero::get) }.run()
        }
        Command::Restore(cgroups) => restore(&cgroups),
    };
    result.map_or_else(
        |failure| {
            eprintln!("arachne-arbiter: {failure}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(Wrap { socket, min_cores, max_cores, priority, command }: Wrap) -> Result<(), Failure> {
    let min_cores = or_variable(min_cores, "ARACHNE_MIN_CORES", settings::cores)?.unwrap_or(0);
    let allowed = || thread::available_parallelism().map_or(1, NonZero::get).max(min_cores);
    let max_cores =
        or_variable(max_cores, "ARACHNE_MAX_CORES", settings::cores)?.unwrap_or_else(allowed);
    let priority =
        or_variable(priority, "ARACHNE_PRIORITY", settings::priority)?.unwrap_or(Priority::DEFAULT);
    if max_cores == 0 {
        return Err("invalid --max-cores 0: it must be at least 1".to_owned());
    } else if min_cores > max_cores {
        return Err(format!(
            "invalid --min-cores {min_cores}: it is above --max-cores {max_cores}"
        ));
    }
    Run { options: socket.options(), cores: min_cores..=max_cores, priority, command }.run()
}

fn or_variable<T>(
    flag: Option<T>,
    name: &str,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<Option<T>, Failure> {
    let read = |text: String| parse(&text).map_err(|why| format!("invalid {name} {text:?}: {why}"));
    flag.map(Ok).or_else(|| settings::variable(name).map(read)).transpose()
}

fn restore(cgroups: &Cgroups) -> Result<(), Failure> {
    // Boosts go first, since undoing isolation unpins threads.
    let boosts = boost::restore(&cgroups.state_dir);
    let had_isolation = match cgroups.root() {
        // With no cpusets, as in a container, nothing can have been isolated.
        Err(_) if cgroups.cgroup_root.is_none() => false,
        root => root?.restore()?,
    };
    print(match (boosts?, had_isolation) {
        (true, true) => "Boosts and isolation have been undone.\n",
        (true, false) => "Boosts have been undone.\n",
        (false, true) => "Isolation has been undone.\n",
        (false, false) => "There was nothing to undo.\n",
    })
}

fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot print: {error}"))
        }
        _ => Ok(()),
    }
}
