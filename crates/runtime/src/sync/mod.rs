//! Locks and channels that work between any mix of threads, tasks, plain OS threads and runtimes.
//!
//! A blocking method has the plain name, and its async form adds `_async`. The blocking form panics
//! inside a task, whether or not it would wait. No lock is poisoned, no waiter starves, and
//! dropping a waiting future loses no permit, message or notification.
//!
//! An unlock, a notify, a `try_` call, an unbounded send and a drop never switch threads. Calls
//! that may wait also yield now and then even when they are ready, so that a loop whose lock or
//! channel is always ready still lets other work on its worker run.
//!
//! ```
//! use arachne::sync::Mutex;
//!
//! static TOTAL: Mutex<u32> = Mutex::new(0);
//!
//! arachne::run(|| {
//!     let thread = arachne::spawn(|| *TOTAL.lock() += 1);
//!     let task = arachne::task::spawn(async { *TOTAL.lock_async().await += 2 });
//!     thread.join().unwrap();
//!     arachne::wait(task).unwrap();
//! });
//! assert_eq!(*TOTAL.lock(), 3);
//! ```

// Rule L1. A lock's value is reached only through a guard, and a guard exists only while its owner
// holds the lock. A guard that can write holds the lock exclusively.

/// Declares a `const fn`, except under loom, whose types have no `const` constructors.
macro_rules! const_unless_modelled {
    ($(#[$attribute:meta])* $visibility:vis fn $($rest:tt)*) => {
        #[cfg(not(all(test, loom)))]
        $(#[$attribute])* $visibility const fn $($rest)*
        #[cfg(all(test, loom))]
        $(#[$attribute])* $visibility fn $($rest)*
    };
}

mod barrier;
pub mod channel;
mod condvar;
#[cfg(all(test, loom))]
mod models;
mod mutex;
mod once;
mod owned;
mod raw_mutex;
mod rwlock;
mod semaphore;
mod spin;
pub(crate) mod wait_queue;
mod waiter_slot;

pub use barrier::{Barrier, BarrierWaitResult};
pub use condvar::{Condvar, WaitTimeoutResult};
pub use mutex::{Mutex, MutexGuard};
pub use once::OnceCell;
pub use owned::{
    OwnedMutexGuard, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, OwnedSemaphorePermit,
};
pub use rwlock::{RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use semaphore::{Semaphore, SemaphorePermit};
pub use spin::{SpinLock, SpinLockGuard};
