//! Moving a signal handler from the alternate stack to the stack that it interrupted.
//!
//! The kernel's *frame* holds all the registers of the interrupted code, and a return from the handler restores them
//! from wherever the frame then is. So once it is on that code's own stack, the handler can be suspended there and
//! finish on another kernel thread. It has to begin on the alternate stack, since the other may be nearly full.

use std::arch::asm;
use std::num::NonZero;
use std::ops::Range;
use std::ptr;

use libc::ucontext_t;

/// Code may use this much below its stack pointer.
const RED_ZONE: usize = 128;
/// The saved vector registers need this.
const ALIGNMENT: usize = 64;
/// For the rest of the handler, and for any other that interrupts it.
const SPARE_STACK: usize = 16 << 10;
/// What comes before the context: on x86-64 a return address, and on aarch64 the `siginfo_t`.
const BEFORE_CONTEXT: usize = if cfg!(target_arch = "x86_64") { 8 } else { 128 };

/// A frame that is on the alternate stack, and the place for it on the interrupted stack.
pub(crate) struct FrameMove {
    context: *mut ucontext_t,
    frame: Range<usize>,
    /// What to add to each address, with wrapping.
    shift: usize,
}

impl FrameMove {
    /// `None` unless the interrupted code was on `stack`, and has left room there.
    ///
    /// # Safety
    /// K3: `context` is the third argument of the running handler.
    pub(crate) unsafe fn to(stack: Range<usize>, context: *mut ucontext_t) -> Option<FrameMove> {
        // SAFETY: K3, by the caller's promise.
        let (alternate, registers) = unsafe { ((*context).uc_stack, &(*context).uc_mcontext) };
        #[cfg(target_arch = "x86_64")]
        let pointer = registers.gregs[libc::REG_RSP as usize] as usize;
        #[cfg(target_arch = "aarch64")]
        let pointer = registers.sp as usize;
        let alternate = alternate.ss_sp.addr()..alternate.ss_sp.addr() + alternate.ss_size;
        let frame = context.expose_provenance() - BEFORE_CONTEXT..alternate.end;
        let needed = RED_ZONE + frame.len() + ALIGNMENT + SPARE_STACK;
        let shift = pointer.wrapping_sub(RED_ZONE + frame.end) & !(ALIGNMENT - 1);
        (alternate.contains(&frame.start)
            && (stack.start + needed..stack.end).contains(&pointer)
            && !sizes_differ())
        .then_some(FrameMove { context, frame, shift })
    }

    /// Copies the frame, and gives the address of the copy.
    ///
    /// # Safety
    /// K8: the handler goes on to [`continue_in`], and does not return through the original.
    pub(crate) unsafe fn copy(self) -> NonZero<usize> {
        let FrameMove { context, frame, shift } = self;
        let moved = |address: usize| address.wrapping_add(shift);
        let (from, to) = (frame.start, moved(frame.start));
        // SAFETY: K8; the copy lies below all that the interrupted code uses, and its pointers are made to match.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            let inner_pointer = Some((&raw mut (*context).uc_mcontext.fpregs).cast::<usize>());
            #[cfg(target_arch = "aarch64")]
            let inner_pointer = pointer_to_extra_records(context);
            if let Some(pointer) = inner_pointer.filter(|&pointer| *pointer != 0) {
                *pointer = moved(*pointer);
            }
            let source = ptr::with_exposed_provenance::<u8>(from);
            source.copy_to_nonoverlapping(ptr::with_exposed_provenance_mut(to), frame.len());
        }
        NonZero::new(to).expect("it is on a stack")
    }
}

/// Goes on in `handler`, as if the kernel had called that with the copied `frame`. It is given the copy's context.
///
/// This never returns. Its type does not say so, since AddressSanitizer would then allocate here, inside a signal handler.
///
/// # Safety
/// K8: nothing on the alternate stack needs to be dropped or returned to.
pub(crate) unsafe fn continue_in(frame: usize, handler: unsafe extern "C" fn(*mut ucontext_t)) {
    // SAFETY: K8, by the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov rsp, {}; jmp {}",
            in(reg) frame, in(reg) handler, in("rdi") frame + BEFORE_CONTEXT, options(noreturn),
        );
        // Here the kernel keeps the return address in a register.
        #[cfg(target_arch = "aarch64")]
        asm!(
            "mov sp, {}; br x16",
            in(reg) frame, in("x16") handler, in("x0") frame + BEFORE_CONTEXT,
            in("x30") return_from_signal as *const () as usize + 4, options(noreturn),
        );
    }
}

/// Once a process may use Intel's AMX, its kernel threads have frames of two sizes, and none restores one of the other size whole.
fn sizes_differ() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        const ARCH_GET_XCOMP_PERM: usize = 0x1022;
        const TILE_DATA: u64 = 1 << 18;
        let mut allowed = 0;
        let arguments = [ARCH_GET_XCOMP_PERM, (&raw mut allowed).expose_provenance()];
        // SAFETY: K1. A kernel that does not know the call has no AMX.
        unsafe { super::arch::system_call(libc::SYS_arch_prctl, arguments) };
        allowed & TILE_DATA != 0
    }
    #[cfg(target_arch = "aarch64")]
    false
}

/// A return from a handler puts back the alternate stack that its frame names. This has each frame from `context` up to `top`
/// name the caller's instead. There is more than one if the interrupted code was itself a handler, and had no mask to show it.
///
/// # Safety
/// K8: `context` is in a frame on the caller's stack, which ends at `top`.
pub(crate) unsafe fn adopt_frames(context: *mut ucontext_t, top: usize) {
    // SAFETY: K1, and the caller's promise. Only a `stack_t` has both of the words that are sought.
    unsafe {
        let (old, mut new) = ((*context).uc_stack, (*context).uc_stack);
        libc::sigaltstack(ptr::null(), &mut new);
        let end = if new.ss_sp == old.ss_sp { 0 } else { top - size_of_val(&old) };
        for address in (context.expose_provenance()..end).step_by(size_of::<usize>()) {
            let found = ptr::with_exposed_provenance_mut::<libc::stack_t>(address);
            let (start, size) = ((&raw mut (*found).ss_sp).cast(), &raw mut (*found).ss_size);
            if load(start) == old.ss_sp.addr() && load(size) == old.ss_size {
                store(start, new.ss_sp.expose_provenance());
                store(size, new.ss_size);
            }
        }
    }
}

/// Reads a word of the stack, which may be uninitialised, or a sanitizer's padding.
///
/// # Safety
/// K8: it is on the caller's stack.
unsafe fn load(word: *mut usize) -> usize {
    let value;
    // SAFETY: K8, by the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, [{}]", out(reg) value, in(reg) word, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {}, [{}]", out(reg) value, in(reg) word, options(nostack, readonly));
    }
    value
}

/// Writes such a word. A match may be what an earlier frame left in padding, where a write does no harm.
///
/// # Safety
/// As for [`load`].
unsafe fn store(word: *mut usize, value: usize) {
    // SAFETY: K8, by the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov [{}], {}", in(reg) word, in(reg) value, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("str {}, [{}]", in(reg) value, in(reg) word, options(nostack));
    }
}

/// Unwinders know a signal's frame by these instructions. They look at the one before a return address too.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C" fn return_from_signal() {
    std::arch::naked_asm!("nop; mov x8, #{}; svc 0", const libc::SYS_rt_sigreturn);
}

/// A list of records follows the general registers. One of them points to those that did not fit, if there are any.
///
/// # Safety
/// As for [`FrameMove::to`].
#[cfg(target_arch = "aarch64")]
unsafe fn pointer_to_extra_records(context: *mut ucontext_t) -> Option<*mut usize> {
    const EXTRA_MAGIC: u32 = 0x4558_5401;
    // SAFETY: K3; each record begins with its kind and its size, and a kind of zero ends the list.
    unsafe {
        let mut record = (&raw mut (*context).uc_mcontext.pstate).add(2).cast::<[u32; 2]>();
        loop {
            match *record {
                [0, _] => return None,
                [EXTRA_MAGIC, _] => return Some(record.add(1).cast()),
                [_, size] => record = record.byte_add(size as usize),
            }
        }
    }
}
