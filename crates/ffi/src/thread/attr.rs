//! The options of a new thread.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use arachne::{Builder, Class, Priority};

use crate::boundary::{Required, Result, class_of, error_number, invalid, misuse};

/// The thread shares cores with other normal threads.
pub const ARACHNE_CLASS_NORMAL: c_int = 0;
/// The thread has a core to itself, and so may block in the kernel, as an event loop does.
pub const ARACHNE_CLASS_EXCLUSIVE: c_int = 1;
/// The thread runs only while its core has no normal work.
pub const ARACHNE_CLASS_BACKGROUND: c_int = 2;
/// As ARACHNE_CLASS_EXCLUSIVE, and the program keeps the core's hypertwins idle.
pub const ARACHNE_CLASS_SOLITARY: c_int = 3;

/// The priorities of a thread. See arachne_attr_setpriority().
pub const ARACHNE_PRIORITY_LOW: c_int = -1;
pub const ARACHNE_PRIORITY_NORMAL: c_int = 0;
pub const ARACHNE_PRIORITY_HIGH: c_int = 1;

const ATTRIBUTES: &str = "the pointer to the attributes";
const PRIORITIES: [Priority; 3] = [Priority::Low, Priority::Normal, Priority::High];

const _: () = assert!(
    ARACHNE_CLASS_NORMAL == Class::NORMAL.number() as c_int
        && ARACHNE_CLASS_EXCLUSIVE == Class::EXCLUSIVE.number() as c_int
        && ARACHNE_CLASS_BACKGROUND == Class::BACKGROUND.number() as c_int
        && ARACHNE_CLASS_SOLITARY == Class::SOLITARY.number() as c_int
);

/// The options of a new thread. Its fields are private. It may be copied, and owns nothing.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct arachne_attr_t {
    name: [u8; 32],
    stack_bytes: usize,
    core_plus_one: u32,
    class_number: u8,
    is_movable: u8,
    is_detached: u8,
    padding: u8,
    is_independent: u8,
    priority_plus_two: u8,
    reserved_bytes: [u8; 6],
    reserved: [u64; 5],
}

impl arachne_attr_t {
    #[inline(always)]
    pub(super) fn builder(&self) -> Builder {
        let mut builder = Builder::new().class(Class::new(self.class_number));
        if self.name[0] != 0 {
            let name = CStr::from_bytes_until_nul(&self.name).unwrap_or_default();
            builder = builder.name(name.to_string_lossy());
        }
        if self.stack_bytes != 0 {
            builder = builder.stack_size(self.stack_bytes);
        }
        if let Some(core) = self.core_plus_one.checked_sub(1) {
            builder = builder.on_core(core as usize);
        }
        if let Some(&priority) = PRIORITIES.get(usize::from(self.priority_plus_two).wrapping_sub(1))
        {
            builder = builder.priority(priority);
        }
        if self.is_independent != 0 {
            builder = builder.independent();
        }
        // SAFETY: F1; the header states `movable`'s contract at `arachne_attr_setmovable`, and the
        // library's own calls keep to it.
        if self.is_movable != 0 { unsafe { builder.movable() } } else { builder }
    }

    pub(super) fn is_joinable(&self) -> bool {
        self.is_detached == 0
    }
}

fn edit(
    attr: Option<&mut arachne_attr_t>,
    edit: impl FnOnce(&mut arachne_attr_t) -> Result<()>,
) -> c_int {
    error_number(|| edit(attr.required(ATTRIBUTES)?))
}

/// As pthread_attr_init: a joinable thread of the normal class, with the default stack, on any
/// core.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_init(attr: Option<&mut MaybeUninit<arachne_attr_t>>) -> c_int {
    error_number(|| attr.map(|attr| _ = attr.write(arachne_attr_t::default())).required(ATTRIBUTES))
}

/// As pthread_attr_destroy. It need not be called.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_destroy(attr: Option<&mut arachne_attr_t>) -> c_int {
    edit(attr, |_| Ok(()))
}

/// As pthread_setname_np, with up to 31 bytes. The name appears in dumps and stall reports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_attr_setname(
    attr: Option<&mut arachne_attr_t>,
    name: *const c_char,
) -> c_int {
    edit(attr, |attr| {
        // SAFETY: F1.
        let name =
            unsafe { CStr::from_ptr(name.as_ref().map(|_| name).required("the thread's name")?) };
        let name = name.to_bytes_with_nul();
        let too_long = || misuse(libc::ERANGE, "a thread's name can have at most 31 bytes");
        attr.name.get_mut(..name.len()).ok_or_else(too_long)?.copy_from_slice(name);
        Ok(())
    })
}

/// As pthread_attr_setstacksize, from 4 KiB to 1 GiB. Only the pages that are touched take memory.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_setstacksize(
    attr: Option<&mut arachne_attr_t>,
    bytes: usize,
) -> c_int {
    edit(attr, |attr| {
        let refusal =
            || invalid(format_args!("a stack of {bytes} bytes is not from 4 KiB to 1 GiB"));
        (1 << 12..=1 << 30).contains(&bytes).then(|| attr.stack_bytes = bytes).ok_or_else(refusal)
    })
}

/// Sets an ARACHNE_CLASS_ value, or a class of the program's own policy. Errors are as
/// pthread_attr_init's.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_setclass(
    attr: Option<&mut arachne_attr_t>,
    thread_class: c_int,
) -> c_int {
    edit(attr, |attr| class_of(thread_class).map(|class| attr.class_number = class.number()))
}

/// Sets an ARACHNE_PRIORITY_ value. Without one, a thread has the priority of its creator. A core runs
/// higher priorities first, but gives one turn in 32 to each lower one. Errors are as pthread_attr_init's.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_setpriority(
    attr: Option<&mut arachne_attr_t>,
    priority: c_int,
) -> c_int {
    edit(attr, |attr| {
        let is_known = matches!(
            priority,
            ARACHNE_PRIORITY_LOW | ARACHNE_PRIORITY_NORMAL | ARACHNE_PRIORITY_HIGH
        );
        let refusal = || invalid(format_args!("{priority} is not an ARACHNE_PRIORITY_ value"));
        is_known.then(|| attr.priority_plus_two = (priority + 2) as u8).ok_or_else(refusal)
    })
}

/// Keeps the thread on the held core at `index`, counted from 0 in the order in which the cores
/// were gained. -1 means any core. Errors are as pthread_attr_init's.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_setcore(attr: Option<&mut arachne_attr_t>, index: c_int) -> c_int {
    edit(attr, |attr| {
        core_of(index).map(|core| attr.core_plus_one = core.map_or(0, |it| it as u32 + 1))
    })
}

pub(super) fn core_of(index: c_int) -> Result<Option<usize>> {
    let refusal =
        || invalid(format_args!("the index of a core is {index}, and must be -1 or more"));
    (index >= -1).then(|| index.try_into().ok()).ok_or_else(refusal)
}

/// Lets the thread move to another kernel thread wherever it blocks or yields, so that it follows
/// the cores as they come and go. Otherwise a thread stays where it started. Errors are as
/// pthread_attr_init's.
///
/// Across a call that blocks or yields, a movable thread must hold no pthread lock and no pointer
/// to thread-local storage. Compilers cache such pointers, so one function must not use a
/// thread-local both before and after the call. Use arachne_errno() for errno, and
/// arachne_getspecific() for other thread-locals.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_setmovable(
    attr: Option<&mut arachne_attr_t>,
    is_movable: c_int,
) -> c_int {
    edit(attr, |attr| {
        attr.is_movable = (is_movable != 0).into();
        Ok(())
    })
}

/// Gives the thread thread-local storage of its own, as a pthread has. It may then keep __thread
/// variables, errno, pthread mutexes and C++ exceptions across a block. It moves between kernel threads
/// as load requires, so a neighbour that computes or blocks in the kernel does not hold it up. Errors are
/// as pthread_attr_init's.
///
/// The storage is that of a pooled pthread, so it is not reset between threads, and its destructors run
/// late. The thread inherits and keeps its signal mask and floating-point mode. One that changes its
/// credentials or namespaces, as with setfsuid or setns, gets a kernel thread to itself, and so do the
/// independent threads that it starts. gettid and the affinity belong to the kernel thread. So the thread, and
/// any library that it calls, must not use a robust or priority-inheriting mutex. It must not be the target of
/// pthread_cancel or pthread_kill. The first independent thread turns on --takeoverAfter, unless that is 0.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_setindependent(
    attr: Option<&mut arachne_attr_t>,
    is_independent: c_int,
) -> c_int {
    edit(attr, |attr| {
        attr.is_independent = (is_independent != 0).into();
        Ok(())
    })
}

/// As pthread_attr_setdetachstate, with 0 for joinable and 1 for detached.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_attr_setdetachstate(
    attr: Option<&mut arachne_attr_t>,
    state: c_int,
) -> c_int {
    let refusal = || invalid(format_args!("the detach state is {state}, and must be 0 or 1"));
    edit(attr, |attr| {
        matches!(state, 0 | 1).then(|| attr.is_detached = state as u8).ok_or_else(refusal)
    })
}
