//! Keeps C++ exceptions with the thread that is handling them.
//!
//! The C++ runtime lists those in a thread-local, which the light threads on a worker share. So a call
//! that may block takes the list away first, and puts it back afterwards. Each switch then finds it
//! empty, and the runtime need not know of it.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::{mem, ptr};

use arachne::internal::CFunction;

use crate::log;
use crate::weak::weak;

/// `__cxa_eh_globals`, as the Itanium C++ ABI defines it.
#[repr(C)]
pub(crate) struct Exceptions {
    caught: *mut c_void,
    uncaught: c_uint,
}

weak! {
    static OF_KERNEL_THREAD = __cxa_get_globals() -> *mut Exceptions;
    static TERMINATE = _ZSt9terminatev();
}

impl Exceptions {
    /// `None` if the caller is handling no exception, or the program has no C++ runtime.
    #[inline(always)]
    pub(crate) fn take() -> Option<Exceptions> {
        // SAFETY: F5; the list lives as long as these thread-locals, and only their user touches it.
        let current = unsafe { OF_KERNEL_THREAD.and_then(|_| current_list().as_mut()) }?;
        let none = Exceptions { caught: ptr::null_mut(), uncaught: 0 };
        (current.caught.addr() | current.uncaught as usize != 0)
            .then(|| mem::replace(current, none))
    }

    /// It looks the list up again, since a movable thread may now be on another kernel thread.
    #[cold]
    pub(crate) fn put_back(self) {
        // SAFETY: F5, as in `take`.
        unsafe { current_list().write(self) };
    }
}

/// Asking a shared C++ runtime each time would add a quarter to a yield. It is never inlined, so that
/// the address of its thread-local is not kept across a switch.
#[inline(never)]
fn current_list() -> *mut Exceptions {
    thread_local!(static LIST: Cell<*mut Exceptions> = const { Cell::new(ptr::null_mut()) });
    if let Some(find) = OF_KERNEL_THREAD.filter(|_| LIST.get().is_null()) {
        // SAFETY: F5.
        LIST.set(unsafe { find() });
    }
    LIST.get()
}

/// Calls a thread's routine. If anything unwinds out of it, the program ends as it would for `std::thread`.
///
/// # Safety
/// F1.
#[inline(always)]
pub(crate) unsafe fn call_or_terminate(routine: CFunction, argument: *mut c_void) -> *mut c_void {
    type MayUnwind = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
    struct Terminate;
    impl Drop for Terminate {
        #[cold]
        fn drop(&mut self) {
            log::report(
                "a thread's routine must return, but an exception or pthread_exit has left it",
            );
            if let Some(terminate) = TERMINATE {
                // SAFETY: F5.
                unsafe { terminate() };
            }
            std::process::abort();
        }
    }
    let if_unwound = Terminate;
    // SAFETY: F1; the two ABIs differ only in that the second may unwind.
    let result = unsafe { mem::transmute::<CFunction, MayUnwind>(routine)(argument) };
    mem::forget(if_unwound);
    result
}
