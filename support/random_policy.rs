//! A policy for stress tests.

use std::time::Duration;

use arachne::policy::{Class, InvalidSetting, Plan, Policy, Priority, Sample};

/// Several times a millisecond, asks for a random number of cores and changes the use of one.
pub struct RandomPolicy(fastrand::Rng);

impl RandomPolicy {
    pub fn new(seed: u64) -> RandomPolicy {
        RandomPolicy(fastrand::Rng::with_seed(seed))
    }
}

impl Policy for RandomPolicy {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        plan.share(Class::BACKGROUND);
        plan.set_priority(Class::BACKGROUND, Priority::Low);
        Ok(())
    }

    fn interval(&self) -> Duration {
        Duration::from_micros(200)
    }

    fn sample(&mut self, _: &Sample, plan: &mut Plan) {
        plan.request(self.0.usize(..=plan.max_cores()));
        let Some(&core) = self.0.choice(plan.cores()) else { return };
        match self.0.u8(..6) {
            0 => plan.close(core),
            1 => plan.drain(core),
            2 => plan.release_first(core),
            _ => plan.reopen(core),
        }
    }
}
