//! The options that `arachne_init` takes from a command line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use arachne::policy::InvalidSetting;
use arachne::{RuntimeBuilder, UseArbiter};

const DEFAULT_STACK: usize = 1 << 20;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Options {
    min_cores: Option<usize>,
    max_cores: Option<usize>,
    stack_bytes: Option<usize>,
    uses_arbiter: Option<bool>,
    socket: Option<PathBuf>,
    pins: bool,
    takeover_micros: Option<usize>,
    independent_threads: bool,
    shed_micros: Option<usize>,
    cancels_at_shutdown: bool,
    pub(crate) ignores_load: bool,
}

impl Options {
    /// Returns the options, and the indexes of the other arguments, which belong to the program.
    pub(crate) fn parse(arguments: &[&[u8]]) -> Result<(Options, Vec<usize>), InvalidSetting> {
        let (mut options, mut kept) = (Options::default(), Vec::new());
        let end = arguments.iter().position(|&it| it == b"--").unwrap_or(arguments.len());
        let mut rest = arguments[..end].iter().copied().enumerate();
        kept.extend(rest.next().map(|(program, _)| program));
        while let Some((position, argument)) = rest.next() {
            let mut halves = argument.splitn(2, |&byte| byte == b'=');
            let name = String::from_utf8_lossy(halves.next().unwrap_or_default());
            let mut value = || {
                let value = halves.next().or_else(|| rest.next().map(|(_, next)| next));
                value.ok_or_else(|| InvalidSetting::new(&name, "(nothing)", "it needs a value"))
            };
            match &*name {
                "--minNumCores" => options.min_cores = Some(number(&name, value()?)?),
                "--maxNumCores" => options.max_cores = Some(number(&name, value()?)?),
                "--stackSize" => options.stack_bytes = Some(number(&name, value()?)?),
                "--enableArbiter" => options.uses_arbiter = Some(switch(&name, value()?)?),
                "--coreArbiterSocketPath" => {
                    options.socket = Some(OsStr::from_bytes(value()?).into())
                }
                "--pinWorkers" => options.pins = switch(&name, value()?)?,
                "--takeoverAfter" => options.takeover_micros = Some(number(&name, value()?)?),
                "--independentThreads" => {
                    options.independent_threads =
                        halves.next().map_or(Ok(true), |it| switch(&name, it))?
                }
                "--shedAbove" => options.shed_micros = Some(number(&name, value()?)?),
                "--cancelAtShutdown" => {
                    options.cancels_at_shutdown =
                        halves.next().map_or(Ok(true), |it| switch(&name, it))?
                }
                _ if argument == b"--disableLoadEstimation" => options.ignores_load = true,
                _ => kept.push(position),
            }
        }
        kept.extend(end..arguments.len());
        Ok((options, kept))
    }

    pub(crate) fn into_builder(self) -> RuntimeBuilder {
        let mut builder = arachne::internal::without_default_takeover(RuntimeBuilder::default())
            .independent_threads(self.independent_threads)
            .stack_size(self.stack_bytes.unwrap_or(DEFAULT_STACK))
            .cancel_at_shutdown(self.cancels_at_shutdown)
            .pin(self.pins)
            .arbiter(match self.uses_arbiter {
                None => UseArbiter::IfRunning,
                Some(true) => UseArbiter::Required,
                Some(false) => UseArbiter::Never,
            });
        if let Some(cores) = self.min_cores {
            builder = builder.min_cores(cores);
        }
        if let Some(cores) = self.max_cores {
            builder = builder.max_cores(cores);
        }
        if let Some(micros) = self.takeover_micros {
            builder =
                builder.takeover_after((micros > 0).then(|| Duration::from_micros(micros as u64)));
        }
        if let Some(micros @ 1..) = self.shed_micros {
            builder = builder.shed_above(Duration::from_micros(micros as u64));
        }
        self.socket.into_iter().fold(builder, RuntimeBuilder::socket)
    }
}

/// The command-line option for the `RuntimeBuilder` setting of this name.
pub(crate) fn option_for(setting: &str) -> Option<&'static str> {
    match setting {
        "min_cores" => Some("--minNumCores"),
        "max_cores" => Some("--maxNumCores"),
        "stack_size" => Some("--stackSize"),
        "independent_threads" => Some("--independentThreads"),
        _ => None,
    }
}

fn number(name: &str, value: &[u8]) -> Result<usize, InvalidSetting> {
    let text = String::from_utf8_lossy(value);
    let invalid = |_| InvalidSetting::new(name, format!("{text:?}"), "it must be a whole number");
    text.trim().parse().map_err(invalid)
}

fn switch(name: &str, value: &[u8]) -> Result<bool, InvalidSetting> {
    match value.trim_ascii() {
        b"0" | b"false" => Ok(false),
        b"1" | b"true" => Ok(true),
        _ => Err(InvalidSetting::new(
            name,
            format!("\"{}\"", value.escape_ascii()),
            "it must be 0 or 1",
        )),
    }
}

/// Asserts what must hold of parsing any command line, for the tests and the fuzzer. Zero bytes
/// separate the arguments in `line`.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(line: &[u8]) {
    let arguments: Vec<_> = line.split(|&byte| byte == 0).collect();
    let kept = match Options::parse(&arguments) {
        Ok((_, kept)) => kept,
        Err(invalid) => return assert!(invalid.setting().starts_with("--")),
    };
    assert!(kept[0] == 0 && kept.is_sorted_by(|first, second| first < second));
    let is_ours = |at: usize| arguments[at].starts_with(b"--") && arguments[at].len() > 8;
    let mut taken = (0..arguments.len()).filter(|at| !kept.contains(at));
    assert!(taken.all(|at| is_ours(at) || is_ours(at - 1)));
    let rest: Vec<_> = kept.iter().map(|&at| arguments[at]).collect();
    let all = (0..rest.len()).collect();
    assert_eq!(Options::parse(&rest).ok(), Some((Options::default(), all)), "none of ours is left");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<(Options, Vec<usize>), String> {
        let arguments: Vec<_> = line.split(' ').map(str::as_bytes).collect();
        Options::parse(&arguments).map_err(|invalid| invalid.to_string())
    }

    #[test]
    fn it_takes_its_own_options_in_both_forms_up_to_a_double_dash() {
        let (options, kept) =
            parse("--stackSize -v --minNumCores 1 x=y --maxNumCores=2 -- --stackSize").unwrap();
        assert_eq!(
            options,
            Options { min_cores: Some(1), max_cores: Some(2), ..Options::default() }
        );
        assert_eq!(kept, [0, 1, 4, 6, 7]);
    }

    #[test]
    fn an_error_names_the_option_and_the_value() {
        assert_eq!(
            parse("p --stackSize 1M").unwrap_err(),
            "invalid --stackSize = \"1M\": it must be a whole number"
        );
        assert!(parse("p --minNumCores").unwrap_err().contains("needs a value"));
        assert!(parse("p --enableArbiter 2").unwrap_err().contains("0 or 1"));
    }

    #[test]
    fn any_line_keeps_its_foreign_arguments_in_order() {
        let words = [
            "\0",
            "\0",
            "\0",
            "--",
            "=",
            "0",
            "1",
            " ",
            "-",
            "\u{e9}",
            "99999999999999999999",
            "--minNumCores",
            "--pinWorkers",
            "--takeoverAfter",
            "--independentThreads",
            "--shedAbove",
            "--coreArbiterSocketPath",
            "--disableLoadEstimation",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let line: String =
                (0..random.usize(..12)).map(|_| random.choice(words).unwrap()).collect();
            check(line.as_bytes());
        }
    }
}
