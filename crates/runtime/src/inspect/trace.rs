//! A timeline of turns and cores, in the Trace Event format.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::io::{self, BufWriter, Write};
use std::process;
use std::sync::Arc;

use arachne_policy::CoreId;

use crate::context::ContextSnapshot;
use crate::sched::{Events, Recorder, Scheduler};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, Nanos};

/// A recording of what each worker ran, and of which cores it held. It begins with
/// [`Handle::trace`](crate::Handle::trace), and ends when the last `Trace` of the runtime is
/// dropped.
///
/// It keeps only the latest 131,072 turns of each worker, so it can be left on, and written out
/// after something has gone wrong. A turn is one run of a thread, or one poll of a task.
///
/// ```
/// let runtime = arachne::Runtime::new()?;
/// let trace = runtime.handle().trace();
/// runtime.run(arachne::yield_now);
/// trace.write_to(tempfile::tempfile()?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping it ends the recording"]
pub struct Trace {
    scheduler: Arc<Scheduler>,
    /// Always `Some` until `drop` hands it back to the scheduler.
    recorder: Option<Arc<Recorder>>,
}

impl Trace {
    pub(crate) fn start(scheduler: &Arc<Scheduler>) -> Trace {
        Trace { recorder: Some(scheduler.start_recording()), scheduler: Arc::clone(scheduler) }
    }

    /// Writes what has been recorded so far, as JSON that Perfetto and `chrome://tracing` open.
    ///
    /// # Errors
    /// If writing to `out` fails.
    pub fn write_to(&self, out: impl Write) -> io::Result<()> {
        let recorder = self.recorder.as_ref().expect("it has not been dropped");
        let workers = lock(&recorder.turns).clone();
        let turns: Vec<_> = workers.iter().map(|turns| lock(&turns.0).clone()).collect();
        let cores = lock(&recorder.cores).clone();
        let mut timeline = Timeline { out: BufWriter::new(out), end: clock::now() };

        let pid = process::id();
        write!(
            timeline.out,
            r#"{{"displayTimeUnit":"ns","traceEvents":[{{"ph":"M","pid":{pid},"name":"process_name","args":{{"name":"Arachne"}}}}"#
        )?;
        timeline.cores(&cores)?;
        turns.iter().enumerate().try_for_each(|(worker, turns)| timeline.turns(worker, turns))?;
        let long_turns = lock(&recorder.long_turns).clone();
        for (time, (ending, worker, site)) in long_turns {
            let args = format!(r#""args":{{"spawned":{}}}"#, Quoted(&site.to_string()));
            let fields =
                format!(r#""ph":"i","s":"t","ts":{},"name":"{ending}",{args}"#, Micros(time));
            timeline.event(Row::Turns(worker), fields)?;
        }
        timeline.out.write_all(b"\n]}\n")?;
        timeline.out.flush()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        if let Some(it) = self.recorder.take() {
            self.scheduler.leave_recording(it);
        }
    }
}

debug_as!(Trace);

struct Timeline<W: Write> {
    out: BufWriter<W>,
    end: Nanos,
}

/// A row of the timeline: a worker's turns, or the cores that it held. Rows are written as thread
/// ids that count from 1, because Perfetto treats 0 as the kernel's idle task.
#[derive(Clone, Copy)]
enum Row {
    Turns(usize),
    Core(usize),
}

impl<W: Write> Timeline<W> {
    fn turns(&mut self, worker: usize, turns: &Events<Option<ContextSnapshot>>) -> io::Result<()> {
        let mut sites = HashMap::new();
        let ends = turns.iter().skip(1).map(|&(time, _)| time).chain([self.end]);
        for ((start, turn), end) in turns.iter().zip(ends) {
            let Some(ContextSnapshot { id, kind, site, name, .. }) = turn else { continue };
            let site = sites.entry(*site).or_insert_with(|| site.to_string());
            let (name, site) = (Quoted(name.as_deref().unwrap_or(site)), Quoted(site));
            let (kind, span) = (kind.word(), Span(*start, end));
            let args = format_args!(r#""args":{{"id":"{id:?}","spawned":{site}}}"#).to_string();
            self.event(
                Row::Turns(worker),
                format_args!(r#"{span},"cat":"{kind}","name":{name},{args}"#),
            )?;
        }
        Ok(())
    }

    fn cores(&mut self, layouts: &Events<Vec<Option<CoreId>>>) -> io::Result<()> {
        for (time, cores) in layouts {
            let (time, held) = (Micros(*time), cores.iter().flatten().count());
            let fields = format!(r#""ph":"C","ts":{time},"name":"cores","args":{{"held":{held}}}"#);
            self.event(Row::Core(0), fields)?;
        }
        for worker in 0..layouts.back().map_or(0, |(_, cores)| cores.len()) {
            // The name ends in "row" because Perfetto appends the row's number to it.
            for (row, subject) in [(Row::Turns(worker), "turns"), (Row::Core(worker), "core")] {
                let args = format!(r#""args":{{"name":"worker {worker} {subject}, row"}}"#);
                self.event(row, format_args!(r#""ph":"M","name":"thread_name",{args}"#))?;
            }
            let core_in =
                |(time, cores): &(Nanos, Vec<_>)| (*time, cores.get(worker).copied().flatten());
            let mut changes: Vec<_> = layouts.iter().map(core_in).collect();
            changes.dedup_by_key(|&mut (_, core)| core);
            changes.push((self.end, None));
            for pair in changes.windows(2) {
                let &[(start, Some(core)), (end, _)] = pair else { continue };
                let (span, core) = (Span(start, end), CoreId::number(core));
                self.event(
                    Row::Core(worker),
                    format_args!(r#"{span},"cat":"core","name":"core {core}""#),
                )?;
            }
        }
        Ok(())
    }

    fn event(&mut self, row: Row, fields: impl fmt::Display) -> io::Result<()> {
        let tid = match row {
            Row::Turns(worker) => 2 * worker + 1,
            Row::Core(worker) => 2 * worker + 2,
        };
        write!(self.out, ",\n{{\"pid\":{},\"tid\":{tid},{fields}}}", process::id())
    }
}

/// Formats a start and an end as the fields of a complete event.
struct Span(Nanos, Nanos);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#""ph":"X","ts":{},"dur":{}"#, Micros(self.0), Micros(self.1 - self.0))
    }
}

struct Micros(Nanos);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// Formats text as a JSON string.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for character in self.0.chars() {
            match character {
                '"' | '\\' | '\0'..' ' => write!(f, "\\u{:04x}", u32::from(character))?,
                plain => f.write_char(plain)?,
            }
        }
        f.write_char('"')
    }
}
