//! The scheduler: where work goes, and the loop that runs it.
//!
//! One spawn passes through [`spawn`] (choose a worker, fill a context), [`outbox`] (write the
//! lane) and [`run`] (see the slot, take a fiber, start).

pub(crate) mod ambient;
mod blocking;
pub(crate) mod budget;
mod layout;
mod local;
mod mailbox;
#[cfg(all(test, loom))]
mod models;
mod outbox;
mod placement;
mod recorder;
mod run;
mod run_queue;
mod scheduler;
pub(crate) mod spawn;
pub(crate) mod steal;
mod this_worker;
pub(crate) mod wait;
pub(crate) mod wake;
pub(crate) mod waker;
mod worker;

pub(crate) use blocking::BlockingPool;
pub(crate) use layout::{Assignment, ClassSet, Layout, Route};
pub(crate) use mailbox::Mailbox;
pub(crate) use recorder::{Events, Recorder};
pub(crate) use run::{WorkerThread, start_worker};
pub(crate) use scheduler::{CoreControl, Phase, Scheduler, Settings};
pub(crate) use worker::{Activity, Delays, WorkerShared};
