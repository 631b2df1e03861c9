//! Structured logs on standard error.

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// A client can cause log lines, and a full pipe must not block the event loop. So another thread writes them, and they
/// are dropped if it falls behind. Dropping the guard waits up to a second for it.
pub(super) fn start(is_verbose: bool) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(4096).finish(std::io::stderr());
    let level = if is_verbose { Level::DEBUG } else { Level::INFO };
    let _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(writer)
        .try_init();
    guard
}
