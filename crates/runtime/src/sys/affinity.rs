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

    /// Starts a kernel thread on these CPUs. A plain spawn would inherit the caller's affinity,
    /// which for a worker is a single core.
    fn spawn<T: Send + 'static>(
        self,
        builder: thread::Builder,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<thread::JoinHandle<T>> {
        // The parent sets the mask, because the child starts on the parent's busy CPU and might
        // wait long before it could set its own. The child blocks until the mask is set, so that it
        // cannot exit before the call that names it.
        let (placed, wait_until_placed) = std::sync::mpsc::sync_channel::<()>(0);
        let handle = builder.spawn(move || {
            let _ = wait_until_placed.recv();
            main()
        })?;
        let set = (&raw const self.0).cast::<libc::cpu_set_t>();
        // A failure is ignored: it means that the cpuset no longer has these CPUs, so the child can
        // only keep the mask that it inherited.
        // SAFETY: K1; `CpuSet` is a transparent `cpu_set_t`, and the thread is alive.
        unsafe {
            libc::pthread_setaffinity_np(handle.as_pthread_t() as _, size_of::<CpuSet>(), set)
        };
        drop(placed);
        Ok(handle)
    }
}

/// The CPUs on which a runtime's kernel threads run when they hold no core.
pub(crate) struct SharedCpus {
    /// The process's CPUs, as they were before anything was pinned.
    pub(crate) process: CpuMask,
    /// A thread that is never pinned, whose affinity new threads copy. An isolating arbiter keeps
    /// that thread off the granted cores, so its mask is more up to date than `process`.
    reference_thread: Mutex<Option<Tid>>,
}

impl SharedCpus {
    pub(crate) fn new(process: CpuMask) -> SharedCpus {
        SharedCpus { process, reference_thread: Mutex::new(None) }
    }

    /// Runs `body` with the caller as the reference thread: until `body` returns,
    /// [`spawn`](Self::spawn) gives each new thread the affinity that the caller then has.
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

/// Whether any CPU has a hyperthread sibling. If the kernel does not say, the answer is yes.
pub(crate) fn has_hypertwins() -> bool {
    fs::read_to_string("/sys/devices/system/cpu/smt/active").map_or(true, |text| text.trim() != "0")
}
