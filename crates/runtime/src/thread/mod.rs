//! Threads: the blocking half of the public interface.

mod builder;
mod cancel;
mod fork_join;
mod handle;
mod join;
mod load;
mod local;
mod on_cancel;
mod pool;
mod scope;
mod spawn;
mod waits;

pub use builder::Builder;
pub(crate) use builder::{checked_stack_size, with_lease};
pub use cancel::{JoinErrorExt, is_cancelled, shield, time_left, with_deadline};
pub use fork_join::join;
pub use handle::{Thread, ThreadId, current, current_core};
pub use join::JoinHandle;
pub(crate) use join::RawJoinHandle;
pub use load::{Overloaded, admit, current_priority};
pub use local::LocalKey;
pub use on_cancel::on_cancel;
pub(crate) use pool::{
    Pool, offload, offload_to, run_blocking_as, run_detached, run_or_leave, spawn_blocking_on,
};
pub use pool::{run_blocking, spawn_blocking};
pub(crate) use scope::run_on;
pub use scope::{Scope, ScopedJoinHandle, scope};
pub use spawn::{Full, spawn, spawn_os_thread, try_spawn};
pub(crate) use spawn::{spawn_continuation, spawn_on, try_spawn_on};
pub use waits::{block, block_timeout, checkpoint, sleep, wait, yield_now};
pub(crate) use waits::{wait_as, wait_for_io};
