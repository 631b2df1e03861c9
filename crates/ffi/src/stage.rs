//! Running in a stage.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use arachne::stage::Stage;
use arachne::{Builder, Class};

use crate::boundary::{
    Errno, INVALID, Opaque, arachne_routine, cancellable, class_of, or_else, status,
};
use crate::{runtime, thread};
use arachne::internal::join_in_place;

/// Moves the calling thread, which must be movable, to a stage, where it also resumes after each
/// wake-up. Returns the stage or class that it was in before, which is 0 for a normal thread. To
/// leave the stage, call this again with that value. Errors: EPERM if the thread is not movable.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_stage_enter(stage: c_int) -> c_int {
    or_else(-1, || {
        let previous = arachne::internal::current_class();
        match Stage::from(class_of(stage)?).enter() {
            Ok(guard) => std::mem::forget(guard),
            Err(arachne::Error::NotMovable) => return Err(Errno(libc::EPERM)),
            Err(error) => return Err(error.into()),
        }
        Ok(previous.number().into())
    })
}

/// Runs `routine(argument)` as a thread in a stage, and blocks until it ends. Any thread may call
/// it. `result` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_stage_run(
    stage: c_int,
    routine: arachne_routine,
    argument: *mut c_void,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    status(|| {
        let (class, main) = (class_of(stage)?, thread::thread_body(routine, argument)?);
        let class =
            Some(class).filter(|class| Class::OWN.contains(&class.number())).ok_or(INVALID)?;
        let mut thread = arachne::internal::spawn(
            runtime::handle()?,
            Builder::new().class(class),
            main,
            thread::spawn_hooks(routine, drop),
        )?;
        // The routine may be using the caller's stack, so it is cancelled in turn, and waited for.
        let joined = cancellable(|| join_in_place(&mut thread)).unwrap_or_else(|_| {
            thread.cancel();
            arachne::shield(|| thread.join())
        });
        let value: Opaque = joined.map_err(|_| Errno(libc::ESHUTDOWN))?;
        result.map(|result| result.write(value.get()));
        Ok(())
    })
}
