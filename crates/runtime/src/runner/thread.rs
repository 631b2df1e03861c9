//! A runner's kernel thread: how it starts, and how it ends.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{io, mem, panic, process};

use super::Loop;
use super::crew::{Crew, Place};
use crate::sched::Scheduler;
use crate::stack::OverflowWatch;
use crate::sys::affinity::Tid;
use crate::sys::atomics::lock;
use crate::sys::heap;
use crate::worker::{Runner, current};

/// The stack that std gives a kernel thread by default.
const STD_STACK_BYTES: usize = 2 << 20;
/// About what a kernel thread and its runner keep on the heap.
const HEAP_BYTES: usize = 4 << 10;

/// A runner's number, which no other has while this lives.
struct Number(Arc<Scheduler>, usize);

impl Number {
    fn lowest_free(scheduler: &Arc<Scheduler>, least: usize) -> Number {
        let mut taken = lock(&scheduler.runner_numbers);
        let number = least + taken.iter().skip(least).take_while(|&&is_taken| is_taken).count();
        if taken.len() <= number {
            taken.resize(number + 1, false);
        }
        taken[number] = true;
        Number(Arc::clone(scheduler), number)
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        lock(&self.0.runner_numbers)[self.1] = false;
    }
}

/// Starts the runner that is to have this `place`. It has the given `number`, or is a spare.
pub(super) fn spawn(
    crew: &Arc<Crew>,
    scheduler: &Arc<Scheduler>,
    place: Place,
    number: Option<usize>,
) -> io::Result<(Arc<Runner>, JoinHandle<()>)> {
    let watch_overflow = OverflowWatch::prepare(&scheduler.stacks)?;
    // Spares count from above the workers, so that the workers' numbers do not depend on when a takeover happened.
    let reserved =
        Number::lowest_free(scheduler, number.unwrap_or_else(|| 2 * scheduler.layout().max_cores));
    let number = reserved.1;
    let runner = Arc::new(Runner::new(scheduler, &crew.shared, number));
    let (crew, own) = (Arc::clone(crew), Arc::clone(&runner));
    let main = move || {
        let overflow_watch = watch_overflow();
        let Some(has_abandoned_threads) = run(&crew, &own, place) else {
            // This is the child of a fork, where nothing of the runtime may be dropped.
            return mem::forget((overflow_watch, reserved, crew, own));
        };
        drop((overflow_watch, reserved));
        if let Some(control) = own.scheduler.control().filter(|_| own.scheduler.may_pin()) {
            control.forget_thread(Tid::current());
        }
        own.debug_info.set_tid(Tid(0));
        crew.leave(place, !has_abandoned_threads);
        // What a crowd of spares has freed goes back to the kernel when the runtime is next idle.
        heap::note_freed(HEAP_BYTES);
        own.scheduler.review_cores_soon();
        drop((crew, own));
        // They may have lent its thread-locals to other kernel threads, and an exit would free those.
        if has_abandoned_threads {
            loop {
                thread::park();
            }
        }
    };
    let mut builder = thread::Builder::new().name(format!("arachne-{number}"));
    // Tasks run on the runner's own stack.
    let stack_bytes = scheduler.settings.stack_sizes.light.bytes();
    if stack_bytes >= STD_STACK_BYTES {
        builder = builder.stack_size(stack_bytes + STD_STACK_BYTES);
    }
    Ok((runner, scheduler.settings.threads.spawn(builder, main)?))
}

/// Returns whether any light thread is left unfinished on it, or `None` in the child of a fork.
fn run(crew: &Arc<Crew>, runner: &Runner, place: Place) -> Option<bool> {
    crew.enter(place);
    // SAFETY: K7; the runner was made for this thread. W1: nothing unwinds past the call below.
    #[allow(unsafe_code)]
    let mut own = Loop::new(unsafe { runner.install() }, crew, place);
    // Panics of user code are caught before this, so here the runtime itself has failed. Unwinding
    // further would end the kernel thread, and free thread-locals that its threads have lent out.
    if panic::catch_unwind(panic::AssertUnwindSafe(|| own.run())).is_err() {
        process::abort();
    }
    current::uninstall();
    if runner.scheduler.process.is_ancestor() {
        mem::forget(own);
        return None;
    }
    Some(own.lifetimes.live() > 0)
}
