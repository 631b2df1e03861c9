//! Starting a thread.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use arachne::internal::{self, CFunction, RawThread, SpawnHooks};
use arachne::{Builder, Class, JoinHandle};

use super::attr::{ARACHNE_CLASS_NORMAL, arachne_attr_t, core_of};
use super::exit;
use super::id::arachne_thread_id;
use super::keys;
use super::own_state::{self, Inherited};
use crate::boundary::{
    Errno, Opaque, Required, Result, arachne_routine, class_of, error_number, fast_status, status,
};
use crate::exceptions::call_or_terminate;
use crate::runtime;
use crate::sanitizers::{self, Event};

const ID: &str = "the place for the new thread's id";

/// Arguments that are copied to a new thread.
#[repr(C)]
pub struct arachne_arguments {
    pub words: [u64; 4],
}

/// Starts a thread that runs `routine(argument)`, and discards its result. Any thread may call it.
/// It writes `*id` before the thread starts, and allocates nothing. The thread need never be
/// joined.
///
/// Errors: EAGAIN if about 256 threads are waiting to run on the chosen core, not counting blocked
/// ones, or if the kernel refuses a stack or a pthread, which is logged. The caller may then do the work itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_create(
    id: *mut arachne_thread_id,
    routine: arachne_routine,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: F1.
    fast_status(|| unsafe { create(id, (Class::NORMAL, None), routine, thread_body(argument)) })
}

/// As arachne_thread_create(), with an ARACHNE_CLASS_ value or a class of the program's own policy.
/// It also fails with EAGAIN if an exclusive thread can have no core.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_create_with_class(
    id: *mut arachne_thread_id,
    routine: arachne_routine,
    argument: *mut c_void,
    thread_class: c_int,
) -> c_int {
    // SAFETY: F1.
    status(|| unsafe {
        create(id, (class_of(thread_class)?, None), routine, thread_body(argument))
    })
}

/// As arachne_thread_create_with_class(), but `routine` is given a pointer to the thread's own copy of
/// `*arguments`, so the caller need not allocate one. `core` is as for arachne_attr_setcore().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_create_with_copy(
    id: *mut arachne_thread_id,
    routine: arachne_routine,
    arguments: *const arachne_arguments,
    thread_class: c_int,
    core: c_int,
) -> c_int {
    let main = || {
        let words = NonNull::new(arguments.cast_mut()).required("the pointer to the arguments")?;
        // SAFETY: F1. The bytes may be pointers, or padding, and are only copied.
        let mut copy = unsafe { words.cast::<MaybeUninit<arachne_arguments>>().read() };
        Ok::<_, Errno>(move |routine| run(routine, (&raw mut copy).cast()))
    };
    if thread_class == ARACHNE_CLASS_NORMAL && core == -1 {
        // SAFETY: F1.
        return fast_status(|| unsafe { create(id, (Class::NORMAL, None), routine, main()?) });
    }
    // SAFETY: F1.
    status(|| unsafe { create(id, (class_of(thread_class)?, core_of(core)?), routine, main()?) })
}

/// As pthread_create. `attr` may be NULL. Unless `attr` makes it detached, the thread must later be
/// joined or detached. Unlike arachne_thread_create(), it does not fail when the core is busy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_spawn(
    id: *mut arachne_thread_id,
    attr: Option<&arachne_attr_t>,
    routine: arachne_routine,
    argument: *mut c_void,
) -> c_int {
    error_number(|| {
        let (id, main) = (NonNull::new(id).required(ID)?, thread_body(argument));
        let builder = attr.map_or_else(Builder::new, arachne_attr_t::builder);
        let is_joinable = attr.is_none_or(arachne_attr_t::is_joinable);
        let announce = move |thread: RawThread| {
            if is_joinable {
                exit::set(thread, exit::JOINABLE);
            }
            // SAFETY: F1.
            unsafe { id.write(thread.into()) };
        };
        let hooks = spawn_hooks(routine, announce)?;
        let handle = spawn(builder, main, hooks)?;
        if is_joinable {
            std::mem::forget(handle);
        }
        Ok(())
    })
}

/// # Safety
/// F1.
#[inline(always)]
unsafe fn create(
    id: *mut arachne_thread_id,
    placement: (Class, Option<usize>),
    routine: arachne_routine,
    main: impl FnOnce(CFunction) -> Opaque + Send + 'static,
) -> Result<()> {
    let id = NonNull::new(id).required(ID)?;
    // SAFETY: F1.
    let hooks = spawn_hooks(routine, move |thread| unsafe { id.write(thread.into()) })?;
    let handle = runtime::handle()?;
    let spawned = if !internal::starts_independent(handle, None) {
        internal::try_spawn(handle, placement, main, hooks)
    } else if let Some(inherited) = Inherited::from_caller(handle)? {
        internal::try_spawn(handle, placement, independently(Some(inherited), main), hooks)
    } else {
        // This closure is no larger than `main`, so it needs no allocation either.
        internal::try_spawn(handle, placement, |it| independently(None, main)(it), hooks)
    };
    spawned.map(drop).map_err(|error| error.map_or(Errno(libc::EAGAIN), Errno::from))
}

/// Starts a thread with options.
#[inline(always)]
pub(crate) fn spawn(
    builder: Builder,
    main: impl FnOnce(CFunction) -> Opaque + Send + 'static,
    hooks: SpawnHooks<impl FnOnce(RawThread), impl FnOnce() + Send + 'static>,
) -> Result<JoinHandle<Opaque>> {
    let handle = runtime::handle()?;
    Ok(if internal::starts_independent(handle, Some(&builder)) {
        let main = independently(Inherited::from_caller(handle)?, main);
        internal::spawn(handle, builder, main, hooks)?
    } else {
        internal::spawn(handle, builder, main, hooks)?
    })
}

/// Wraps the closure of an independent thread.
#[inline(always)]
fn independently(
    inherited: Option<Box<Inherited>>,
    main: impl FnOnce(CFunction) -> Opaque + Send,
) -> impl FnOnce(CFunction) -> Opaque + Send {
    move |routine| {
        own_state::begin(inherited);
        let result = main(routine);
        own_state::end();
        result
    }
}

/// The hooks for a C thread: `announce` receives its id before it starts, and its exit wakes
/// whoever waits for it.
#[inline(always)]
pub(crate) fn spawn_hooks(
    routine: arachne_routine,
    announce: impl FnOnce(RawThread),
) -> Result<SpawnHooks<impl FnOnce(RawThread), impl FnOnce() + Send + 'static>> {
    let announce = move |thread| {
        announce(thread);
        sanitizers::release(Event::Start.of(thread));
    };
    Ok(SpawnHooks {
        routine: routine.required("the thread's routine")?,
        announce,
        at_end: exit::mark_ended,
    })
}

/// The closure of a thread that passes `argument` to its routine.
#[inline(always)]
pub(crate) fn thread_body(argument: *mut c_void) -> impl FnOnce(CFunction) -> Opaque + Send {
    let argument = Opaque(argument);
    move |routine| run(routine, argument.get())
}

/// Runs a thread's routine, and then the destructors of its keys.
#[inline(always)]
fn run(routine: CFunction, argument: *mut c_void) -> Opaque {
    sanitizers::run_thread(
        #[inline(always)]
        || {
            // SAFETY: F1.
            let result = Opaque(unsafe { call_or_terminate(routine, argument) });
            keys::run_destructors();
            result
        },
    )
}
