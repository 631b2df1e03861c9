//! Sends the runtime's warnings to a C stream.

use std::fmt::{self, Display, Write};
use std::sync::Mutex;

use libc::FILE;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::boundary::{Opaque, lock};

/// The `FILE` for warnings. `None` means standard error, and a null pointer discards them.
static STREAM: Mutex<Option<Opaque>> = Mutex::new(None);

/// Sends warnings, and the reasons for failures of arachne_init, to `stream`, which must stay open
/// until it is replaced. They go to the standard error by default, and nowhere if `stream` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_set_errorstream(stream: *mut FILE) {
    *lock(&STREAM) = Some(Opaque(stream.cast()));
}

pub(crate) fn report(message: impl Display) {
    let line = format!("arachne: {message}\n");
    match *lock(&STREAM) {
        None => _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()),
        Some(Opaque(stream)) if stream.is_null() => {}
        // SAFETY: F1 and F2; the lock keeps the stream from being replaced during the write.
        Some(Opaque(stream)) => unsafe {
            libc::fwrite(line.as_ptr().cast(), 1, line.len(), stream.cast());
            libc::fflush(stream.cast());
        },
    }
}

pub(crate) fn lock_for_fork() -> impl Sized {
    lock(&STREAM)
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
