//! Making a fiber with its donor, and taking the two apart again. Only a pool's supplier does either.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, mem};

use super::{DonorPool, Shortage};
use crate::stack::fiber::Fiber;
use crate::stack::slab::Stack;
use crate::stack::{OverflowWatch, StackPool, StackSize};
use crate::sys::carrier::Carrier;
use crate::sys::clock::{self, NEVER, Nanos};
use crate::sys::donor::{self, Donor, Job, Role, threadless};
use crate::sys::fork::PerProcess;
use crate::sys::threads::ThreadFactory;
use crate::sys::{heap, threads};

/// Threadless donors lean on how glibc behaves, so this many in a process keep their kernel threads. Most
/// programs have no more.
const MOST_LIVE: usize = 1000;
/// Live donors take at most this part of the limit on processes, as 1 in so many. Spares need the rest.
const SHARE_OF_LIMIT: usize = 8;
/// About what glibc's heap holds for each pthread.
const HEAP_BYTES: usize = 1024;

static LIVE: PerProcess<AtomicUsize> = PerProcess::new();

pub(super) struct Maker {
    threads: Arc<ThreadFactory>,
    stacks: Arc<StackPool>,
    uses_slow_path: bool,
    /// Whether workers borrow the donors' pointers. Otherwise each donor is its own carrier.
    lends: bool,
    most_live: usize,
}

impl Maker {
    /// The caller has every signal blocked.
    pub(super) fn new(pool: &DonorPool) -> Maker {
        static LOGGED: std::sync::Once = std::sync::Once::new();
        let support = donor::support();
        let is_forced = env::var_os("ARACHNE_OS_THREADS").is_some_and(|it| is_on(&it));
        let obstacle = support.obstacle.or(is_forced.then_some("ARACHNE_OS_THREADS is set"));
        if let Some(obstacle) = obstacle {
            LOGGED.call_once(|| {
                tracing::warn!(
                    "each independent thread runs on an OS thread of its own, which is slower, because \
                     {obstacle}"
                );
            });
        }
        Maker {
            threads: Arc::clone(&pool.threads),
            stacks: StackPool::with_headroom(pool.guard, support.headroom),
            uses_slow_path: pool.uses_slow_path,
            lends: *pool.lends.get_or_init(|| obstacle.is_none()),
            most_live: MOST_LIVE.min(threads::process_limit() / SHARE_OF_LIMIT).max(1),
        }
    }

    /// Makes from one to `count` fibers.
    pub(super) fn make(&self, size: StackSize, count: usize) -> Result<Vec<Fiber>, Shortage> {
        let live = LIVE.get_or_init(AtomicUsize::default);
        let room = self.most_live.saturating_sub(live.load(Relaxed));
        let plan = match room {
            0 if self.lends => {
                // SAFETY: T1; lending has no obstacle, and the supplier has every signal blocked.
                unsafe { threadless::plan() }.map_err(|it| Shortage::of_threads(&it))?
            }
            _ => None,
        };
        // Each has a kernel thread until the whole batch has started.
        let count = count.min(if room > 0 { room } else { self.most_live });
        let mut started = Vec::new();
        while started.len() < count {
            match self.start(size, plan) {
                Ok(donor) => started.push(donor),
                Err(shortage) if started.is_empty() => return Err(shortage),
                Err(_) => break,
            }
        }
        match plan {
            Some(plan) => plan.end_threads(started.iter().map(|(donor, ..)| donor)),
            None => _ = live.fetch_add(started.len(), Relaxed),
        }
        let fiber =
            |(donor, stack, carrier)| Fiber::with_donor(stack, donor, carrier, self.uses_slow_path);
        Ok(started.into_iter().map(fiber).collect())
    }

    fn start(
        &self,
        size: StackSize,
        plan: Option<&'static threadless::Plan>,
    ) -> Result<(Donor, Stack, Option<Carrier>), Shortage> {
        let stack = self.stacks.take(size).map_err(|_| Shortage::Stacks)?;
        let (role, carrier) = if self.lends {
            (plan.map_or(Role::Live, Role::Threadless), None)
        } else {
            let signal_stack = self.stacks.take(StackSize::SIGNAL).map_err(|_| Shortage::Stacks)?;
            let ((carrier, serve), threads) = (Carrier::new(), Arc::clone(&self.threads));
            let serve = move || {
                let _watch = OverflowWatch::on(signal_stack);
                threads.adopt_caller();
                serve();
            };
            (Role::Carrier(Box::new(serve)), Some(carrier))
        };
        let job = Job { prepare: self.threads.start_hooks(), role };
        // SAFETY: S1; the stack has the headroom, and stays with the donor until `Retiring::join`.
        match unsafe { Donor::start(stack.usable(), job) } {
            Ok(donor) => Ok((donor, stack, carrier)),
            Err(error) => Err(Shortage::of_threads(&error)),
        }
    }

    /// Gives the kernel the stacks of the donors that have been retired. Returns whether there were any.
    pub(super) fn free_stacks(&self) -> bool {
        self.stacks.needs_trim() && self.stacks.trim(NEVER, NEVER)
    }
}

fn is_on(switch: &std::ffi::OsStr) -> bool {
    let text = switch.to_string_lossy().trim().to_ascii_lowercase();
    !["", "0", "false", "no", "off"].contains(&&*text)
}

/// A donor that no job will use again.
pub(super) struct Retiring {
    donor: Donor,
    /// It is leaked unless the donor is joined.
    stack: mem::ManuallyDrop<Stack>,
    was_live: bool,
}

impl Retiring {
    pub(super) fn new(fiber: Fiber) -> Retiring {
        let (donor, stack) = fiber.into_donor();
        Retiring { was_live: donor.is_live(), donor, stack: mem::ManuallyDrop::new(stack) }
    }

    /// If the kernel refuses it a thread, the next [`join`](Self::join) fails.
    pub(super) fn release(&mut self) {
        // SAFETY: T4; its fiber was between jobs, and is gone.
        let _ = unsafe { self.donor.release() };
    }

    pub(super) fn join(self, deadline: Nanos) -> Result<(), Retiring> {
        let Retiring { donor, stack, was_live } = self;
        if let Err(donor) = donor.join(clock::until(deadline).unwrap_or_default()) {
            return Err(Retiring { donor, stack, was_live });
        }
        drop(mem::ManuallyDrop::into_inner(stack));
        LIVE.get_or_init(AtomicUsize::default).fetch_sub(was_live.into(), Relaxed);
        heap::note_freed(HEAP_BYTES);
        Ok(())
    }
}
