//! Stand-ins for the functions of libc that change what Linux keeps for each kernel thread. Each makes its system
//! call as libc's does, after it has let the caller [keep that change to itself](crate::thread::own_state).
//!
//! They take effect in a program that is linked with this library ahead of libc, as is usual. Those that are
//! variadic in C are defined with all their arguments, which both supported ABIs pass alike.

use std::ffi::{c_int, c_long};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use arachne::internal::{Credentials, system_call};

use crate::boundary::{Errno, arachne_set_errno, error_number};
use crate::runtime::{HANDLE, PROCESS_ID};
use crate::thread::own_state;

/// The two signals that libc keeps for itself, and never lets a program block.
const SIGNALS_OF_LIBC: u64 = 0b11 << 31;

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: F1.
    match unsafe { call(number, [a, b, c, d, e, f]) } {
        error @ -4095..0 => {
            arachne_set_errno(-error as c_int);
            -1
        }
        result => result as c_long,
    }
}

/// Returns an error as its negative number.
///
/// # Safety
/// F1.
unsafe fn call(number: c_long, arguments: [usize; 6]) -> isize {
    if number == libc::SYS_rt_sigprocmask && arguments[1] != 0 {
        own_state::note_change_of_mask();
    } else if changes_credentials(number, arguments)
        && let Some(handle) = HANDLE.get()
        && PROCESS_ID.load(Relaxed) == std::process::id()
    {
        match error_number(|| Credentials::prepare_to_change(handle).map_err(Errno::from)) {
            0 => {}
            // These two report no error. Their callers check with a second call.
            _ if matches!(number, libc::SYS_setfsuid | libc::SYS_setfsgid) => {
                // SAFETY: F2; an invalid id changes nothing.
                return unsafe { system_call(number, [u32::MAX as usize]) };
            }
            errno => return -errno as isize,
        }
    }
    // SAFETY: F1.
    unsafe { system_call(number, arguments) }
}

/// libc's `setuid` and its kin change every thread, and do not come here. Their system calls change only one.
fn changes_credentials(number: c_long, [first, second, ..]: [usize; 6]) -> bool {
    use libc::*;
    #[expect(non_upper_case_globals, reason = "they have C's names")]
    match number {
        SYS_setfsuid | SYS_setfsgid => first as u32 != u32::MAX,
        SYS_setuid | SYS_setgid | SYS_setreuid | SYS_setregid | SYS_setresuid | SYS_setresgid => {
            true
        }
        SYS_setgroups | SYS_capset | SYS_landlock_restrict_self | SYS_setns | SYS_unshare => true,
        SYS_prctl => match first as c_int {
            PR_CAP_AMBIENT => second as c_int != PR_CAP_AMBIENT_IS_SET,
            PR_CAPBSET_DROP | PR_SET_KEEPCAPS | PR_SET_SECUREBITS | PR_SET_NO_NEW_PRIVS => true,
            _ => false,
        },
        _ => false,
    }
}

macro_rules! system_calls {
    ($($name:ident($($argument:ident),*) = $number:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: usize),*) -> c_int {
            let mut all = [0; 6];
            all.iter_mut().zip([$($argument),*]).for_each(|(slot, argument)| *slot = argument);
            let [a, b, c, d, e, f] = all;
            // SAFETY: F1.
            unsafe { syscall(libc::$number, a, b, c, d, e, f) as c_int }
        }
    )*};
}

system_calls! {
    setfsuid(user) = SYS_setfsuid;
    setfsgid(group) = SYS_setfsgid;
    capset(header, data) = SYS_capset;
    setns(descriptor, kind) = SYS_setns;
    unshare(flags) = SYS_unshare;
    prctl(option, a, b, c, d) = SYS_prctl;
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_sigmask(
    how: c_int,
    new: *const u64,
    old: *mut u64,
) -> c_int {
    // SAFETY: F1; libc's set begins with the kernel's.
    unsafe {
        let allowed = new.as_ref().map(|set| set & !SIGNALS_OF_LIBC);
        let new = allowed.as_ref().map_or(ptr::null(), ptr::from_ref).expose_provenance();
        let arguments = [how as usize, new, old.expose_provenance(), size_of::<u64>(), 0, 0];
        -call(libc::SYS_rt_sigprocmask, arguments) as c_int
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sigprocmask(how: c_int, new: *const u64, old: *mut u64) -> c_int {
    // SAFETY: F1.
    match unsafe { pthread_sigmask(how, new, old) } {
        0 => 0,
        errno => {
            arachne_set_errno(errno);
            -1
        }
    }
}
