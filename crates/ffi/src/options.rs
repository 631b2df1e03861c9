//! The options that `arachne_init` takes from a command line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use arachne::policy::InvalidSetting;
use arachne::{RuntimeBuilder, UseArbiter};
use arachne_arbiter::internal::settings;

const DEFAULT_STACK: usize = 1 << 20;
/// What a pthread usually has. Independent threads run code that was written for those.
const PTHREAD_STACK: usize = 8 << 20;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Options {
    min_cores: Option<usize>,
    max_cores: Option<usize>,
    stack_bytes: Option<usize>,
    uses_arbiter: Option<bool>,
    socket: Option<PathBuf>,
    pins: bool,
    takeover_after: Option<Duration>,
    preempt_after: Option<Duration>,
    independent_threads: bool,
    shed_above: Option<Duration>,
    cancels_at_shutdown: bool,
    pub(crate) ignores_load: bool,
}

impl Options {
    pub(crate) fn from_environment() -> Result<Options, InvalidSetting> {
        const NAME: &str = "ARACHNE_OPTIONS";
        let text = std::env::var_os(NAME).unwrap_or_default();
        let refuse = |reason: String| InvalidSetting::new(NAME, format!("{text:?}"), reason);
        let split = |text: &[u8]| shlex::bytes::split(text.trim_ascii());
        let mut words =
            split(text.as_bytes()).ok_or_else(|| refuse("a quote is not closed".to_owned()))?;
        // A file of variables may leave its quotes around the whole value.
        if let [only] = &words[..]
            && !text.as_bytes().trim_ascii().starts_with(b"-")
        {
            words = split(only).unwrap_or(words);
        }
        let line =
            [&b""[..]].into_iter().chain(words.iter().map(Vec::as_slice).filter(|it| it != b","));
        let line = Vec::from_iter(line);
        let (options, kept) = Options::default().parse(&line)?;
        kept.get(1).map_or(Ok(options), |&at| {
            Err(refuse(format!("{:?} is not an option", String::from_utf8_lossy(line[at]))))
        })
    }

    /// Adds the options among `arguments`. Also returns the indexes of the others, which belong to the program.
    pub(crate) fn parse(
        self,
        arguments: &[&[u8]],
    ) -> Result<(Options, Vec<usize>), InvalidSetting> {
        let (mut options, mut kept) = (self, Vec::new());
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
            let (name, own) = (&*name, &mut options);
            match &*name.trim().trim_end_matches(',').to_ascii_lowercase() {
                "--minnumcores" => own.min_cores = Some(cores(name, value()?)?),
                "--maxnumcores" => own.max_cores = Some(cores(name, value()?)?),
                "--stacksize" => own.stack_bytes = Some(size(name, value()?)?),
                "--enablearbiter" => own.uses_arbiter = Some(switch(name, value()?)?),
                "--corearbitersocketpath" => {
                    own.socket = Some(settings::path(OsStr::from_bytes(value()?)))
                }
                "--pinworkers" => own.pins = switch(name, value()?)?,
                "--takeoverafter" => own.takeover_after = Some(time(name, value()?)?),
                "--preemptafter" => own.preempt_after = Some(time(name, value()?)?),
                "--shedabove" => own.shed_above = Some(time(name, value()?)?),
                "--independentthreads" => own.independent_threads = flag(name, halves.next())?,
                "--cancelatshutdown" => own.cancels_at_shutdown = flag(name, halves.next())?,
                "--disableloadestimation" => own.ignores_load = flag(name, halves.next())?,
                _ => kept.push(position),
            }
        }
        kept.extend(end..arguments.len());
        Ok((options, kept))
    }

    pub(crate) fn into_builder(self) -> RuntimeBuilder {
        let default_stack = if self.independent_threads { PTHREAD_STACK } else { DEFAULT_STACK };
        // SAFETY: F1; the header says what a light thread shares.
        let light = unsafe { RuntimeBuilder::default().light_threads() };
        let mut builder = arachne::internal::for_c(light)
            .independent_threads(self.independent_threads)
            .stack_size(self.stack_bytes.unwrap_or(default_stack))
            .cancel_at_shutdown(self.cancels_at_shutdown)
            .pin(self.pins)
            .arbiter(match self.uses_arbiter {
                None => UseArbiter::IfRunning,
                Some(true) => UseArbiter::Required,
                Some(false) => UseArbiter::Never,
            });
        if self.independent_threads {
            // Such threads are expected to block in the kernel.
            builder = builder.stall_after(Duration::MAX);
        }
        if let Some(cores) = self.min_cores {
            builder = builder.min_cores(cores);
        }
        if let Some(cores) = self.max_cores {
            builder = builder.max_cores(cores);
        }
        if let Some(time) = self.takeover_after {
            builder = builder.takeover_after(Some(time).filter(|time| !time.is_zero()));
        }
        if let Some(time) = self.preempt_after.filter(|time| !time.is_zero()) {
            builder = builder.preempt_after(time);
        }
        if let Some(time) = self.shed_above.filter(|time| !time.is_zero()) {
            builder = builder.shed_above(time);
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
        "preempt_after" => Some("--preemptAfter"),
        "independent_threads" => Some("--independentThreads"),
        _ => None,
    }
}

/// The option that one of the program's own arguments would be, but for its dashes or a plural.
pub(crate) fn resembled_by(argument: &[u8]) -> Option<&'static str> {
    let letters =
        |text: &str| text.replace(['-', '_'], "").to_lowercase().trim_end_matches('s').to_owned();
    let name = str::from_utf8(argument).ok()?.strip_prefix('-')?.split('=').next()?;
    // Programs often have a --stack-size of their own.
    let distinctive = [
        "--minNumCores",
        "--maxNumCores",
        "--takeoverAfter",
        "--preemptAfter",
        "--independentThreads",
    ];
    distinctive.into_iter().find(|option| letters(option) == letters(name))
}

/// Parses a value, whatever its letter case, and whatever is around it.
fn parse<T>(
    name: &str,
    value: &[u8],
    wanted: &str,
    parser: impl FnOnce(&str) -> Option<T>,
) -> Result<T, InvalidSetting> {
    let text = String::from_utf8_lossy(value);
    parser(settings::trim(&text).to_lowercase().as_str()).ok_or_else(|| {
        InvalidSetting::new(name, format!("{text:?}"), format!("it must be {wanted}"))
    })
}

fn cores(name: &str, value: &[u8]) -> Result<usize, InvalidSetting> {
    let text = String::from_utf8_lossy(value);
    settings::cores(&text).map_err(|why| InvalidSetting::new(name, format!("{text:?}"), why))
}

fn size(name: &str, value: &[u8]) -> Result<usize, InvalidSetting> {
    parse(name, value, "a number of bytes, or a size such as 512K or 8M", |text| {
        // With twenty digits the crate's arithmetic can overflow, and no size needs them.
        let text = Some(text).filter(|it| it.matches(char::is_numeric).count() < 20)?;
        let bytes =
            || parse_size::Config::new().with_binary().parse_size(text).ok()?.try_into().ok();
        text.parse().ok().or_else(bytes)
    })
}

fn time(name: &str, value: &[u8]) -> Result<Duration, InvalidSetting> {
    parse(name, value, "a number of microseconds, or a time such as 200us or 2ms", |text| {
        text.parse().map(Duration::from_micros).or_else(|_| humantime::parse_duration(text)).ok()
    })
}

fn switch(name: &str, value: &[u8]) -> Result<bool, InvalidSetting> {
    parse(name, value, "0 or 1", |text| match text {
        "0" | "false" | "no" | "off" => Some(false),
        "1" | "true" | "yes" | "on" => Some(true),
        _ => None,
    })
}

/// A switch that needs no value.
fn flag(name: &str, value: Option<&[u8]>) -> Result<bool, InvalidSetting> {
    value.map_or(Ok(true), |value| switch(name, value))
}

/// Asserts what must hold of parsing any command line, for the tests and the fuzzer. Zero bytes
/// separate the arguments in `line`.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(line: &[u8]) {
    let arguments: Vec<_> = line.split(|&byte| byte == 0).collect();
    let kept = match Options::default().parse(&arguments) {
        Ok((_, kept)) => kept,
        Err(invalid) => return assert!(invalid.setting().trim().starts_with("--")),
    };
    assert!(kept[0] == 0 && kept.is_sorted_by(|first, second| first < second));
    let is_ours = |at: usize| {
        String::from_utf8_lossy(arguments[at]).trim().starts_with("--") && arguments[at].len() > 8
    };
    let mut taken = (0..arguments.len()).filter(|at| !kept.contains(at));
    assert!(taken.all(|at| is_ours(at) || is_ours(at - 1)));
    let rest: Vec<_> = kept.iter().map(|&at| arguments[at]).collect();
    let all = (0..rest.len()).collect();
    assert_eq!(
        Options::default().parse(&rest).ok(),
        Some((Options::default(), all)),
        "none of ours is left"
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<(Options, Vec<usize>), String> {
        let arguments: Vec<_> = line.split(' ').map(str::as_bytes).collect();
        Options::default().parse(&arguments).map_err(|invalid| invalid.to_string())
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
    fn values_are_taken_as_people_type_them() {
        let same = |name: &str, values: &[&str]| {
            let options = |name: &str, value: &str| {
                Options::default().parse(&[b"p", name.as_bytes(), value.as_bytes()]).unwrap()
            };
            for value in values {
                assert_eq!(options(name, value), options(name, values[0]), "{value}");
                assert_eq!(options(&name.to_uppercase(), value), options(name, values[0]));
            }
        };
        same("--stackSize", &["8388608", "8M", "8m", "8MB", " 8 MiB ", "8192k", "8M,"]);
        same("--stackSize", &["1572864", "1.5M"]);
        same("--takeoverAfter", &["2000", "2ms", "2 MS", "2000us", "2000\u{b5}s"]);
        same("--maxNumCores", &["4", " 4", "4,", "+4", "3.5", "4000m", "'4'"]);
        same("--pinWorkers", &["1", "TRUE", "Yes", "on "]);
        assert_eq!(parse("p --disableLoadEstimation=0").unwrap(), parse("p").unwrap());
    }

    #[test]
    fn a_near_miss_is_recognised() {
        for typed in ["--independent-threads", "-independentThreads", "--independentThread=1"] {
            assert_eq!(resembled_by(typed.as_bytes()), Some("--independentThreads"));
        }
        assert_eq!(resembled_by(b"--threads"), None);
    }

    #[test]
    fn an_error_names_the_option_and_the_value() {
        assert_eq!(
            parse("p --maxNumCores 1G").unwrap_err(),
            "invalid --maxNumCores = \"1G\": it must be a number of cores, such as 2, 1.5, 500m or all"
        );
        assert!(parse("p --stackSize big").unwrap_err().contains("such as 512K"));
        assert!(parse("p --stackSize 184467440737095516157").unwrap_err().contains("such as 512K"));
        assert!(parse("p --stackSize -1").is_err() && parse("p --takeoverAfter soon").is_err());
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
            "--stackSize",
            "M",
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
