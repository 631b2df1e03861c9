//! Spawning a task with options.

use std::sync::Arc;

use arachne_policy::{Class, InvalidSetting, Priority};

use super::JoinHandle;
use crate::Error;
use crate::context::Origin;
use crate::ops::spawn::{self, FailOn, SpawnOptions, SpawnSlot};
use crate::sched::Scheduler;
use crate::thread::RawJoinHandle;

/// Options for a new task.
///
/// ```
/// use arachne::{Priority, task};
///
/// let priority = arachne::Runtime::new()?.block_on(async {
///     let health = task::Builder::new().name("health").priority(Priority::High);
///     Ok::<_, arachne::Error>(health.spawn(async { arachne::current_priority() })?.await.unwrap())
/// })?;
/// assert_eq!(priority, Priority::High);
/// # Ok::<(), arachne::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until it spawns"]
pub struct Builder {
    name: Option<Arc<String>>,
    class: Class,
    priority: Option<Priority>,
}

impl Builder {
    /// Creates a builder with the options that [`spawn`](super::spawn) uses.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Names the task, for dumps and reports.
    pub fn name(self, name: impl Into<String>) -> Builder {
        Builder { name: Some(Arc::new(name.into())), ..self }
    }

    /// As [`crate::Builder::class`].
    pub fn class(self, class: Class) -> Builder {
        Builder { class, ..self }
    }

    /// As [`crate::Builder::priority`].
    pub fn priority(self, priority: Priority) -> Builder {
        Builder { priority: Some(priority), ..self }
    }

    /// Starts the task on the current runtime.
    ///
    /// # Errors
    /// If there is no runtime or it has shut down, the policy does not know the class, or the class
    /// needs a core of its own and none is available.
    #[track_caller]
    pub fn spawn<F>(self, future: F) -> Result<JoinHandle<F::Output>, Error>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        self.spawn_with(None, future)
    }

    /// Starts the task as [`spawn_local`](super::spawn_local) does, and panics where that would.
    ///
    /// # Errors
    /// If it has been given a class, since it cannot go where the policy would put that.
    #[track_caller]
    pub fn spawn_local<F>(self, future: F) -> Result<JoinHandle<F::Output>, Error>
    where
        F: Future<Output: 'static> + 'static,
    {
        if self.class != Class::NORMAL {
            let reason = "a local task stays with its spawner";
            return Err(InvalidSetting::new("class", self.class, reason).into());
        }
        Ok(super::local::spawn_local_with(self.name, self.priority, future))
    }

    #[track_caller]
    pub(crate) fn spawn_with<F>(
        self,
        runtime: Option<&Arc<Scheduler>>,
        future: F,
    ) -> Result<JoinHandle<F::Output>, Error>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let Builder { name, class, priority } = self;
        let options =
            SpawnOptions { class, priority, fail_on: FailOn::Unavailable, ..SpawnOptions::task() };
        let fill = |future, SpawnSlot { vacant, flags, lease }| {
            let flags = vacant.name_task(flags, name);
            match lease {
                None => vacant.task(flags, future),
                Some(lease) => vacant.task(flags, async move {
                    let _lease = lease;
                    F::into_future(future).await
                }),
            }
        };
        let spawned = spawn::spawn(runtime, options, Origin::caller(), future, fill);
        spawned
            .map(|it| JoinHandle(RawJoinHandle::new(it)))
            .map_err(|(refusal, _)| refusal.into_error())
    }
}
