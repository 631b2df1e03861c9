//! Tells ThreadSanitizer what happens before what. A key is an address that stands for a lock or event.

use arachne::internal::RawThread;

use crate::weak::weak;

weak! {
    static ACQUIRE = __tsan_acquire(usize);
    static RELEASE = __tsan_release(usize);
}

#[inline(always)]
pub(crate) fn has_thread_sanitizer() -> bool {
    ACQUIRE.is_some()
}

/// What follows happens after all that came before each earlier [`release`] of `key`.
#[inline(always)]
pub(crate) fn acquire(key: usize) {
    if let Some(acquire) = ACQUIRE {
        // SAFETY: F5.
        unsafe { acquire(key) };
    }
}

#[inline(always)]
pub(crate) fn release(key: usize) {
    if let Some(release) = RELEASE {
        // SAFETY: F5.
        unsafe { release(key) };
    }
}

/// Something that happens to a thread.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    Start,
    End,
    Signal,
}

impl Event {
    /// The key, which is a word of the thread's context.
    #[inline(always)]
    pub(crate) fn of(self, thread: RawThread) -> usize {
        thread.into_parts().0.addr().get() + 8 * self as usize
    }
}
