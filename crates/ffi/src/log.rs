//! Sends the runtime's warnings to a C stream.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::panic::Location;
use std::sync::atomic::AtomicPtr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use libc::FILE;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// A loop that ignores an error must not fill a disk.
const MOST_REPEATS: u32 = 100;

struct Log {
    /// `None` means standard error, and a null pointer discards the lines.
    stream: Option<AtomicPtr<FILE>>,
    repeats: BTreeMap<&'static Location<'static>, u32>,
}

fn log() -> MutexGuard<'static, Log> {
    static LOG: Mutex<Log> = Mutex::new(Log { stream: None, repeats: BTreeMap::new() });
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sends warnings, and the reasons for errors, to `stream`, which must stay open until it is replaced.
/// They go to the standard error by default, and nowhere if `stream` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_set_errorstream(stream: *mut FILE) {
    log().stream = Some(stream.into());
}

pub(crate) fn report(message: impl Display) {
    let line = format!("arachne: {message}\n");
    match log().stream.as_mut().map(|stream| *stream.get_mut()) {
        None => _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()),
        Some(stream) if stream.is_null() => {}
        // SAFETY: F1 and F2; the lock keeps the stream from being replaced during the write.
        Some(stream) => unsafe {
            libc::fwrite(line.as_ptr().cast(), 1, line.len(), stream);
            libc::fflush(stream);
        },
    }
}

/// As [`report`], for a mistake that a program may make again and again.
#[cold]
#[track_caller]
pub(crate) fn report_misuse(message: impl Display) {
    let site = Location::caller();
    let count = *log().repeats.entry(site).and_modify(|it| *it = it.saturating_add(1)).or_insert(1);
    match count {
        ..MOST_REPEATS => report(message),
        MOST_REPEATS => report(format_args!("{message} (repeats of this will not be logged)")),
        _ => {}
    }
}

pub(crate) fn lock_for_fork() -> impl Sized {
    log()
}

pub(crate) fn start() {
    // This fails only if a subscriber is set already, as after a failed `arachne_init`.
    let _ = tracing::subscriber::set_global_default(Warnings);
}

struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " ({name}: {value:?})"),
            };
        });
        report(line);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
