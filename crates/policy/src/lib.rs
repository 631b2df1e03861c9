//! Core policies: which work runs on which cores, and how many cores a program asks for.
//!
//! A [`Policy`] is told of events and responds by editing a [`Plan`]. The runtime carries the plan
//! out and publishes a snapshot of it for spawns to read, so no spawn waits for a policy.
//!
//! Nothing here does I/O or reads a clock. A [`Planner`] drives a policy exactly as the runtime
//! does, so a test can run one for any number of cores:
//!
//! ```
//! use arachne_policy::{Class, CoreId, Plan, Planner, Policy, InvalidSetting};
//!
//! const LOGGING: Class = Class::new(8);
//!
//! /// Holds every core, and keeps logging on the first.
//! struct LogOnFirst;
//!
//! impl Policy for LogOnFirst {
//!     fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
//!         plan.request(plan.max_cores());
//!         plan.share_on(LOGGING, []);
//!         Ok(())
//!     }
//!
//!     fn core_added(&mut self, _: CoreId, plan: &mut Plan) {
//!         plan.share_on(LOGGING, [plan.cores()[0]]);
//!     }
//! }
//!
//! let mut planner = Planner::start(Box::new(LogOnFirst), 0, 256)?;
//! for id in 0..256 {
//!     planner.core_added(CoreId::new(id));
//! }
//! assert_eq!(planner.plan().cores_for(LOGGING), [CoreId::new(0)]);
//! # Ok::<(), InvalidSetting>(())
//! ```

#![forbid(unsafe_code)]

mod class;
mod cores;
mod cpu_location;
mod default;
mod division;
mod estimator;
mod fixed;
mod invalid;
mod load;
mod plan;
mod planner;
mod policy;
mod sets;
mod shedder;
mod stages;
mod standard;

pub use class::{Class, Priority};
pub use cores::{CoreId, CoreUse, Tenant};
pub use cpu_location::CpuLocation;
pub use default::DefaultPolicy;
pub use estimator::Estimator;
pub use fixed::FixedPolicy;
pub use invalid::InvalidSetting;
pub use load::{Load, Sample};
pub use plan::{Placement, Plan};
pub use planner::Planner;
pub use policy::Policy;
pub use sets::SetsPolicy;
pub use shedder::{Arrival, Shedder};
pub use stages::StagePolicy;
