//! The area among a thread's thread-locals in which the kernel publishes that thread's CPU.
//!
//! The kernel knows one area for each kernel thread, so a donor's would be wrong for its borrower.
//! Once glibc's is unregistered, `sched_getcpu` and per-CPU allocators ask the kernel instead.

use std::ptr;

use crate::sys::arch;

const REGISTER: usize = 0;
const UNREGISTER: usize = 1;
const ORIGINAL_SIZE: usize = 32;

/// Unregisters the calling kernel thread's area, if that is glibc's among the thread-locals at `pointer`.
pub(super) fn unregister(pointer: usize) {
    if let Some((offset, size)) = arch::glibcs_rseq_area() {
        // SAFETY: K1; the kernel refuses any area but the one that this thread has registered.
        unsafe { rseq(pointer.wrapping_add_signed(offset), size.max(ORIGINAL_SIZE), UNREGISTER) };
    }
}

/// Whether the calling kernel thread has an area, although glibc registers none.
pub(super) fn is_foreign() -> bool {
    arch::glibcs_rseq_area().is_none_or(|(_, size)| size == 0) && is_registered()
}

/// Whether the calling kernel thread has any area. The kernel then refuses another.
pub(super) fn is_registered() -> bool {
    #[repr(align(32))]
    struct Area(#[expect(dead_code, reason = "the kernel writes to it")] [u8; ORIGINAL_SIZE]);
    let mut area = Area([0; ORIGINAL_SIZE]);
    let address = ptr::from_mut(&mut area).expose_provenance();
    // SAFETY: K1; the kernel forgets the area before that goes out of scope.
    unsafe {
        let outcome = rseq(address, ORIGINAL_SIZE, REGISTER);
        if outcome == 0 {
            rseq(address, ORIGINAL_SIZE, UNREGISTER);
        }
        outcome == -libc::EINVAL as isize
    }
}

/// # Safety
/// K1.
unsafe fn rseq(area: usize, size: usize, operation: usize) -> isize {
    // SAFETY: K1, by the caller's promise.
    unsafe { arch::system_call(libc::SYS_rseq, [area, size, operation, arch::RSEQ_SIGNATURE]) }
}
