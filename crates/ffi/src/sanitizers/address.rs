//! Tells AddressSanitizer which stack is in use, so that it can clean that up at a `throw` or `longjmp`.
//! Tells its leak checker of the stacks that are not in use, which hold pointers too.
//!
//! The functions that use a thread-local are never inlined, since the thread may move between calls.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::ptr;

use arachne::internal::current_stack;

use crate::weak::weak;

weak! {
    static START_SWITCH = __sanitizer_start_switch_fiber(*mut *mut c_void, usize, usize);
    static FINISH_SWITCH = __sanitizer_finish_switch_fiber(*mut c_void, *mut usize, *mut usize);
    static FAKE_STACK = __asan_get_current_fake_stack() -> *mut c_void;
    static FIND_FAKE_FRAME =
        __asan_addr_is_in_fake_stack(*mut c_void, MaybeUninit<usize>, *mut usize, *mut usize) -> usize;
    static GET_CONTEXT = getcontext(*mut libc::ucontext_t) -> libc::c_int;
    static ADD_ROOTS = __lsan_register_root_region(usize, usize);
    static REMOVE_ROOTS = __lsan_unregister_root_region(usize, usize);
}

thread_local! {
    /// The kernel thread's own stack, while an Arachne thread's is in use.
    static HOST: Cell<Option<Stack>> = const { Cell::new(None) };
    static HAS_ADDED_HOST: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy)]
struct Stack {
    start: usize,
    size: usize,
    /// Where the sanitizer keeps the stack's variables, if it checks for their use after a return.
    fake: *mut c_void,
}

/// The stack of a thread that is suspended.
pub(super) struct Suspended {
    stack: Stack,
    _fake_frames: Vec<Roots>,
}

/// Memory that the leak checker scans until this is dropped.
pub(super) struct Roots(Range<usize>);

impl Roots {
    fn add(memory: Range<usize>) -> Roots {
        if let Some(add) = ADD_ROOTS {
            // SAFETY: F5.
            unsafe { add(memory.start, memory.len()) };
        }
        Roots(memory)
    }
}

impl Drop for Roots {
    fn drop(&mut self) {
        if let Some(remove) = REMOVE_ROOTS {
            // SAFETY: F5; `add` registered this range.
            unsafe { remove(self.0.start, self.0.len()) };
        }
    }
}

#[inline(always)]
pub(super) fn is_linked() -> bool {
    ADD_ROOTS.is_some()
}

pub(super) fn begin(stack: Range<usize>) -> Roots {
    enter(Stack { start: stack.start, size: stack.len(), fake: ptr::null_mut() });
    Roots::add(stack)
}

#[inline(never)]
pub(super) fn end(_stack: Roots) {
    HOST.take().map(|host| switch_to(host, false));
}

/// `None` if the thread is before [`begin`] or after [`end`].
#[inline(never)]
pub(super) fn suspend() -> Option<Suspended> {
    // The frames are added first, since another thread may check for leaks at any moment.
    let (host, _fake_frames) = (HOST.take()?, fake_frames()?);
    Some(Suspended { stack: switch_to(host, true)?, _fake_frames })
}

pub(super) fn resume(suspended: Suspended) {
    enter(suspended.stack);
}

#[inline(never)]
fn enter(stack: Stack) {
    HOST.set(switch_to(stack, true));
    if let Some(host) = HOST.get().filter(|_| !HAS_ADDED_HOST.replace(true)) {
        // It stays for good, since `exit` would run a thread-local's destructor before the check for leaks.
        mem::forget(Roots::add(host.start..host.start + host.size));
    }
}

/// Returns the stack that was in use.
fn switch_to(next: Stack, will_return: bool) -> Option<Stack> {
    let mut last = Stack { start: 0, size: 0, fake: ptr::null_mut() };
    let keep_fake = if will_return { &raw mut last.fake } else { ptr::null_mut() };
    // SAFETY: F5. No instrumented code runs between these calls and the real switch.
    unsafe {
        START_SWITCH?(keep_fake, next.start, next.size);
        FINISH_SWITCH?(next.fake, &mut last.start, &mut last.size);
    }
    Some(last)
}

/// The live frames of the caller's fake stack. A register, or the real stack, points to each.
#[inline(never)]
fn fake_frames() -> Option<Vec<Roots>> {
    // SAFETY: F5.
    let (fake, find) = (unsafe { FAKE_STACK?() }, FIND_FAKE_FRAME?);
    if fake.is_null() {
        return Some(Vec::new());
    }
    let mut registers = MaybeUninit::zeroed();
    // SAFETY: F2; the context is never resumed.
    unsafe { GET_CONTEXT?(registers.as_mut_ptr()) };
    let in_use = registers.as_ptr().expose_provenance()..current_stack()?.end;
    let frame_at = |address| {
        let mut frame = 0..0;
        // SAFETY: F5. The word is on the caller's stack, and is only passed on.
        let real_frame = unsafe {
            let word = ptr::with_exposed_provenance::<MaybeUninit<usize>>(address).read_volatile();
            find(fake, word, &mut frame.start, &mut frame.end)
        };
        (real_frame != 0).then_some(frame)
    };
    let mut frames: Vec<_> = in_use.step_by(size_of::<usize>()).filter_map(frame_at).collect();
    frames.sort_by_key(|frame| frame.start);
    frames.dedup();
    Some(frames.into_iter().map(Roots::add).collect())
}
