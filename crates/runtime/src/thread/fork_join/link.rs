//! What a parent and the thread that runs its second half tell each other: who that thread is, that it
//! is cancelled, and that it has ended.

use std::mem::MaybeUninit;
use std::task::Poll;

use crate::Error;
use crate::context::{Awaited, ContextId, WakeReasons};
use crate::ops::interrupt::MayUnwind;
use crate::ops::wait::BlockingScope;
use crate::ops::{interrupt, nesting, wake};
use crate::sys::atomics::UnsafeCell;
use crate::sys::atomics::atomic::AtomicU8;
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Release};

/// The thread has written its id.
const ANNOUNCED: u8 = 1;
const CANCELLED: u8 = 2;
const HAS_RUN: u8 = 4;
/// The thread will not touch the half again.
const RELEASED: u8 = 8;

pub(super) struct Link {
    state: AtomicU8,
    thread: UnsafeCell<MaybeUninit<ContextId>>,
}

impl Link {
    pub(super) fn new() -> Link {
        Link { state: AtomicU8::new(0), thread: UnsafeCell::new(MaybeUninit::uninit()) }
    }

    /// # Safety
    /// H3: the caller owns the half, and calls this once.
    pub(super) unsafe fn announce(&self, thread: ContextId) {
        // SAFETY: H3; the parent reads it only after `ANNOUNCED` is set.
        self.thread.with_mut(|slot| unsafe { slot.write(MaybeUninit::new(thread)) });
        if self.state.fetch_or(ANNOUNCED, AcqRel) & CANCELLED != 0 {
            interrupt::cancel(thread);
        }
    }

    /// # Safety
    /// H3: the caller owns the half, and gives it up. It may be freed before this returns.
    pub(super) unsafe fn release(link: *const Link, parent: ContextId, has_run: bool) {
        // SAFETY: H3, by the caller's promise.
        unsafe { (*link).state.fetch_or(RELEASED | if has_run { HAS_RUN } else { 0 }, Release) };
        wake::schedule(parent.wake(WakeReasons::NOTIFY));
    }

    fn cancel(&self) {
        if self.state.fetch_or(CANCELLED, AcqRel) & ANNOUNCED != 0 {
            // SAFETY: H3; it was written before `ANNOUNCED` was set.
            interrupt::cancel(self.thread.with(|slot| unsafe { (*slot).assume_init() }));
        }
    }

    /// Blocks the parent until the half is released, and returns whether it has run. Its thread is
    /// cancelled if the parent `is_interrupted`, or comes to be.
    pub(super) fn wait(&self, parent: BlockingScope, is_interrupted: bool) -> bool {
        if is_interrupted {
            self.cancel();
        }
        let mut joining = None;
        let poll = || match self.state.load(Acquire) {
            state if state & RELEASED != 0 => Poll::Ready(state & HAS_RUN != 0),
            _ => {
                // Unwinding keeps to H3: the threads of the parent process never run in this one.
                assert!(!parent.current().is_inherited(), "{}", Error::Forked);
                joining.get_or_insert_with(nesting::begin_join);
                Awaited::Scope.pending(self)
            }
        };
        parent.until_borrowers_end(&mut MayUnwind::default(), || self.cancel(), poll)
    }
}

#[cfg(all(test, loom))]
mod models {
    use std::ptr::NonNull;
    use std::rc::Rc;

    use loom::cell::Cell;
    use loom::thread::spawn;

    use super::*;
    use crate::context::Runnable;
    use crate::context::models::{as_kernel_thread, bounded, new_thread};
    use crate::queue::{Fork, Forks};

    #[test]
    fn a_half_is_cancelled_whenever_it_starts_and_its_result_is_seen() {
        bounded(3, || {
            let parent = as_kernel_thread(|| BlockingScope::enter("join"));
            let (runnable, _joiner) = new_thread(());
            let (parent_id, thread) = (parent.current().id(), runnable.id());
            let shared = Rc::new((Link::new(), Cell::new(0)));
            let half = Rc::clone(&shared);
            // SAFETY: H3; this thread is the half's only owner.
            spawn(move || unsafe {
                half.0.announce(thread);
                half.1.set(7);
                Link::release(&half.0, parent_id, true);
            });
            assert!(shared.0.wait(parent, true) && shared.1.get() == 7 && thread.is_cancelled());
        });
    }

    #[test]
    fn a_half_has_one_owner() {
        #[repr(C)]
        struct Half(Fork, Cell<u32>);
        unsafe fn into_thread(fork: NonNull<Fork>) -> Runnable {
            // SAFETY: H3; the model's halves outlive its threads.
            let runs = unsafe { &fork.cast::<Half>().as_ref().1 };
            runs.set(runs.get() + 1);
            new_thread(()).0
        }
        bounded(3, || {
            let forks = Rc::new(Forks::new());
            let victim = Rc::clone(&forks);
            let thief = spawn(move || _ = (victim.steal(), victim.steal()));
            let halves = [(); 2].map(|()| Half(Fork { into_thread }, Cell::new(0)));
            let pointers = halves.each_ref().map(|half| NonNull::from(half).cast());
            // SAFETY: H3, as above.
            let slots = pointers.map(|half| unsafe { forks.push(half) }.unwrap().0);
            for at in [1, 0] {
                if slots[at].reclaim(pointers[at]) {
                    halves[at].1.set(halves[at].1.get() + 1);
                }
                forks.pop();
            }
            thief.join().unwrap();
            assert!(halves.iter().all(|half| half.1.get() == 1) && !forks.is_in_use());
        });
    }
}
