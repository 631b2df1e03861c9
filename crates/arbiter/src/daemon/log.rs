//! Structured logs on standard error.
//!
//! A client can cause log lines, and a full pipe must not block the event loop. So a separate
//! thread writes the lines, and they are dropped if it falls behind.

use std::io::{self, Write};
use std::sync::mpsc;
use std::time::Duration;

use tracing::Level;

const BACKLOG: usize = 4096;

enum Entry {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

/// Dropping this waits up to a second for the queued lines to be written.
pub(super) struct Log(mpsc::SyncSender<Entry>);

struct Writer(mpsc::SyncSender<Entry>);

pub(super) fn start(is_verbose: bool) -> Log {
    let (entries, queued) = mpsc::sync_channel(BACKLOG);
    std::thread::spawn(move || {
        for entry in queued {
            match entry {
                Entry::Line(line) => _ = io::stderr().write_all(&line),
                Entry::Flush(done) => _ = done.send(()),
            }
        }
    });
    let (level, sender) = (if is_verbose { Level::DEBUG } else { Level::INFO }, entries.clone());
    let format = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    let _ = format.with_writer(move || Writer(sender.clone())).try_init();
    Log(entries)
}

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(Entry::Line(line.to_vec()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, is_done) = mpsc::channel();
        let _ = self.0.try_send(Entry::Flush(done));
        let _ = is_done.recv_timeout(Duration::from_secs(1));
    }
}
