//! A list of every thread and task.

use std::fmt;
use std::panic::Location;

use arachne_policy::CoreId;

use crate::ThreadId;
use crate::context::{self, ContextSnapshot, Kind, Site, State};
use crate::sched::Layout;

/// Lists the threads, tasks and blocking jobs of every runtime in the process.
///
/// Any thread may call this, though not from a signal handler. It needs no help from the workers
/// and stops none of them, so it works when they are stuck. The entries are read one at a time, and
/// so may describe slightly different moments.
///
/// ```
/// let dump = arachne::run(arachne::inspect::dump);
/// // thread 0x5581c0 running on worker 0, core 1; spawned at src/main.rs:1:12
/// assert!(dump.to_string().contains("running on worker"));
/// ```
pub fn dump() -> Dump {
    sorted(context::snapshot_all())
}

/// The work that is blocked on one runtime's workers.
pub(crate) fn dump_of(layout: &Layout) -> Dump {
    sorted(context::snapshot_parked(|worker| layout.assignment(worker).is_some()))
}

fn sorted(mut all: Vec<ContextSnapshot>) -> Dump {
    all.sort_by_key(|seen| {
        (seen.state != State::Running, seen.state != State::Runnable, seen.site.order())
    });
    Dump(all.into_iter().map(Entry).collect())
}

/// The result of [`dump`]. It is displayed as one line for each entry.
#[derive(Clone, Debug)]
pub struct Dump(Vec<Entry>);

impl Dump {
    /// The entries: first running work, then runnable work, and then the rest. Each group is sorted
    /// by spawn site.
    pub fn entries(&self) -> &[Entry] {
        &self.0
    }
}

impl fmt::Display for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Write one string, because standard error is unbuffered and makes a system call for each
        // write.
        f.write_str(&self.0.iter().map(|entry| format!("{entry}\n")).collect::<String>())
    }
}

/// One thread, task or blocking job.
#[derive(Clone, Debug)]
pub struct Entry(pub(crate) ContextSnapshot);

impl Entry {
    /// Its identity, as [`Thread::id`](crate::Thread::id) gives it.
    pub fn id(&self) -> ThreadId {
        ThreadId::of(self.0.id)
    }

    /// Whether it is a thread, a task or a blocking job.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The name given to [`Builder::name`](crate::Builder::name).
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref().map(String::as_str)
    }

    /// What it is doing, or waiting for.
    pub fn state(&self) -> State {
        self.0.state
    }

    /// The index in [`Metrics::workers`](crate::Metrics::workers) of the worker that is running it,
    /// or else of the worker on which it last blocked.
    pub fn worker(&self) -> Option<usize> {
        self.0.place.map(|(worker, _)| worker)
    }

    /// The core that its [`worker`](Self::worker) holds, if any.
    pub fn core(&self) -> Option<CoreId> {
        self.0.place?.1
    }

    /// The `tracing` span that a thread is waiting in. Of one that is not waiting, it is the span that it inherited, or that a
    /// blocking HTTP handler is given. Only the subscriber knows a span's fields, so to see them, log the entry with this as its `parent`.
    pub fn span(&self) -> Option<&tracing::Span> {
        self.0.span.as_ref()
    }

    /// Who locked the [`Mutex`](crate::sync::Mutex) that it waits for, or locked the [`RwLock`](crate::sync::RwLock) for writing.
    pub fn lock_holder(&self) -> Option<ThreadId> {
        self.0.holder.map(ThreadId::of)
    }

    /// The call that spawned it, unless that was made from C.
    pub fn spawned_at(&self) -> Option<&'static Location<'static>> {
        match self.0.site {
            Site::Source(location) => Some(location),
            Site::Routine(_) => None,
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:p} ", self.0.kind.word(), self.0.id.context)?;
        self.name().iter().try_for_each(|name| write!(f, "{name:?} "))?;
        f.write_str(match self.0.state {
            State::Running => "running",
            State::Runnable => "runnable",
            State::Blocked(_) => "blocked",
            State::Abandoned => "abandoned",
        })?;
        match self.0.place {
            Some((worker, Some(core))) => write!(f, " on worker {worker}, core {}", core.number())?,
            Some((worker, None)) => write!(f, " on worker {worker}, no core")?,
            None => {}
        }
        if let State::Blocked(wait) = self.0.state {
            write!(f, "; waits for {wait}")?;
        }
        self.0.holder.iter().try_for_each(|holder| write!(f, "; held by {:p}", holder.context))?;
        if let Some((metadata, id)) = self.span().and_then(|it| it.metadata().zip(it.id())) {
            write!(f, "; in span {:?} {:#x}", metadata.name(), id.into_u64())?;
        }
        if matches!(self.0.kind, Kind::Callback | Kind::TokioTask) {
            return Ok(());
        }
        let verb = if self.spawned_at().is_some() { "spawned at" } else { "runs" };
        write!(f, "; {verb} {}", self.0.site)
    }
}

impl Kind {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Kind::Thread => "thread",
            Kind::Task => "task",
            Kind::BlockingJob => "blocking job",
            Kind::Callback => "waker, destructor or policy",
            Kind::TokioTask => "tokio task",
        }
    }
}

impl Site {
    fn order(self) -> (&'static str, usize) {
        match self {
            Site::Source(location) => (location.file(), location.line() as usize),
            Site::Routine(address) => ("", address),
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Site::Source(location) => location.fmt(f),
            #[cfg(feature = "backtrace")]
            Site::Routine(address) => f.write_str(&super::backtrace::describe_function(address)),
            #[cfg(not(feature = "backtrace"))]
            Site::Routine(address) => write!(f, "{address:#x}"),
        }
    }
}
