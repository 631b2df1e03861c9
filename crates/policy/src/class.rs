//! The label by which a spawn tells the policy what kind of work it is.

use std::fmt;

/// A kind of work. The policy decides what each class means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class(u8);

impl Class {
    /// Shares cores with other normal work. Every policy knows this class.
    pub const NORMAL: Class = Class(0);
    /// A thread with a core to itself.
    pub const EXCLUSIVE: Class = Class(1);
    /// Runs only while its core has no normal work, and never asks for a core.
    pub const BACKGROUND: Class = Class(2);
    /// As [`EXCLUSIVE`](Self::EXCLUSIVE), and the program keeps the core's hypertwins idle.
    pub const SOLITARY: Class = Class(3);

    /// The class numbers that a policy may define for itself.
    pub const OWN: std::ops::Range<u8> = 8..Class::LIMIT;
    /// One more than the highest class number that a policy can know. No release will change it.
    pub const LIMIT: u8 = 64;

    /// The class with this number. A policy's own classes start at 8; lower numbers are reserved.
    pub const fn new(number: u8) -> Class {
        Class(number)
    }

    /// The number given to [`Class::new`].
    pub const fn number(self) -> u8 {
        self.0
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Class::NORMAL => f.write_str("NORMAL"),
            Class::EXCLUSIVE => f.write_str("EXCLUSIVE"),
            Class::BACKGROUND => f.write_str("BACKGROUND"),
            Class::SOLITARY => f.write_str("SOLITARY"),
            Class(number) => write!(f, "{number}"),
        }
    }
}

/// Which runnable work a core takes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// Runs in the order in which it became runnable.
    #[default]
    Normal,
    /// Runs after normal work.
    ///
    /// A thread or task with this priority still gets one turn in 32, and counts as load. A *class*
    /// with it runs only when its core has nothing else, so it may starve, and is left out of load samples.
    Low,
    /// Runs before normal work, which still gets one turn in 32.
    High,
}
