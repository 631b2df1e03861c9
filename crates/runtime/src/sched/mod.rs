//! The state of a runtime and of its workers that any thread may use.

mod alarm;
mod blocking;
mod given_up;
mod layout;
mod mailbox;
pub(crate) mod placement;
mod recorder;
mod scheduler;
mod shared;
mod shortages;
mod simulation;
mod stats;
mod takeover;
mod tokio;

pub(crate) use blocking::BlockingPool;
pub(crate) use given_up::{Fate, GivenUpCounts};
pub(crate) use layout::{Assignment, ClassSet, Layout, Route};
pub(crate) use mailbox::{CALLS_PER_TURN, Mailbox, OUT_OF_TIME, deferring_unparks};
pub(crate) use recorder::{Events, Recorder, Turns};
pub(crate) use scheduler::{BACKLOG, CoreControl, Phase, Scheduler, Settings};
pub(crate) use shared::WorkerShared;
pub(crate) use shortages::{FiberKind, StackSizes};
pub(crate) use simulation::{DEADLOCKED_AFTER, Simulation};
pub(crate) use stats::{Activity, Delays, StuckFor, Times};
pub(crate) use takeover::{NAP, Takeover, TakeoverSetting};
pub(crate) use tokio::{HostedTokio, TokioProgress};
