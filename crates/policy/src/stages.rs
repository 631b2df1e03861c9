//! The policy that gives each stage of a program its own cores.

use std::time::Duration;

use crate::division::{apportion, reassign};
use crate::{
    Class, CoreId, DefaultPolicy, Estimator, InvalidSetting, Plan, Policy, Sample, Tenant,
};

/// The weight of the latest sample in a stage's smoothed load.
const SMOOTHING: f64 = 0.25;
/// A stage with less than this share of the load gets no core of its own.
const MIN_SHARE: f64 = 0.01;
/// Cores are divided anew only if that would cut the worst shortfall of any stage by more than this
/// many physical cores. Otherwise a spare core would swing between stages of similar load.
const MIN_REDIVISION_GAIN: f64 = 0.5;
/// A stage that shares a physical core moves only if the other stages load its core more than the
/// lightest by this share of the total load.
const MIN_MOVE_GAIN: f64 = 0.1;

/// Holds as many cores as a [`DefaultPolicy`] would, and divides them among stages in proportion to
/// each one's smoothed count of runnable work. Hypertwins go together, since they share their
/// caches.
///
/// With more stages than physical cores, each stage runs on one physical core, which it may share,
/// and the stages are packed to even out the load. Work that is in no stage runs anywhere.
#[derive(Clone, Debug, Default)]
pub struct StagePolicy {
    sizing: DefaultPolicy,
    names: Vec<String>,
    /// For each stage: its smoothed count of runnable work.
    loads: Vec<f64>,
    /// For each stage: its *units*. A unit is a physical core, named by its lowest hypertwin.
    units: Vec<Vec<CoreId>>,
}

impl StagePolicy {
    /// The policy with no stages yet. `sizing` decides how many cores there are.
    pub fn new(sizing: DefaultPolicy) -> StagePolicy {
        StagePolicy { sizing, ..StagePolicy::default() }
    }

    /// Adds a stage, and returns the class of its work.
    ///
    /// # Errors
    /// If the name is taken, or there are 56 stages already.
    pub fn add(&mut self, name: &str) -> Result<Class, InvalidSetting> {
        let invalid = |reason| Err(InvalidSetting::new("stage", format!("{name:?}"), reason));
        if self.class(name).is_some() {
            return invalid("another stage has that name");
        } else if self.names.len() == Class::OWN.len() {
            return invalid("a program can have 56 stages");
        }
        self.names.push(name.to_owned());
        self.loads.push(0.0);
        self.units.push(Vec::new());
        Ok(class_at(self.names.len() - 1))
    }

    /// The class of the stage with this name.
    pub fn class(&self, name: &str) -> Option<Class> {
        self.names.iter().position(|it| it == name).map(class_at)
    }

    /// As [`DefaultPolicy::set_estimator`].
    ///
    /// # Errors
    /// If a threshold is out of range.
    pub fn set_estimator(&mut self, estimator: Estimator) -> Result<(), InvalidSetting> {
        self.sizing.set_estimator(estimator)
    }

    fn divide(&mut self, plan: &mut Plan) {
        let unit_of = |core| plan.twins_of(core).into_iter().fold(core, CoreId::min);
        let cores: Vec<_> =
            plan.open_cores().into_iter().map(|core| (unit_of(core), core)).collect();
        let mut units: Vec<_> = cores.iter().map(|&(unit, _)| unit).collect();
        units.sort_unstable();
        units.dedup();
        self.units.iter_mut().for_each(|held| held.retain(|unit| units.contains(unit)));

        let shares = self.shares();
        if shares.iter().filter(|&&share| share > 0.0).count() <= units.len() {
            self.spread(&shares, &units);
        }
        self.pack(&shares, &units);
        for (stage, held) in self.units.iter().enumerate() {
            let own = cores.iter().filter(|(unit, _)| held.contains(unit)).map(|&(_, core)| core);
            plan.share_on(class_at(stage), own);
        }
    }

    /// Each stage's share of the total load, or zero if it is below [`MIN_SHARE`]. With no load at
    /// all, the shares are equal.
    fn shares(&self) -> Vec<f64> {
        let total: f64 = self.loads.iter().sum();
        let share =
            |&load: &f64| if total > 0.0 { load / total } else { 1.0 / self.loads.len() as f64 };
        self.loads
            .iter()
            .map(share)
            .map(|share| if share < MIN_SHARE { 0.0 } else { share })
            .collect()
    }

    /// Gives each stage that has load some physical cores of its own, in proportion to its share.
    /// The current division stays if it is valid and nearly as good.
    fn spread(&mut self, shares: &[f64], units: &[CoreId]) {
        let loaded = || self.units.iter().zip(shares).filter(|&(_, &share)| share > 0.0);
        let is_owned = |unit| loaded().filter(|(held, _)| held.contains(unit)).count() == 1;
        let shortfall = |share: f64, count: usize| share * units.len() as f64 - count as f64;
        let best = apportion(shares, units.len());
        let shortfall_now =
            loaded().map(|(held, &share)| shortfall(share, held.len())).fold(0.0, f64::max);
        let shortfall_at_best = shares
            .iter()
            .zip(&best)
            .map(|(&share, &count)| shortfall(share, count))
            .fold(0.0, f64::max);
        if !units.iter().all(is_owned)
            || loaded().any(|(held, _)| held.is_empty())
            || shortfall_now - shortfall_at_best > MIN_REDIVISION_GAIN
        {
            reassign(&mut self.units, &best, units);
            return;
        }
        let empty = self.units.iter_mut().zip(shares).filter(|&(_, &share)| share == 0.0);
        empty.for_each(|(held, _)| held.truncate(1));
    }

    /// Puts each stage that has no physical core on the least loaded one, and moves stages between
    /// shared cores to even out the load.
    fn pack(&mut self, shares: &[f64], units: &[CoreId]) {
        if shares.iter().filter(|&&share| share > 0.0).count() > units.len() {
            self.units.iter_mut().for_each(|held| held.truncate(1));
        }
        let mut heaviest_first: Vec<_> = (0..shares.len()).collect();
        heaviest_first.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
        for stage in heaviest_first {
            let weight = |unit: &CoreId| -> f64 {
                let others =
                    (0..shares.len()).filter(|&at| at != stage && self.units[at].contains(unit));
                others.map(|at| shares[at] / self.units[at].len() as f64).sum()
            };
            let Some(lightest) = units.iter().min_by(|a, b| weight(a).total_cmp(&weight(b))) else {
                return;
            };
            let should_move = match &self.units[stage][..] {
                [] => true,
                [only] => shares[stage] > 0.0 && weight(only) - weight(lightest) > MIN_MOVE_GAIN,
                _ => false,
            };
            if should_move {
                self.units[stage] = vec![*lightest];
            }
        }
    }
}

fn class_at(stage: usize) -> Class {
    Class::new(Class::OWN.start + stage as u8)
}

/// Passes an event to the sizing policy, and then divides whatever cores there are.
macro_rules! then_divide {
    ($($event:ident($($argument:ident: $type:ty)?);)*) => {$(
        fn $event(&mut self, $($argument: $type,)? plan: &mut Plan) {
            self.sizing.$event($($argument,)? plan);
            self.divide(plan);
        }
    )*};
}

impl Policy for StagePolicy {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        self.sizing.start(plan).map(|()| self.divide(plan))
    }

    fn interval(&self) -> Duration {
        self.sizing.interval()
    }

    fn sample(&mut self, sample: &Sample, plan: &mut Plan) {
        for (stage, load) in self.loads.iter_mut().enumerate() {
            *load += SMOOTHING * (sample.runnable_in(class_at(stage)) - *load);
        }
        self.sizing.sample(sample, plan);
        self.divide(plan);
    }

    then_divide! {
        core_added(core: CoreId);
        core_removed(core: CoreId);
        backlog();
        idle();
        tenant_arrived(tenant: Tenant);
        tenant_left(tenant: Tenant);
    }
}
