//! Kernel threads that each run the turns of one thread, while its worker waits.
//!
//! A thread has a *carrier* if it must not run on a worker's kernel thread: either no thread pointer can be
//! lent in this process, or it has changed something that the kernel keeps for each kernel thread.

use std::cell::OnceCell;
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::{Arc, OnceLock};

use super::affinity::Tid;
use super::atomics::atomic::Ordering::{Acquire, Release, SeqCst};
use super::atomics::{UnsafeCell, atomic};
use super::futex;
use super::thread_word::ThreadWord;

const IDLE: u32 = 0;
const RUNNING: u32 = 1;
const CLOSED: u32 = 2;

thread_local! {
    static WATCH: OnceCell<CarrierWatch> = const { OnceCell::new() };
}

/// Shows other threads which carrier a kernel thread is waiting for.
#[derive(Clone, Default)]
pub(crate) struct CarrierWatch(Arc<AtomicI32>);

impl CarrierWatch {
    pub(crate) fn follow_caller(&self) {
        WATCH.with(|watch| _ = watch.set(self.clone()));
    }

    pub(crate) fn carrier(&self) -> Option<Tid> {
        Some(Tid(self.0.load(SeqCst))).filter(|tid| tid.0 != 0)
    }
}

/// Dropping it ends the carrier's loop.
pub(crate) struct Carrier(Arc<Shared>);

struct Shared {
    tid: OnceLock<Tid>,
    state: atomic::AtomicU32,
    /// Counts the changes of `state`.
    changes: futex::Word,
    /// It belongs to the carrier's thread while the state is [`RUNNING`], and otherwise to the [`Carrier`].
    turn: UnsafeCell<*mut dyn FnMut()>,
}

// SAFETY: K6; one side at a time uses `turn`, and the state orders them.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Carrier {
    /// Also returns the loop that its kernel thread must run.
    pub(crate) fn new() -> (Carrier, impl FnOnce() + Send) {
        let shared = Arc::new(Shared {
            tid: OnceLock::new(),
            state: atomic::AtomicU32::new(IDLE),
            changes: futex::Word::new(0),
            turn: UnsafeCell::new(ptr::null_mut::<fn()>()),
        });
        (Carrier(Arc::clone(&shared)), move || shared.serve())
    }

    /// Runs `turn` on the carrier's kernel thread, as if that were the caller's worker, and waits for it.
    ///
    /// # Safety
    /// K6: `turn` does not unwind, and depends on no thread-local of the caller's but its [`ThreadWord`]s.
    pub(crate) unsafe fn run<R>(&mut self, turn: impl FnOnce() -> R) -> R {
        let (place, mut turn, mut outcome) = (ThreadWord::place(), Some(turn), None);
        let turn: &mut dyn FnMut() = &mut || {
            place.set();
            outcome = turn.take().map(|turn| (turn(), ThreadWord::Context.get::<()>()));
            ThreadWord::leave_place();
        };
        // SAFETY: K6; the state is `IDLE`, and the closure is not used once that is so again.
        self.0.turn.with_mut(|slot| unsafe {
            *slot = std::mem::transmute::<&mut dyn FnMut(), *mut dyn FnMut()>(turn)
        });
        WATCH.with(|watch| {
            if let Some(watch) = watch.get() {
                watch.0.store(self.0.tid.wait().0, SeqCst);
            }
            self.0.enter(RUNNING);
            self.0.wait_while(RUNNING);
            if let Some(watch) = watch.get() {
                watch.0.store(0, SeqCst);
            }
        });
        let (result, context) = outcome.expect("the turn has run");
        ThreadWord::Context.set(context);
        result
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        self.0.enter(CLOSED);
    }
}

impl Shared {
    fn serve(&self) {
        self.tid.get_or_init(Tid::current);
        while self.wait_while(IDLE) == RUNNING {
            // SAFETY: K6; the caller of `run` waits, and so keeps the closure alive.
            self.turn.with(|turn| unsafe { (**turn)() });
            self.enter(IDLE);
        }
    }

    fn enter(&self, state: u32) {
        self.state.store(state, Release);
        self.changes.fetch_add(1, Release);
        futex::wake(&self.changes);
    }

    /// Returns the next state.
    fn wait_while(&self, state: u32) -> u32 {
        loop {
            let changes = self.changes.load(Acquire);
            match self.state.load(Acquire) {
                same if same == state => futex::wait(&self.changes, changes, None),
                next => return next,
            }
        }
    }
}

#[cfg(all(test, loom))]
mod models {
    use loom::cell::Cell;

    use super::*;

    #[test]
    fn each_turn_runs_once_and_sees_what_came_before() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let ((mut carrier, serve), turns) = (Carrier::new(), Cell::new(0));
            let thread = loom::thread::spawn(serve);
            for before in [0, 2] {
                // SAFETY: K6; the turn only uses a cell.
                assert_eq!(unsafe { carrier.run(|| turns.replace(before + 1)) }, before);
                turns.set(turns.get() + 1);
            }
            drop(carrier);
            thread.join().unwrap();
        });
    }
}
