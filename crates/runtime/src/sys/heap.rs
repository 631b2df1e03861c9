//! Getting freed heap memory back to the kernel.
//!
//! glibc keeps freed memory unless it is at the top of a heap. Asking for it back locks each heap in
//! turn, so that is done only after the runtime has freed a lot.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const WORTH_A_TRIM: usize = 4 << 20;
/// A buffer is never shrunk below this many elements.
const SMALL_BUFFER: usize = 1024;

/// The bytes that the runtime has freed since the last trim, because a burst no longer needs them.
static FREED: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn note_freed(bytes: usize) {
    FREED.fetch_add(bytes, Relaxed);
}

pub(crate) fn freed() -> usize {
    FREED.load(Relaxed)
}

pub(crate) fn needs_trim() -> bool {
    freed() >= WORTH_A_TRIM
}

pub(crate) fn trim() {
    FREED.store(0, Relaxed);
    // Naming a C function in a report may have loaded tens of megabytes of symbols.
    #[cfg(feature = "backtrace")]
    backtrace::clear_symbol_cache();
    // SAFETY: K1; it takes no pointers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// A growable buffer that a burst may have left far larger than its contents.
pub(crate) trait Shrink {
    /// Frees the spare room, if the buffer is large and at most a quarter full.
    fn shrink(&mut self);
}

impl<T> Shrink for Vec<T> {
    #[inline]
    fn shrink(&mut self) {
        if let Some(capacity) = smaller_capacity::<T>(self.len(), self.capacity()) {
            self.shrink_to(capacity);
        }
    }
}

impl<T> Shrink for VecDeque<T> {
    #[inline]
    fn shrink(&mut self) {
        if let Some(capacity) = smaller_capacity::<T>(self.len(), self.capacity()) {
            self.shrink_to(capacity);
        }
    }
}

#[inline]
fn smaller_capacity<T>(len: usize, capacity: usize) -> Option<usize> {
    let wanted = (2 * len).max(SMALL_BUFFER);
    (capacity >= 2 * wanted).then(|| {
        note_freed((capacity - wanted) * size_of::<T>());
        wanted
    })
}
