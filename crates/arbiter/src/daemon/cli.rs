//! Runs the command that the command line names.

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZero;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use clap::{CommandFactory, Parser};

use super::arguments::{Cgroups, Command, Wrap};
use super::run::Run;
use super::serve::serve;
use super::status::Status;
use super::top::Top;
use super::{Failure, boost};

/// The definition of the command line.
pub fn command() -> clap::Command {
    Command::command()
}

/// Runs the command that `arguments` give. The first is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let result = match Command::parse_from(arguments) {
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
        Command::Top { socket, interval_ms, count } => {
            let interval = Duration::from_millis(interval_ms.get().into());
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
    // The kernel does not hold boosted threads to a CPU quota, so this does.
    let allowed = || thread::available_parallelism().map_or(1, NonZero::get).max(min_cores);
    let max_cores = max_cores.map_or_else(allowed, NonZero::get);
    if min_cores > max_cores {
        return Err(format!(
            "invalid --min-cores {min_cores}: it is above --max-cores {max_cores}"
        ));
    }
    Run { options: socket.options(), cores: min_cores..=max_cores, priority, command }.run()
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
