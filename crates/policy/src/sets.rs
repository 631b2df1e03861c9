//! The policy that runs classes on separate sets of cores, and sizes each set by its own load.

use std::time::Duration;

use crate::division::{apportion, reassign};
use crate::standard::{cores_for_tenants, declare_classes, seat_tenants};
use crate::{Class, CoreId, Estimator, InvalidSetting, Load, Plan, Policy, Sample, Tenant};

/// Gives each of several classes a set of cores to itself, sized by an [`Estimator`] of its own.
///
/// A core that one set no longer needs goes to another that does, so the program's request changes
/// only when the total does. If it is granted fewer, the sets share them in proportion to their
/// needs, and a class that gets no core runs with normal work.
///
/// ```
/// use arachne_policy::{Class, Estimator, SetsPolicy};
///
/// const REPORTS: Class = Class::new(8);
/// // Requests get room to spare, and long reports are packed tightly on cores of their own.
/// let policy = SetsPolicy::new(Estimator::new().max_utilization(0.5))
///     .with(REPORTS, Estimator::new().load_factor(4.0));
/// ```
#[derive(Clone, Debug)]
pub struct SetsPolicy {
    /// The first set is that of normal work.
    sets: Vec<Set>,
    /// The cores of each set.
    cores: Vec<Vec<CoreId>>,
}

#[derive(Clone, Debug)]
struct Set {
    class: Class,
    estimator: Estimator,
    wanted: usize,
    runnable: f64,
}

impl SetsPolicy {
    /// The policy with one set, for normal work.
    pub fn new(normal: Estimator) -> SetsPolicy {
        SetsPolicy { sets: Vec::new(), cores: Vec::new() }.with(Class::NORMAL, normal)
    }

    /// Adds a set for `class`, which must be in [`Class::OWN`] and have no other set.
    #[must_use]
    pub fn with(mut self, class: Class, estimator: Estimator) -> SetsPolicy {
        self.sets.push(Set { class, estimator, wanted: 0, runnable: 0.0 });
        self.cores.push(Vec::new());
        self
    }

    /// Uses the thresholds of `estimator` for every set, from the next sample on.
    ///
    /// # Errors
    /// If a threshold is out of range. The old ones then stay.
    pub fn set_estimator(&mut self, estimator: Estimator) -> Result<(), InvalidSetting> {
        estimator.validate()?;
        self.sets.iter_mut().for_each(|set| set.estimator = estimator.clone());
        Ok(())
    }

    fn update(&mut self, plan: &mut Plan) {
        seat_tenants(plan);
        let mut counts: Vec<_> = self.sets.iter().map(|set| set.wanted).collect();
        let (wanted, open) = (counts.iter().sum::<usize>(), plan.open_cores());
        plan.request(wanted + cores_for_tenants(plan));
        match open.len().checked_sub(wanted) {
            Some(surplus) => counts[0] += surplus,
            None => {
                counts =
                    apportion(&counts.iter().map(|&it| it as f64).collect::<Vec<_>>(), open.len())
            }
        }
        reassign(&mut self.cores, &counts, &open);
        for (set, cores) in self.sets.iter().zip(&self.cores) {
            plan.share_on(set.class, cores.iter().copied());
        }
        if let Some(&surplus) = self.cores[0].get(self.sets[0].wanted) {
            plan.release_first(surplus);
        }
    }
}

impl Policy for SetsPolicy {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        declare_classes(plan);
        for set in &self.sets[1..] {
            if !Class::OWN.contains(&set.class.number()) || plan.placement(set.class).is_some() {
                let reason = "a set's class must be from 8 to 63, and have no other set";
                return Err(InvalidSetting::new("class", set.class, reason));
            }
            plan.share_on(set.class, []);
        }
        self.sets.iter().try_for_each(|set| set.estimator.validate())
    }

    fn interval(&self) -> Duration {
        self.sets.iter().map(|set| set.estimator.sample_interval()).min().unwrap_or_default()
    }

    fn sample(&mut self, sample: &Sample, plan: &mut Plan) {
        for (set, cores) in self.sets.iter_mut().zip(&self.cores) {
            set.runnable = sample.runnable_in(set.class);
            let mut load: Load = cores.iter().map(|&core| sample.load_on(core)).sum();
            if cores.is_empty() {
                // The class ran on other sets' cores, so estimate its load from its runnable count.
                load = Load::new(set.runnable.min(1.0), set.runnable);
            }
            // The class's own count also includes its work on coreless workers, which the load of
            // its cores misses.
            load.runnable = load.runnable.max(set.runnable);
            set.wanted = set.estimator.estimate(cores.len(), load);
        }
        self.update(plan);
    }

    fn backlog(&mut self, plan: &mut Plan) {
        let sets = self.sets.iter_mut().zip(&self.cores).rev();
        let pressure =
            |(set, cores): &(&mut Set, &Vec<CoreId>)| set.runnable / cores.len().max(1) as f64;
        if let Some((set, cores)) = sets.max_by(|a, b| pressure(a).total_cmp(&pressure(b))) {
            set.wanted = set.estimator.burst(cores.len());
        }
        self.update(plan);
    }

    fn idle(&mut self, plan: &mut Plan) {
        self.sets.iter_mut().for_each(|set| (set.wanted, set.runnable) = (0, 0.0));
        self.update(plan);
    }

    fn core_added(&mut self, _: CoreId, plan: &mut Plan) {
        self.update(plan);
    }

    fn core_removed(&mut self, _: CoreId, plan: &mut Plan) {
        self.update(plan);
    }

    fn tenant_arrived(&mut self, _: Tenant, plan: &mut Plan) {
        self.update(plan);
    }

    fn tenant_left(&mut self, _: Tenant, plan: &mut Plan) {
        self.update(plan);
    }
}
