//! The settings of stall reports.

use std::ffi::c_int;
use std::sync::Mutex;
use std::time::Duration;

use arachne::RuntimeBuilder;

use crate::boundary::{lock, status};
use crate::runtime;

#[derive(Clone, Copy)]
struct Choice {
    after: Duration,
    takes_backtraces: bool,
}

static CHOICE: Mutex<Option<Choice>> = Mutex::new(None);

/// Sets when a stall is reported. A thread that runs for `nanoseconds` without blocking or yielding
/// is reported to the error stream, unless it is exclusive. 0 turns reports off. The default is a
/// second, or with --independentThreads, 0.
///
/// Unless `with_backtrace` is 0, the report includes the thread's stack. To take it, the library
/// sends SIGURG to the thread's kernel thread, so a call that the kernel does not restart, such as
/// a sleep, fails with EINTR.
///
/// Errors: EALREADY after arachne_init().
#[unsafe(no_mangle)]
pub extern "C" fn arachne_set_stall_report(nanoseconds: u64, with_backtrace: c_int) -> c_int {
    status(|| {
        let after =
            if nanoseconds == 0 { Duration::MAX } else { Duration::from_nanos(nanoseconds) };
        runtime::check_unstarted()?;
        *lock(&CHOICE) = Some(Choice { after, takes_backtraces: with_backtrace != 0 });
        Ok(())
    })
}

pub(crate) fn apply(builder: RuntimeBuilder) -> RuntimeBuilder {
    let Some(Choice { after, takes_backtraces }) = *lock(&CHOICE) else { return builder };
    builder.stall_after(after).stall_backtraces(takes_backtraces)
}

pub(crate) fn lock_for_fork() -> impl Sized {
    lock(&CHOICE)
}
