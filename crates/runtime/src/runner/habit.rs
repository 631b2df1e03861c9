//! Remembering which threads keep having long turns. Each turn of such a thread goes to a spare, so it holds up the
//! work on its worker only once, and from then on the kernel schedules it as it would an OS thread.

use crate::context::Runnable;
use crate::sys::affinity::Tid;
use crate::sys::clock::{self, Nanos};
use crate::sys::thread_state::cpu_time;

/// A thread comes back to its worker after this many short turns in a row. One request may have a few around its
/// long one.
const SHORT_TURNS_TO_RETURN: u8 = 8;

/// It is kept in the thread's fiber, as a note that is zero for a thread with short turns.
#[derive(Clone, Copy)]
pub(super) struct Habit {
    turns_left: u8,
    /// Its last long turn was spent on a CPU, and not asleep in the kernel.
    pub(super) computes: bool,
}

impl Habit {
    /// A thread can be resumed only while its habit has been taken.
    pub(super) fn take(thread: &mut Runnable) -> Habit {
        let note = thread.replace_note(0);
        Habit { turns_left: note >> 1, computes: note & 1 != 0 }
    }

    pub(super) fn store(self, thread: &mut Runnable) {
        thread.replace_note(self.turns_left << 1 | u8::from(self.computes && self.turns_left > 0));
    }

    pub(super) fn after_long_turn(computes: bool) -> Habit {
        Habit { turns_left: SHORT_TURNS_TO_RETURN, computes }
    }
}

/// Measures one turn on a spare.
pub(super) struct TurnTimer {
    habit: Habit,
    began: Nanos,
    cpu_time: Nanos,
}

impl TurnTimer {
    pub(super) fn start(habit: Habit) -> TurnTimer {
        TurnTimer { habit, began: clock::now(), cpu_time: cpu_time(Tid(0)) }
    }

    pub(super) fn stop(self, threshold: Nanos) -> Habit {
        if clock::now() - self.began >= threshold {
            Habit::after_long_turn(cpu_time(Tid(0)) - self.cpu_time >= threshold)
        } else {
            Habit { turns_left: self.habit.turns_left.saturating_sub(1), ..self.habit }
        }
    }
}
