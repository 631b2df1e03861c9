//! Everything that depends on the instruction set.

use std::arch::{asm, global_asm};
use std::sync::LazyLock;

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

/// The symbol of the five thread-local words behind [`ThreadWord`](super::thread_word::ThreadWord).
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
    ".p2align 6",
    concat!(".globl ", thread_words_symbol!()),
    concat!(".type ", thread_words_symbol!(), ",%tls_object"),
    concat!(thread_words_symbol!(), ": .zero 40"),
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

/// Reads one of five words that belong to the calling kernel thread, and start as zero.
#[inline(always)]
pub(super) fn load_thread_word<const INDEX: usize>() -> usize {
    const { assert!(INDEX < 5) };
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
    const { assert!(INDEX < 5) };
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

#[inline]
pub(super) fn can_set_thread_pointer() -> bool {
    const HWCAP2_FSGSBASE: libc::c_ulong = 2;
    // SAFETY: K1; it takes no pointers.
    static HWCAP2: LazyLock<libc::c_ulong> =
        LazyLock::new(|| unsafe { libc::getauxval(libc::AT_HWCAP2) });
    cfg!(target_arch = "aarch64") || *HWCAP2 & HWCAP2_FSGSBASE != 0
}

/// # Safety
/// T1 to T3, and [`can_set_thread_pointer`] is true.
#[inline(always)]
pub(super) unsafe fn set_thread_pointer(pointer: usize) {
    // SAFETY: K5, and the caller's promise. The assembly may touch memory, as far as the compiler
    // knows, so no access to a thread-local is moved across it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("wrfsbase {}", in(reg) pointer, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("msr tpidr_el0, {}", in(reg) pointer, options(nostack, preserves_flags));
    }
}

/// The signature with which glibc registers a thread's `rseq` area.
pub(super) const RSEQ_SIGNATURE: usize =
    if cfg!(target_arch = "x86_64") { 0x5305_3053 } else { 0xD428_BC00 };

/// Makes a system call without libc, and ignores its result.
///
/// # Safety
/// K1.
pub(super) unsafe fn system_call(number: libc::c_long, [first, second, third, fourth]: [usize; 4]) {
    // SAFETY: K5, and the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number => _, in("rdi") first, in("rsi") second, in("rdx") third,
            in("r10") fourth, lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number, inlateout("x0") first => _, in("x1") second, in("x2") third,
            in("x3") fourth, options(nostack),
        );
    }
}

/// What the registers for those arguments of a system call held when a signal came.
pub(super) fn second_and_third_arguments(context: &libc::ucontext_t) -> [u64; 2] {
    #[cfg(target_arch = "x86_64")]
    return [libc::REG_RSI, libc::REG_RDX].map(|it| context.uc_mcontext.gregs[it as usize] as u64);
    #[cfg(target_arch = "aarch64")]
    return [1, 2].map(|it| context.uc_mcontext.regs[it]);
}

/// If the signal came before the first instruction of another signal's handler, that one's context.
pub(super) fn context_of_starting_handler(
    context: &libc::ucontext_t,
) -> Option<*const libc::ucontext_t> {
    // The handler's arguments then point into the kernel's frame, which is at the top of the stack.
    #[cfg(target_arch = "x86_64")]
    let (stack, offsets) = (context.uc_mcontext.gregs[libc::REG_RSP as usize] as u64, [312, 8]);
    #[cfg(target_arch = "aarch64")]
    let (stack, offsets) = (context.uc_mcontext.sp, [0, 128]);
    let arguments = second_and_third_arguments(context);
    (arguments == offsets.map(|offset| stack + offset))
        .then(|| std::ptr::with_exposed_provenance(arguments[1] as usize))
}
