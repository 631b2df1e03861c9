//! What a scheduler needs to know about a piece of work.

use std::ops::BitOr;

use arachne_policy::{Class, Priority};

/// A context's class, in the low six bits, and the flags below. They are all that a scheduler needs
/// to know, and they travel with the pointer, so it can queue a context without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SchedFlags(pub(super) u16);

impl SchedFlags {
    /// The work cannot leave its worker. See also [`LIGHT`](Self::LIGHT).
    pub(crate) const BOUND: SchedFlags = SchedFlags(1 << 6);
    /// The work's priority. With neither of these it is normal.
    const HIGH: SchedFlags = SchedFlags(1 << 7);
    const LOW: SchedFlags = SchedFlags(1 << 8);
    pub(crate) const PRIORITY: SchedFlags = SchedFlags(Self::HIGH.0 | Self::LOW.0);
    /// The work is a future, and not a thread.
    pub(super) const TASK: SchedFlags = SchedFlags(1 << 9);
    /// The thread has started, so the payload no longer holds its closure.
    pub(super) const STARTED: SchedFlags = SchedFlags(1 << 10);
    /// The thread has a name or a stack size of its own, on the cold cache line.
    pub(super) const CUSTOM: SchedFlags = SchedFlags(1 << 11);
    /// The work runs on a kernel thread's own stack, and waits by sleeping on a futex. On a task that is
    /// parked, it means that a wake-up goes to the task's [`Host`](super::Host).
    pub(super) const KERNEL: SchedFlags = SchedFlags(1 << 12);
    /// The work uses its runner's thread-locals: it is a light thread (C11), or a local task with no host (C10). If
    /// it is `BOUND` too, then only that runner may go on with it.
    pub(crate) const LIGHT: SchedFlags = SchedFlags(1 << 13);
    // The rest matter only until the thread starts, so the state word leaves them out.
    /// The thread must not be forwarded to spread out long-lived threads, because it has been already, or
    /// is half of a join.
    pub(crate) const SPREAD: SchedFlags = SchedFlags(1 << 14);
    /// The thread is `movable`, so it does not become `BOUND` when it starts. It is never `SPREAD`.
    pub(crate) const MOVABLE: SchedFlags = SchedFlags(1 << 15);
    pub(crate) const NONE: SchedFlags = SchedFlags(0);
    /// How many of the bits the state word keeps.
    pub(super) const BITS: u32 = 14;

    pub(crate) fn of(class: Class) -> SchedFlags {
        SchedFlags((class.number() % Class::LIMIT).into())
    }

    pub(crate) fn class(self) -> Class {
        Class::new(self.0 as u8 % Class::LIMIT)
    }

    /// Whether any flag of `other` is set.
    pub(crate) fn has(self, other: SchedFlags) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) fn is_task(self) -> bool {
        self.has(SchedFlags::TASK)
    }

    pub(crate) fn is_started_thread(self) -> bool {
        self.has(SchedFlags::STARTED)
    }

    /// Whether every flag of `other` is set.
    pub(crate) fn has_all(self, other: SchedFlags) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether it is bound to its runner, and of normal priority.
    pub(crate) fn is_plainly_bound(self) -> bool {
        let bound = SchedFlags::BOUND | SchedFlags::LIGHT;
        self.only(bound | SchedFlags::PRIORITY) == bound
    }

    /// These flags, with only those of `wanted` kept.
    pub(super) fn only(self, wanted: SchedFlags) -> SchedFlags {
        SchedFlags(self.0 & wanted.0)
    }

    pub(super) fn without(self, unwanted: SchedFlags) -> SchedFlags {
        SchedFlags(self.0 & !unwanted.0)
    }

    pub(crate) fn level(self) -> Level {
        match self.only(SchedFlags::PRIORITY) {
            SchedFlags::HIGH => Level::High,
            SchedFlags::LOW => Level::Low,
            _ => Level::Normal,
        }
    }
}

impl From<Priority> for SchedFlags {
    #[inline]
    fn from(priority: Priority) -> SchedFlags {
        match priority {
            Priority::High => SchedFlags::HIGH,
            Priority::Low => SchedFlags::LOW,
            _ => SchedFlags::NONE,
        }
    }
}

/// A [`Priority`] as an index, highest first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    High,
    Normal,
    Low,
}

impl Level {
    pub(crate) const ALL: [Level; 3] = [Level::High, Level::Normal, Level::Low];
    pub(crate) const COUNT: usize = Level::ALL.len();
}

impl From<Level> for Priority {
    fn from(level: Level) -> Priority {
        [Priority::High, Priority::Normal, Priority::Low][level as usize]
    }
}

impl BitOr for SchedFlags {
    type Output = SchedFlags;

    fn bitor(self, other: SchedFlags) -> SchedFlags {
        SchedFlags(self.0 | other.0)
    }
}
