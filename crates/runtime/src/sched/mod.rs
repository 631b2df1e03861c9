//! The state of a runtime and of its workers that any thread may use.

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
pub(crate) use mailbox::Mailbox;
pub(crate) use placement::BACKLOG;
pub(crate) use recorder::{Events, Recorder, Turns};
pub(crate) use scheduler::{CoreControl, Phase, Scheduler, Settings};
pub(crate) use shared::{MAX_LANES, WorkerShared};
pub(crate) use shortages::{FiberKind, StackSizes};
pub(crate) use simulation::{DEADLOCKED_AFTER, Simulation};
pub(crate) use stats::{Activity, Delays, STUCK, Times};
pub(crate) use takeover::{LONG_TURN, Takeover, TakeoverSetting};
pub use tokio::TokioMetrics;
pub(crate) use tokio::{HostedTokio, TokioBatches, TokioProgress};
