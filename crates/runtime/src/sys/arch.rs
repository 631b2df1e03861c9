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

/// As [`prefetch_for_write`], for a cache line that will only be read.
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

/// The symbol of the four thread-local words behind [`ThreadWord`](super::thread_word::ThreadWord).
/// It includes the crate's version, so that two releases in one program do not share them.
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

/// The offset of the thread-local words from the thread pointer. It is the same for every kernel
/// thread, so the compiler may reuse it across a stack switch.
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
    // SAFETY: K5. The assembly is not `pure`, so the compiler cannot reuse its result after a stack
    // switch, when the caller may be on another kernel thread.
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
    // SAFETY: K5. The assembly is not `pure`, so the compiler keeps it in order with stores to the
    // words and with stack switches.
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
