//! Which CPUs a kernel thread may run on.

use std::{fs, io};

use arachne_arbiter::internal::may_schedule;
use nix::errno::Errno;

/// The most CPUs that Linux can be built for. The kernel refuses to report a mask into a buffer
/// that is smaller than its own, however few CPUs are present.
const MAX_CPUS: usize = 8192;

/// A kernel thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tid(pub(crate) i32);

impl Tid {
    pub(crate) fn current() -> Tid {
        Tid(nix::unistd::gettid().as_raw())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct CpuMask([u64; MAX_CPUS / 64]);

impl CpuMask {
    pub(crate) fn of_thread(Tid(thread): Tid) -> io::Result<CpuMask> {
        let mut mask = CpuMask::of([]);
        // SAFETY: K1.
        Errno::result(unsafe {
            libc::sched_getaffinity(thread, size_of::<CpuMask>(), (&raw mut mask).cast())
        })?;
        Ok(mask)
    }

    /// Numbers that no CPU can have are ignored.
    pub(crate) fn of(cpus: impl IntoIterator<Item = usize>) -> CpuMask {
        let mut words = [0; MAX_CPUS / 64];
        cpus.into_iter()
            .filter(|&cpu| cpu < MAX_CPUS)
            .for_each(|cpu| words[cpu / 64] |= 1 << (cpu % 64));
        CpuMask(words)
    }

    pub(crate) fn cpus(&self) -> Vec<usize> {
        let words = self.0.iter().enumerate().filter(|&(_, &word)| word != 0);
        let bits_of = |(at, &word): (usize, &u64)| {
            (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| at * 64 + bit)
        };
        words.flat_map(bits_of).collect()
    }

    /// Makes no change to a thread that has this mask already, nor one that a seccomp filter forbids.
    pub(crate) fn apply_to(&self, thread: Tid) -> io::Result<()> {
        if CpuMask::of_thread(thread)? != *self {
            may_schedule().then_some(()).ok_or(Errno::EPERM)?;
            // SAFETY: K1.
            Errno::result(unsafe {
                libc::sched_setaffinity(thread.0, size_of::<CpuMask>(), (&raw const *self).cast())
            })?;
        }
        Ok(())
    }

    /// As [`apply_to`](Self::apply_to), for a thread that cannot have exited.
    pub(super) fn apply_to_pthread(&self, thread: libc::pthread_t) {
        // A failure means that the cpuset no longer has these CPUs, so the thread can only keep the
        // mask that it inherited.
        if may_schedule() {
            // SAFETY: K1; the caller keeps the thread alive.
            unsafe {
                libc::pthread_setaffinity_np(
                    thread,
                    size_of::<CpuMask>(),
                    (&raw const *self).cast(),
                )
            };
        }
    }
}

/// Whether any CPU has a hyperthread sibling. If the kernel does not say, the answer is yes.
pub(crate) fn has_hypertwins() -> bool {
    fs::read_to_string("/sys/devices/system/cpu/smt/active").map_or(true, |text| text.trim() != "0")
}
