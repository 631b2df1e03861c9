//! Everything that depends on the instruction set.

use std::arch::asm;

/// Starts to bring the cache line at `target` to this core, ready to be written.
#[inline(always)]
pub(crate) fn prefetch_for_write<T>(target: *const T) {
    // SAFETY: a prefetch is a hint. It changes no state and cannot fault, so K1 asks nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) target, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) target, options(nostack, readonly, preserves_flags));
    }
}

/// The number of low bits that a user-space address can occupy. Kernels with larger address
/// spaces stay within these unless a program asks otherwise.
pub(crate) const ADDRESS_BITS: u32 = 48;
