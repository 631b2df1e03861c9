//! Running each part of a program on cores of its own, so that each core's caches hold one part's
//! code and data.
//!
//! A [`StagePolicy`] names the stages and divides the cores among them. Work moves to a core of its
//! stage, which costs a few cache misses. That is worthwhile when each stage nearly fills a core's
//! private cache, and a request spends microseconds in each stage.
//!
//! ```
//! use arachne::policy::StagePolicy;
//! use arachne::stage::Stage;
//!
//! let mut policy = StagePolicy::default();
//! let (parse, execute) = (Stage::add(&mut policy, "parse")?, Stage::add(&mut policy, "execute")?);
//! let runtime = arachne::Runtime::builder().policy(policy).build()?;
//!
//! // A task moves between stages.
//! let answer = runtime.spawn_task(async move {
//!     let _parsing = parse.enter_async().await;
//!     let number: u32 = "21".parse().unwrap();
//!     let _executing = execute.enter_async().await;
//!     number * 2
//! });
//! // A thread can do that too, or send a closure to the stage.
//! let text = String::from("42");
//! assert_eq!(runtime.run(|| parse.run(|| text.parse())), Ok(arachne::wait(answer).unwrap()));
//! # Ok::<(), arachne::Error>(())
//! ```

use std::panic;

use arachne_policy::{InvalidSetting, StagePolicy};

use crate::context::{ContextId, Origin, current};
use crate::ops::ambient;
use crate::ops::wait::BlockingScope;
use crate::{Builder, Class, Error, task};

/// A part of a program that has cores of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stage(Class);

impl Stage {
    /// Adds a stage to a policy. Do this before building a runtime with the policy.
    ///
    /// # Errors
    /// As [`StagePolicy::add`].
    pub fn add(policy: &mut StagePolicy, name: &str) -> Result<Stage, InvalidSetting> {
        policy.add(name).map(Stage)
    }

    /// The class of this stage's work. Pass it to [`Builder::class`] to start a thread in the
    /// stage.
    pub fn class(self) -> Class {
        self.0
    }

    /// The stage that the caller is in.
    pub fn current() -> Option<Stage> {
        Some(Stage(current::get().class())).filter(|stage| Class::OWN.contains(&stage.0.number()))
    }

    /// Runs `f`, which may borrow and block, as a thread in this stage, and blocks until it ends.
    ///
    /// # Panics
    /// If `f` panics, if this is called inside a task or outside a runtime, or if the runtime's
    /// policy does not know the stage.
    #[track_caller]
    pub fn run<T: Send>(self, f: impl FnOnce() -> T + Send) -> T {
        BlockingScope::enter_or("run", "`enter_async().await`");
        let (builder, origin) = (Builder::new().class(self.0), Origin::caller());
        let ended = crate::scope(|scope| {
            builder.launch_scoped(scope, origin, f).map(|it| it.join_or_cancel())
        });
        match ended {
            Ok(result) => result.unwrap_or_else(|payload| panic::resume_unwind(payload)),
            Err(error) => panic!("could not run in a stage: {error}"),
        }
    }

    /// Moves the calling thread to this stage. Until
    /// the guard is dropped, the thread resumes on this stage's cores after each wake-up.
    ///
    /// # Errors
    /// If the thread is light and not [`movable`](Builder::movable), was sent to a named core, or
    /// the runtime's policy does not know the stage.
    #[inline(always)]
    #[track_caller]
    pub fn enter(self) -> Result<StageGuard, Error> {
        BlockingScope::enter_without_budget("enter", None);
        let guard = self.switch_class()?;
        current::yield_fiber();
        Ok(guard)
    }

    /// As [`enter`](Self::enter), for a task, or for a thread in [`wait`](crate::wait). It
    /// is the whole task that moves, with any other futures that it is polling.
    ///
    /// # Panics
    /// In the cases where [`enter`](Self::enter) returns an error.
    pub async fn enter_async(self) -> StageGuard {
        let guard =
            self.switch_class().unwrap_or_else(|error| panic!("could not enter a stage: {error}"));
        task::yield_now().await;
        guard
    }

    /// Gives the caller this stage's class. Its worker sends it to the stage when its turn ends.
    #[inline]
    fn switch_class(self) -> Result<StageGuard, Error> {
        let current = current::get();
        if !current.may_move() {
            return Err(Error::NotMovable);
        } else if !ambient::prepare_to_move(self.0) {
            return Err(Error::UnknownClass(self.0));
        }
        current::set_class(self.0);
        Ok(StageGuard { owner: current.id(), previous: current.class() })
    }
}

/// Any class whose work the policy runs on shared cores can be entered as a stage.
impl From<Class> for Stage {
    fn from(class: Class) -> Stage {
        Stage(class)
    }
}

/// Restores the previous stage when it is dropped. A drop never switches threads, so the work moves
/// back only when it next blocks or yields. Guards may be nested. Dropping a guard in another
/// thread or task does nothing.
#[must_use = "dropping it leaves the stage"]
pub struct StageGuard {
    owner: ContextId,
    previous: Class,
}

impl Drop for StageGuard {
    #[inline]
    fn drop(&mut self) {
        if current::get().id() == self.owner {
            current::set_class(self.previous);
        }
    }
}

debug_as!(StageGuard, |it| previous = it.previous);
