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

/// How far the words are from the thread pointer. That is the same for every kernel thread, so the
/// compiler may keep it.
#[inline(always)]
fn thread_words_offset() -> usize {
    let offset;
    // SAFETY: K5; this half of the ELF initial-exec sequence reads only a constant.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            concat!("mov {}, qword ptr [rip + ", thread_words_symbol!(), "@GOTTPOFF]"),
            out(reg) offset,
            options(pure, nomem, nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            concat!("adrp {0}, :gottprel:", thread_words_symbol!()),
            concat!("ldr {0}, [{0}, #:gottprel_lo12:", thread_words_symbol!(), "]"),
            out(reg) offset,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    offset
}

#[inline(always)]
pub(super) fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: K5. It is not `pure`, so the compiler repeats it at every use.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, qword ptr fs:[0]", out(reg) pointer, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack, preserves_flags));
    }
    pointer
}

/// Reads one of four words that belong to the calling kernel thread, and start as zero.
#[inline(always)]
pub(super) fn load_thread_word<const INDEX: usize>() -> usize {
    const { assert!(INDEX < 4) };
    let word;
    // SAFETY: K5. It is not `pure`, so it keeps its order among stores and switches.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {word}, qword ptr fs:[{words} + {at}]",
            word = lateout(reg) word, words = in(reg) thread_words_offset(), at = const 8 * INDEX,
            options(nomem, nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ldr {word}, [{words}, #{at}]",
            word = lateout(reg) word, words = in(reg) thread_pointer() + thread_words_offset(),
            at = const 8 * INDEX,
            options(nomem, nostack, preserves_flags),
        );
    }
    word
}

#[inline(always)]
pub(super) fn store_thread_word<const INDEX: usize>(word: usize) {
    const { assert!(INDEX < 4) };
    // SAFETY: K5, as above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov qword ptr fs:[{words} + {at}], {word}",
            word = in(reg) word, words = in(reg) thread_words_offset(), at = const 8 * INDEX,
            options(nomem, nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "str {word}, [{words}, #{at}]",
            word = in(reg) word, words = in(reg) thread_pointer() + thread_words_offset(),
            at = const 8 * INDEX,
            options(nomem, nostack, preserves_flags),
        );
    }
}
