//! A thread's name, which a dump may read at any time (C6).

use std::ptr;
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;

use super::Context;
use crate::sys::atomics::{Locked, lock};

/// The locks for names. A context has no room for one of its own, so its address picks one of
/// these.
static LOCKS: [CachePadded<Mutex<()>>; 61] = [const { CachePadded::new(Mutex::new(())) }; 61];

impl Context {
    /// # Safety
    /// The context cannot become vacant during the call (C6).
    pub(super) unsafe fn name(&self) -> Option<Arc<String>> {
        // SAFETY: C6.
        self.cold.name.with(|name| unsafe { (*name).clone() })
    }

    /// Reads the name under its lock, for a caller that cannot keep the context from being reused.
    pub(super) fn name_from_outside(&self) -> Option<Arc<String>> {
        let _unchanging = self.lock_name();
        // SAFETY: C6; the lock is held.
        self.cold.name.with(|name| unsafe { (*name).clone() })
    }

    /// # Safety
    /// C2.
    #[inline(never)]
    pub(super) unsafe fn rename(&self, name: Option<Arc<String>>) {
        // SAFETY: C2; the caller is the only writer, so it may read without the lock.
        if name.is_some() || self.cold.name.with(|old| unsafe { (*old).is_some() }) {
            let _alone = self.lock_name();
            // SAFETY: C2 and C6.
            self.cold.name.with_mut(|slot| unsafe { *slot = name });
        }
    }

    fn lock_name(&self) -> Locked<'static, ()> {
        lock(&LOCKS[ptr::from_ref(self).addr() / size_of::<Context>() % LOCKS.len()])
    }
}
