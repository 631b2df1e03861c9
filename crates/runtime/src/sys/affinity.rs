//! Which CPUs a kernel thread may run on.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Mutex;
use std::{fs, io, thread};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::atomics::lock;

/// A kernel thread of this process.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tid(Pid);

impl Tid {
    pub(crate) fn current() -> Tid {
        Tid(nix::unistd::gettid())
    }

    pub(crate) fn number(self) -> i32 {
        self.0.as_raw()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CpuMask(CpuSet);

impl CpuMask {
    pub(crate) fn of_current_thread() -> io::Result<CpuMask> {
        Ok(CpuMask(sched_getaffinity(Pid::from_raw(0))?))
    }

    pub(crate) fn of(cpus: impl IntoIterator<Item = usize>) -> io::Result<CpuMask> {
        let mut set = CpuSet::new();
        cpus.into_iter().try_for_each(|cpu| set.set(cpu))?;
        Ok(CpuMask(set))
    }

    pub(crate) fn cpus(&self) -> Vec<usize> {
        (0..CpuSet::count()).filter(|&cpu| self.0.is_set(cpu) == Ok(true)).collect()
    }

    pub(crate) fn apply_to(&self, thread: Tid) -> io::Result<()> {
        Ok(sched_setaffinity(thread.0, &self.0)?)
    }

    /// Starts a kernel thread on these CPUs. A plain spawn would inherit the caller's pin.
    fn spawn<T: Send + 'static>(
        self,
        builder: thread::Builder,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<thread::JoinHandle<T>> {
        // The parent sets the mask, because the child might wait long for a turn on a busy CPU
        // to do it. The child holds still until then, so that it outlives the call.
        let (placed, wait_until_placed) = std::sync::mpsc::sync_channel::<()>(0);
        let handle = builder.spawn(move || {
            let _ = wait_until_placed.recv();
            main()
        })?;
        let set = (&raw const self.0).cast::<libc::cpu_set_t>();
        // SAFETY: K1; `CpuSet` is a transparent `cpu_set_t`, and the thread is alive. A failure
        // means that the cpuset no longer has these CPUs, and the inherited mask is all there is.
        unsafe {
            libc::pthread_setaffinity_np(handle.as_pthread_t() as _, size_of::<CpuSet>(), set)
        };
        drop(placed);
        Ok(handle)
    }
}

/// Where a runtime's threads run when they have no core.
pub(crate) struct SharedCpus {
    /// The process's CPUs, as they were before anything was pinned.
    pub(crate) process: CpuMask,
    /// A thread that is never pinned. An isolating arbiter keeps it off the granted cores.
    reference_thread: Mutex<Option<Tid>>,
}

impl SharedCpus {
    pub(crate) fn new(process: CpuMask) -> SharedCpus {
        SharedCpus { process, reference_thread: Mutex::new(None) }
    }

    /// New threads get the calling thread's CPUs for as long as `body` runs.
    pub(crate) fn serve_as_model(&self, body: impl FnOnce()) {
        *lock(&self.reference_thread) = Some(Tid::current());
        body();
        *lock(&self.reference_thread) = None;
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        builder: thread::Builder,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<thread::JoinHandle<T>> {
        let current = lock(&self.reference_thread).and_then(|tid| sched_getaffinity(tid.0).ok());
        current.map_or(self.process, CpuMask).spawn(builder, main)
    }
}

/// Whether some CPUs share a physical core. A kernel that does not say is assumed to have them.
pub(crate) fn has_hypertwins() -> bool {
    fs::read_to_string("/sys/devices/system/cpu/smt/active").map_or(true, |text| text.trim() != "0")
}
