//! Everything that depends on the instruction set.

use std::arch::{asm, global_asm, naked_asm};
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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

/// Whether the CPU and the kernel let a program write the thread pointer itself, as they do since Linux 5.9.
static HAS_FSGSBASE: AtomicBool = AtomicBool::new(false);

/// Until this is called, [`set_thread_pointer`] may make a system call that it does not need.
pub(super) fn detect_features() {
    const HWCAP2_FSGSBASE: libc::c_ulong = 2;
    // SAFETY: K1; it takes no pointers.
    let features = unsafe { libc::getauxval(libc::AT_HWCAP2) };
    HAS_FSGSBASE.store(features & HWCAP2_FSGSBASE != 0, Relaxed);
}

/// # Safety
/// T1 to T3.
#[inline(always)]
pub(super) unsafe fn set_thread_pointer(pointer: usize) {
    // SAFETY: K5, and the caller's promise. The assembly may touch memory, as far as the compiler
    // knows, so no access to a thread-local is moved across it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if HAS_FSGSBASE.load(Relaxed) {
            asm!("wrfsbase {}", in(reg) pointer, options(nostack, preserves_flags));
        } else {
            const ARCH_SET_FS: usize = 0x1002;
            super::atomics::out_of_line();
            system_call(libc::SYS_arch_prctl, [ARCH_SET_FS, pointer]);
        }
        #[cfg(target_arch = "aarch64")]
        asm!("msr tpidr_el0, {}", in(reg) pointer, options(nostack, preserves_flags));
    }
}

#[inline(always)]
pub(super) fn stack_pointer() -> usize {
    let pointer;
    // SAFETY: K5.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, rsp", out(reg) pointer, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mov {}, sp", out(reg) pointer, options(nomem, nostack, preserves_flags));
    }
    pointer
}

/// Saves the caller's registers on its stack, writes the stack pointer to `saved`, and ends the kernel
/// thread without telling libc. The call returns on the kernel thread that passes that pointer to
/// [`resume_after_exit`].
///
/// # Safety
/// K5: until then, the stack above that pointer stays as it is.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn exit_resumably(saved: *mut usize) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "mov [rdi], rsp",
        "xor edi, edi; mov eax, {exit}; syscall; ud2",
        exit = const libc::SYS_exit,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x29, x30, [sp, #-160]!",
        "stp x19, x20, [sp, #16]; stp x21, x22, [sp, #32]; stp x23, x24, [sp, #48]",
        "stp x25, x26, [sp, #64]; stp x27, x28, [sp, #80]",
        "stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]",
        "stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]",
        "mov x1, sp; stlr x1, [x0]",
        "mov x0, #0; mov x8, #{exit}; svc 0; brk 0",
        exit = const libc::SYS_exit,
    );
}

/// # Safety
/// K5: `saved` came from [`exit_resumably`], and is used once, with the thread pointer that its caller had.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn resume_after_exit(saved: *mut c_void) -> c_int {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rsp, rdi", "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp", "ret");
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "mov sp, x0",
        "ldp x19, x20, [sp, #16]; ldp x21, x22, [sp, #32]; ldp x23, x24, [sp, #48]",
        "ldp x25, x26, [sp, #64]; ldp x27, x28, [sp, #80]",
        "ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]",
        "ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]",
        "ldp x29, x30, [sp], #160",
        "ret",
    );
}

/// The address of a symbol, or zero if the program is not linked with it. Unlike `dlsym`, it works in a
/// static binary.
macro_rules! weak_address {
    ($symbol:literal) => {{
        let address: usize;
        #[cfg(target_arch = "x86_64")]
        asm!(
            concat!(".weak ", $symbol),
            concat!("mov {}, qword ptr [rip + ", $symbol, "@GOTPCREL]"),
            out(reg) address,
            options(pure, nomem, nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            concat!(".weak ", $symbol),
            concat!("adrp {0}, :got:", $symbol),
            concat!("ldr {0}, [{0}, #:got_lo12:", $symbol, "]"),
            out(reg) address,
            options(pure, nomem, nostack, preserves_flags),
        );
        address
    }};
}

/// The offset of glibc's `rseq` area from the thread pointer, and its size. `None` before glibc 2.35.
pub(super) fn glibcs_rseq_area() -> Option<(isize, usize)> {
    use std::ptr::with_exposed_provenance;
    // SAFETY: K5. If glibc has these constants, they have these types.
    unsafe {
        let offset = with_exposed_provenance::<isize>(weak_address!("__rseq_offset")).as_ref()?;
        let size = with_exposed_provenance::<u32>(weak_address!("__rseq_size")).as_ref()?;
        Some((*offset, *size as usize))
    }
}

/// A thread's rounding mode, its masks of floating-point exceptions, and the like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FloatMode(u64);

impl FloatMode {
    /// The caller's.
    #[inline(always)]
    pub fn current() -> FloatMode {
        let mut mode = 0;
        // SAFETY: K5; it writes only to `mode`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                "stmxcsr [{0}]; fnstcw [{0} + 4]",
                in(reg) &raw mut mode, options(nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            asm!("mrs {}, fpcr", inout(reg) mode, options(nomem, nostack, preserves_flags));
        }
        // The lowest bits of MXCSR are flags, which any computation sets.
        FloatMode(if cfg!(target_arch = "x86_64") { mode & !0x3F } else { mode })
    }

    /// Makes this the caller's mode, and returns the one before.
    ///
    /// # Safety
    /// K5: Rust code does no floating-point arithmetic in any mode but the default.
    #[inline(always)]
    pub unsafe fn replace_current(self) -> FloatMode {
        let before = FloatMode::current();
        if before != self {
            // SAFETY: K5; the value came from these registers.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!(
                    "ldmxcsr [{0}]; fnclex; fldcw [{0} + 4]",
                    in(reg) &raw const self.0, options(nostack, readonly),
                );
                #[cfg(target_arch = "aarch64")]
                asm!("msr fpcr, {}", in(reg) self.0, options(nomem, nostack));
            }
        }
        before
    }
}

/// The signature with which glibc registers a thread's `rseq` area.
pub(super) const RSEQ_SIGNATURE: usize =
    if cfg!(target_arch = "x86_64") { 0x5305_3053 } else { 0xD428_BC00 };

/// Makes a system call without libc, so it touches no thread-local. The arguments that are left out are zero.
/// An error is returned as its negative number.
///
/// # Safety
/// K1.
#[inline(always)]
pub unsafe fn system_call<const N: usize>(number: libc::c_long, arguments: [usize; N]) -> isize {
    // Filling an array would call `memset` in a debug build, and a sanitizer's `memset` uses thread-locals.
    let at = |index| if index < N { arguments[index] } else { 0 };
    let result;
    // SAFETY: K5, and the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number as isize => result, in("rdi") at(0), in("rsi") at(1),
            in("rdx") at(2), in("r10") at(3), in("r8") at(4), in("r9") at(5),
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number, inlateout("x0") at(0) as isize => result, in("x1") at(1),
            in("x2") at(2), in("x3") at(3), in("x4") at(4), in("x5") at(5), options(nostack),
        );
    }
    result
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
