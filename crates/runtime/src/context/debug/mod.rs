//! What dumps, traces, stall reports and the gdb script can see of a context (rule C9).

mod awaited;
pub(super) mod debugger;
mod holder;
mod origin;
mod snapshot;
mod worker_info;

pub(crate) use awaited::Awaited;
pub use awaited::Wait;
pub(crate) use holder::Holder;
pub use origin::Kind;
pub(crate) use origin::{Origin, Site, describe_running};
pub use snapshot::State;
pub(crate) use snapshot::{ContextSnapshot, snapshot_all, snapshot_parked};
pub(crate) use worker_info::WorkerDebugInfo;
