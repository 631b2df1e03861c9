//! What can go wrong in building a runtime or spawning on one.

use std::{fmt, io};

use arachne_policy::{Class, InvalidSetting};

/// Why a runtime could not be built, or a thread could not be spawned or finished.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// A setting or environment variable has an unusable value.
    InvalidSetting(InvalidSetting),
    /// The call was made outside any runtime.
    NoRuntime,
    /// The runtime has shut down. Joining a thread that shutdown cancelled also returns this error.
    ShutDown,
    /// The thread was [cancelled](crate::JoinHandle::cancel). It unwinds with this as the payload, so
    /// this is what its joiner gets.
    Cancelled,
    /// The policy does not know this class.
    UnknownClass(Class),
    /// The index given to `on_core` is not that of any core that the runtime holds.
    #[non_exhaustive]
    NoSuchCore {
        /// The index asked for.
        index: usize,
        /// The number of cores held at the time.
        held: usize,
    },
    /// The core with this index, which was given to `on_core`, is exclusive to a thread or closed
    /// to new work.
    CoreNotOpen(usize),
    /// A thread of this class needs a core to itself, and none is available.
    NoCoreAvailable(Class),
    /// Only a task, or a thread that can change workers, can enter a stage.
    NotMovable,
    /// No stack of the size that the thread needs can be mapped.
    StacksExhausted,
    /// The call needs a runtime, or a thread of one, that belongs to the process from which this one
    /// was forked.
    Forked,
    /// The arbiter is required, and could not be used.
    Arbiter(Box<dyn std::error::Error + Send + Sync>),
    /// The kernel refused something that the runtime needs.
    #[non_exhaustive]
    Os {
        /// What the runtime was trying to do.
        action: &'static str,
        /// What the kernel said.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn os(action: &'static str) -> impl FnOnce(io::Error) -> Error {
        move |source| Error::Os { action, source }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::InvalidSetting(invalid) => invalid.fmt(f),
            Error::NoRuntime => f.write_str(
                "this call needs an Arachne runtime, but was made outside one; make it inside \
                 `arachne::run` or `Runtime::block_on`, or through a `Handle`",
            ),
            Error::ShutDown => f.write_str("the Arachne runtime has shut down"),
            Error::Cancelled => f.write_str("the thread was cancelled"),
            Error::UnknownClass(class) => {
                write!(f, "invalid class = {class}: the runtime's policy does not know it")
            }
            Error::NoSuchCore { index, held } => write!(
                f,
                "invalid on_core = {index}: the runtime holds {held} core(s), counted from 0; \
                 min_cores keeps more"
            ),
            Error::CoreNotOpen(index) => {
                write!(
                    f,
                    "invalid on_core = {index}: that core is exclusive to a thread, or closed"
                )
            }
            Error::NoCoreAvailable(class) => write!(
                f,
                "no core can be had for a thread of class {class}: other such threads have all \
                 that max_cores and the machine allow"
            ),
            Error::NotMovable => f.write_str(
                "only a task, or a thread that is independent or movable, can enter a stage; others use \
                 `Stage::run`",
            ),
            Error::StacksExhausted => f.write_str(
                "no more thread stacks can be mapped; the limit is vm.max_map_count, the address \
                 space (ulimit -v) or vm.overcommit_memory, and a lower stack_size may help",
            ),
            Error::Forked => f.write_str(
                "this Arachne runtime belongs to the parent process, since a fork copies none of \
                 its threads; start a runtime after the fork",
            ),
            Error::Arbiter(cause) => write!(f, "the arbiter is required, but {cause}"),
            Error::Os { action, source } => {
                write!(f, "could not {action}: {source}")?;
                limit_behind(source).map_or(Ok(()), |limit| write!(f, "; the limit is {limit}"))
            }
        }
    }
}

/// The limits that the kernel reports with this error, whose own text does not name them.
fn limit_behind(error: &io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        libc::EAGAIN => Some("ulimit -u, the cgroup's pids.max, kernel.threads-max or ulimit -v"),
        libc::EMFILE => Some("ulimit -n"),
        libc::ENFILE => Some("fs.file-max"),
        libc::ENOMEM => Some("ulimit -v, vm.max_map_count or vm.overcommit_memory"),
        _ => None,
    }
}

impl std::error::Error for Error {}

impl From<InvalidSetting> for Error {
    fn from(invalid: InvalidSetting) -> Error {
        Error::InvalidSetting(invalid)
    }
}

/// Time ran out before the future or closure had finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elapsed(pub(crate) ());

impl fmt::Display for Elapsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the deadline has passed")
    }
}

impl std::error::Error for Elapsed {}

impl From<Elapsed> for io::Error {
    fn from(elapsed: Elapsed) -> io::Error {
        io::Error::new(io::ErrorKind::TimedOut, elapsed)
    }
}
