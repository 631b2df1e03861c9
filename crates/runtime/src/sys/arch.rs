//! Everything that depends on the instruction set.

use std::arch::{asm, global_asm};

/// Starts to bring the cache line at `target` to this core, ready to be written.
#[inline(always)]
pub(crate) fn prefetch_for_write<T>(target: *const T) {
    // SAFETY: K5; a prefetch is a hint, which changes no state and cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) target, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) target, options(nostack, readonly, preserves_flags));
    }
}

/// As [`prefetch_for_write`], to be read.
#[inline(always)]
pub(crate) fn prefetch_for_read<T>(target: *const T) {
    // SAFETY: as above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) target, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) target, options(nostack, readonly, preserves_flags));
    }
}

/// The number of low bits that a user-space address can occupy. Kernels with larger address
/// spaces stay within these unless a program asks otherwise.
pub(crate) const ADDRESS_BITS: u32 = 48;

/// The version keeps two releases of this crate in one program apart.
macro_rules! thread_words_symbol {
    () => {
        concat!(
            "arachne_thread_words_",
            env!("CARGO_PKG_VERSION_MAJOR"),
            "_",
            env!("CARGO_PKG_VERSION_MINOR"),
        )
    };
}

global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".p2align 5",
    concat!(".globl ", thread_words_symbol!()),
    concat!(".type ", thread_words_symbol!(), ",%tls_object"),
    concat!(thread_words_symbol!(), ": .zero 32"),
    ".popsection",
);

/// The address of four words that belong to the calling kernel thread, and start as zero.
#[inline(always)]
pub(super) fn thread_words() -> *mut *const () {
    let words: *mut *const ();
    // SAFETY: K5; this is the ELF initial-exec sequence, which reads only the thread
    // pointer and a constant. It is not `pure`, so the compiler repeats it at every use.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {words}, qword ptr fs:[0]",
            concat!("add {words}, qword ptr [rip + ", thread_words_symbol!(), "@GOTTPOFF]"),
            words = out(reg) words,
            options(nostack, nomem),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            concat!("adrp {offset}, :gottprel:", thread_words_symbol!()),
            concat!("ldr {offset}, [{offset}, #:gottprel_lo12:", thread_words_symbol!(), "]"),
            "mrs {words}, tpidr_el0",
            "add {words}, {words}, {offset}",
            words = out(reg) words,
            offset = out(reg) _,
            options(nostack, nomem, preserves_flags),
        );
    }
    words
}
