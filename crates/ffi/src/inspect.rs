//! Writing what the runtime is doing to a C stream.

use std::ffi::c_int;
use std::io::{self, Write};
use std::ptr::{self, NonNull};

use arachne::inspect::{Trace, dump};
use libc::FILE;

use crate::boundary::{Required, Result, no_result, or_else, status};
use crate::runtime;

/// A recording of which thread ran when, and on which core.
pub struct arachne_trace(Trace);

/// Writes a line for each thread: its name, state and core, its routine, and what it waits for. Any
/// thread may call it, though not a signal handler, and it works when every core is stuck.
///
/// Like the other calls that write to a stream, it flushes the stream, and sets errno to the
/// stream's error if that fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_dump(stream: *mut FILE) -> c_int {
    // SAFETY: F1.
    status(|| unsafe { Stream::new(stream) }?.finish_with(dump()))
}

/// Writes the metrics in Prometheus's text format, with a histogram of scheduling delay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_write_prometheus(stream: *mut FILE) -> c_int {
    status(|| {
        // SAFETY: F1.
        unsafe { Stream::new(stream) }?.finish_with(runtime::handle()?.metrics().prometheus())
    })
}

/// Starts recording a trace. Each worker keeps its latest 131,072 turns, a turn being one run of a
/// thread until it blocks, yields or ends.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_trace_start() -> *mut arachne_trace {
    or_else(ptr::null_mut(), || {
        Ok(Box::into_raw(Box::new(arachne_trace(runtime::handle()?.trace()))))
    })
}

/// Writes what has been recorded so far, as JSON that Perfetto opens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_trace_write(
    trace: Option<&arachne_trace>,
    stream: *mut FILE,
) -> c_int {
    // SAFETY: F1.
    status(|| Ok(trace.required("the trace")?.0.write_to(unsafe { Stream::new(stream) }?)?))
}

/// Ends the recording, and frees it. NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_trace_stop(trace: Option<Box<arachne_trace>>) {
    no_result(|| drop(trace));
}

struct Stream(NonNull<FILE>);

impl Stream {
    /// # Safety
    /// F1, for as long as the result lives.
    unsafe fn new(stream: *mut FILE) -> Result<Stream> {
        NonNull::new(stream).map(Stream).required("the stream")
    }

    /// Writes `text` and flushes. It makes one `fwrite`, so no other thread's output is
    /// interleaved.
    fn finish_with(mut self, text: impl ToString) -> Result<()> {
        Ok(self.write_all(text.to_string().as_bytes()).and_then(|()| self.flush())?)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: F1 and F2.
        match unsafe { libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), self.0.as_ptr()) } {
            0 if !bytes.is_empty() => Err(io::Error::last_os_error()),
            written => Ok(written),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        // SAFETY: F1 and F2.
        match unsafe { libc::fflush(self.0.as_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
