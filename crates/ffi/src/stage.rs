//! Running in a stage.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use arachne::Builder;
use arachne::stage::Stage;

use crate::boundary::{
    Errno, Opaque, arachne_routine, cancellable, class_of, misuse, or_else, own_class_of, status,
};
use crate::sanitizers::{self, Event};
use crate::thread;
use arachne::internal::join_in_place;

/// Moves the calling thread, which must be movable or independent, to a stage, where it also resumes after each
/// wake-up. Returns the stage or class that it was in before, which is 0 for a normal thread. To
/// leave the stage, call this again with that value. Errors: EPERM if the thread is neither.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_stage_enter(stage: c_int) -> c_int {
    or_else(-1, || {
        let previous = arachne::internal::current_class();
        match Stage::from(class_of(stage)?).enter() {
            Ok(guard) => std::mem::forget(guard),
            Err(arachne::Error::NotMovable) => {
                return Err(misuse(
                    libc::EPERM,
                    "only a movable or independent thread can enter a stage",
                ));
            }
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
        let (builder, mut end) = (Builder::new().class(own_class_of(stage)?), 0);
        let hooks = thread::spawn_hooks(routine, |thread| end = Event::End.of(thread))?;
        let main = thread::thread_body(argument);
        let mut thread = thread::spawn(builder, main, hooks)?;
        // The routine may be using the caller's stack, so it is cancelled in turn, and waited for.
        let joined = cancellable(|| join_in_place(&mut thread)).unwrap_or_else(|_| {
            thread.cancel();
            arachne::shield(|| thread.join())
        });
        let value: Opaque = joined.map_err(|_| Errno(libc::ESHUTDOWN))?;
        sanitizers::acquire(end);
        result.map(|result| result.write(value.get()));
        Ok(())
    })
}
