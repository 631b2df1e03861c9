//! Threads that change their credentials or namespaces, which Linux keeps for each kernel thread.
//!
//! Such a thread must not leave them on a worker. So an independent one first moves to a
//! [carrier](crate::sys::carrier) of its own, which ends with it.

use std::io;
use std::sync::Arc;

use crate::Handle;
use crate::context::current;
use crate::ops::ambient;
use crate::sched::Scheduler;
use crate::stack::{self, OverflowWatch};
use crate::sys::carrier::Carrier;
use crate::sys::{donor, threads};

/// A kernel thread that has some caller's credentials and namespaces, for a thread that is to inherit them.
pub struct Credentials(Carrier);

impl Credentials {
    /// Whether the caller's may differ from the workers'.
    #[inline]
    pub fn are_callers_own() -> bool {
        threads::has_own_credentials()
    }

    /// Call it before a system call that changes them. It may switch threads, but never unwinds. For a light
    /// thread it does nothing.
    ///
    /// # Errors
    /// If the kernel refuses a thread. The change must then not be made.
    pub fn prepare_to_change(handle: &Handle) -> io::Result<()> {
        let is_independent = donor::is_borrower() && !current::get().is_task();
        if Credentials::are_callers_own() || (!is_independent && ambient::runner_number().is_some())
        {
            return Ok(());
        }
        handle.scheduler.settings.threads.keep_credentials()?;
        if is_independent && stack::attach_carrier(|| start_carrier(&handle.scheduler))? {
            current::yield_fiber();
        }
        threads::note_own_credentials();
        Ok(())
    }

    /// # Errors
    /// If the kernel refuses a thread, or with `ENOTSUP`, if no thread pointer can be lent in this process.
    pub fn of_caller(handle: &Handle) -> io::Result<Credentials> {
        let Scheduler { donors, settings, .. } = &*handle.scheduler;
        donors.provide(settings.stack_sizes.independent).map_err(|_| nix::errno::Errno::EAGAIN)?;
        if !donors.lends() {
            return Err(io::Error::from_raw_os_error(libc::ENOTSUP));
        }
        start_carrier(&handle.scheduler).map(Credentials)
    }

    /// Makes them those of the caller, which is a new independent thread.
    pub fn adopt(self) {
        let _ = stack::attach_carrier(|| Ok::<_, ()>(self.0));
        current::yield_fiber();
        threads::note_own_credentials();
    }
}

fn start_carrier(scheduler: &Scheduler) -> io::Result<Carrier> {
    let ((carrier, serve), stacks) = (Carrier::new(), Arc::clone(&scheduler.stacks));
    let builder = std::thread::Builder::new().name("arachne-carrier".to_owned());
    let main = move || {
        let _watch = OverflowWatch::start(&stacks);
        serve();
    };
    scheduler.settings.threads.spawn_from_caller(builder, main)?;
    Ok(carrier)
}
