//! Exports metrics as Prometheus text, and through `serde`. Both formats take their names from the
//! same tables.

use std::fmt::{self, Display};
use std::time::Duration;

use arachne_arbiter::internal::Family;

use super::{Histogram, Metrics, WorkerMetrics};
use crate::sched::TokioMetrics;
use Figure::{Counter, Gauge, Seconds};

struct Series<T> {
    name: &'static str,
    help: &'static str,
    read: Figure<T>,
}

/// The type of a series, and the function that reads its value.
enum Figure<T> {
    Gauge(fn(&T) -> u64),
    Counter(fn(&T) -> u64),
    /// A counter of time, which is exported in seconds.
    Seconds(fn(&T) -> Duration),
}

const fn series<T>(name: &'static str, help: &'static str, read: Figure<T>) -> Series<T> {
    Series { name, help, read }
}

#[rustfmt::skip]
const OF_RUNTIME: &[Series<Metrics>] = &[
    series("cores", "Cores held", Gauge(|it| it.cores() as u64)),
    series("has_arbiter", "1 if the cores come from the arbiter", Gauge(|it| it.has_arbiter().into())),
    series("blocking_threads", "OS threads in the blocking pool", Gauge(|it| it.blocking_threads() as u64)),
    series("cores_gained", "Times that a core was gained", Counter(Metrics::cores_gained)),
    series("cores_released", "Times that a core was given back", Counter(Metrics::cores_released)),
    series("spawned", "Threads and tasks spawned", Counter(Metrics::spawned)),
    series("finished", "Threads and tasks that have ended", Counter(Metrics::finished)),
    series("blocking_queue", "Jobs waiting for a thread of the blocking pool", Gauge(|it| it.blocking_queue() as u64)),
    series("http_connections", "Connections open on HTTP servers", Gauge(|it| it.http_connections() as u64)),
    series("expired_deadlines", "Times that a deadline unwound a thread", Counter(Metrics::expired_deadlines)),
    series("cancellations", "Times that a cancellation unwound a thread", Counter(Metrics::cancellations)),
    series("stalls", "Turns that outlasted stall_after", Counter(Metrics::stalls)),
    series("takeovers", "Times that a spare took over from a long turn", Counter(Metrics::takeovers)),
    series("preemptions", "Times that a thread was suspended in a long turn", Counter(Metrics::preemptions)),
    series("refusals", "Requests refused under overload", Counter(Metrics::refusals)),
];

#[rustfmt::skip]
const OF_WORKER: &[Series<WorkerMetrics>] = &[
    series("has_core", "1 if it holds a core", Gauge(|it| it.core.is_some().into())),
    series("waiting", "Threads and tasks waiting to run", Gauge(|it| it.waiting as u64)),
    series("core_seconds", "Time holding a core", Seconds(|it| it.core_time)),
    series("busy_seconds", "Time running work, other than background work", Seconds(|it| it.busy_time)),
    series("idle_seconds", "Time with nothing to run", Seconds(|it| it.idle_time)),
    series("runnable_seconds", "Busy time multiplied by the number runnable", Seconds(|it| it.runnable_time)),
    series("spawned", "Threads and tasks that it spawned", Counter(|it| it.spawned)),
    series("finished", "Threads and tasks that ended on it", Counter(|it| it.finished)),
    series("turns", "Starts, resumptions and polls", Counter(|it| it.turns)),
    series("overflows", "Hand-offs that found their lane full", Counter(|it| it.overflows)),
    series("stolen", "Threads and tasks taken from other workers", Counter(|it| it.stolen)),
    series("sleeps", "Sleeps in the kernel", Counter(|it| it.sleeps)),
];

#[rustfmt::skip]
const OF_TOKIO: &[Series<TokioMetrics>] = &[
    series("workers", "tokio's workers while no task is stuck", Gauge(|it| it.workers as u64)),
    series("spares_in_use", "Further workers that it has now", Gauge(|it| it.spares_in_use as u64)),
    series("busy_workers", "Workers that are running tasks", Gauge(|it| it.busy_workers as u64)),
    series("queued", "Tasks in its shared queue", Gauge(|it| it.queued as u64)),
    series("stalls", "Times that a worker was found stuck in a task", Counter(|it| it.stalls)),
];

impl Metrics {
    /// The figures in Prometheus's text format. Every name begins with `arachne_`.
    ///
    /// ```
    /// let page = arachne::Runtime::new()?.metrics().prometheus().to_string();
    /// assert!(page.contains("\narachne_spawned_total 0\n"));
    /// # Ok::<(), arachne::Error>(())
    /// ```
    pub fn prometheus(&self) -> impl Display + use<'_> {
        Page(self)
    }
}

struct Page<'a>(&'a Metrics);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        OF_RUNTIME.iter().try_for_each(|it| it.write(f, "arachne", None, &[self.0]))?;
        let workers = Vec::from_iter(self.0.workers());
        OF_WORKER
            .iter()
            .try_for_each(|it| it.write(f, "arachne_worker", Some("worker"), &workers))?;
        if let Some(tokio) = self.0.tokio() {
            OF_TOKIO.iter().try_for_each(|it| it.write(f, "arachne_tokio", None, &[tokio]))?;
        }
        write_delays(f, self.0.scheduling_delay())
    }
}

impl<T> Series<T> {
    /// `label` tells the `sources` apart, by their positions.
    fn write(
        &self,
        f: &mut fmt::Formatter<'_>,
        prefix: &str,
        label: Option<&str>,
        sources: &[&T],
    ) -> fmt::Result {
        let (suffix, kind) =
            if matches!(self.read, Gauge(_)) { ("", "gauge") } else { ("_total", "counter") };
        let mut family =
            Family::begin(f, format!("{prefix}_{}{suffix}", self.name), kind, self.help)?;
        sources.iter().enumerate().try_for_each(|(at, source)| {
            let label = label.map(|name| (name, &at as &dyn Display));
            match self.read {
                Gauge(read) | Counter(read) => family.sample("", label.as_slice(), read(source)),
                Seconds(read) => family.sample("", label.as_slice(), read(source).as_secs_f64()),
            }
        })
    }
}

fn write_delays(f: &mut fmt::Formatter<'_>, delays: &Histogram) -> fmt::Result {
    let (name, help) =
        ("arachne_scheduling_delay_seconds", "Samples of how long work waits on a busy worker");
    let (mut family, mut so_far) = (Family::begin(f, name.to_owned(), "histogram", help)?, 0);
    for (bound, count) in delays.buckets() {
        so_far += count;
        let bound: &dyn Display =
            if bound == Duration::MAX { &"+Inf" } else { &bound.as_secs_f64() };
        family.sample("_bucket", &[("le", bound)], so_far)?;
    }
    family.sample("_sum", &[], delays.sum().as_secs_f64())?;
    family.sample("_count", &[], so_far)
}

#[cfg(feature = "serde")]
mod serialize {
    use serde::ser::{Serialize, SerializeStruct, Serializer};

    use super::*;

    /// Starts a struct and serialises the figures in `table`. The caller must add `more` fields.
    fn figures<T, S: Serializer>(
        serializer: S,
        name: &'static str,
        table: &[Series<T>],
        source: &T,
        more: usize,
    ) -> Result<S::SerializeStruct, S::Error> {
        let mut fields = serializer.serialize_struct(name, table.len() + more)?;
        for Series { name, read, .. } in table {
            match read {
                Gauge(read) | Counter(read) => fields.serialize_field(name, &read(source))?,
                Seconds(read) => fields.serialize_field(name, &read(source).as_secs_f64())?,
            }
        }
        Ok(fields)
    }

    impl Serialize for Metrics {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut fields = figures(serializer, "Metrics", OF_RUNTIME, self, 3)?;
            fields.serialize_field("scheduling_delay", self.scheduling_delay())?;
            fields.serialize_field("workers", self.workers())?;
            fields.serialize_field("tokio", &self.tokio())?;
            fields.end()
        }
    }

    impl Serialize for TokioMetrics {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            figures(serializer, "TokioMetrics", OF_TOKIO, self, 0)?.end()
        }
    }

    impl Serialize for WorkerMetrics {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut fields = figures(serializer, "WorkerMetrics", OF_WORKER, self, 2)?;
            fields.serialize_field("core", &self.core.map(|core| core.number()))?;
            fields.serialize_field("scheduling_delay", &self.scheduling_delay)?;
            fields.end()
        }
    }

    /// Each bucket is a pair: its upper bound in seconds (`None` for the last), and its count,
    /// which is not cumulative.
    impl Serialize for Histogram {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let seconds = |bound: Duration| (bound != Duration::MAX).then_some(bound.as_secs_f64());
            let buckets: Vec<_> = self.buckets().map(|(bound, n)| (seconds(bound), n)).collect();
            let mut fields = serializer.serialize_struct("Histogram", 3)?;
            fields.serialize_field("count", &self.count())?;
            fields.serialize_field("sum_seconds", &self.sum().as_secs_f64())?;
            fields.serialize_field("buckets", &buckets)?;
            fields.end()
        }
    }
}
