//! The event loop, and the arbiter.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use arachne::policy::{Planner, Policy};
use arachne_arbiter::Priority;
use arachne_arbiter::internal::Topology;
use arachne_arbiter::internal::allocate::{Allocator, Demand};
use hdrhistogram::Histogram;

use crate::load::{MILLISECOND, Offer, PERIOD, Pattern, Time};
use crate::program::{Program, Request};

/// About what the real daemon takes.
const GRANT_DELAY: Time = 40_000;
/// Nothing is counted before this.
const WARM_UP: Time = 400 * MILLISECOND;

pub struct Setup {
    pub cores: usize,
    pub programs: usize,
    pub seed: u64,
}

pub struct Outcome {
    /// From each request's arrival until it starts.
    pub delays: Histogram<u64>,
    pub mean_cores: f64,
    /// Cores gained and lost by one program.
    pub changes_per_second: f64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrival,
    Finish { cpu: usize },
    Sample,
    Allocation,
    WarmedUp,
}

pub fn simulate(
    setup: &Setup,
    pattern: Pattern,
    policy: fn() -> Box<dyn Policy>,
    max_cores: usize,
) -> Outcome {
    let allocator = Allocator::new(&Topology::uniform(1, setup.cores, 1));
    let mut seeds = fastrand::Rng::with_seed(setup.seed);
    let (mut programs, mut offers, mut events) = (Vec::new(), Vec::new(), BinaryHeap::new());
    for index in 0..setup.programs {
        programs.push(Program::new(Planner::start(policy(), 0, max_cores).unwrap(), seeds.u64(..)));
        offers.push(Offer::new(seeds.u64(..), pattern, setup.cores / setup.programs));
        events.extend(
            [(0, index, Event::Arrival), (seeds.u64(1..5 * MILLISECOND), index, Event::Sample)]
                .map(Reverse),
        );
    }
    events.extend([(0, 0, Event::Allocation), (WARM_UP, 0, Event::WarmedUp)].map(Reverse));

    let (mut asked, mut is_allocation_due) = (vec![0; setup.programs], true);
    let (mut held, mut core_time, mut changes, mut last) = (0, 0, 0, 0);
    while let Some(Reverse((now, index, event))) =
        events.pop().filter(|next| next.0.0 < WARM_UP + PERIOD)
    {
        core_time += held * (now - std::mem::replace(&mut last, now));
        let (program, offer, mut touched) =
            (&mut programs[index], &mut offers[index], index..index + 1);
        match event {
            Event::Arrival => {
                program.arrive(Request { arrived: now, service: offer.service_time() }, now);
                events.push(Reverse((offer.next_arrival(now), index, Event::Arrival)));
            }
            Event::Finish { cpu } => program.finish(cpu, now),
            Event::Sample => {
                program.sample(now);
                events.push(Reverse((
                    now + program.planner.interval().as_nanos() as Time,
                    index,
                    Event::Sample,
                )));
            }
            Event::Allocation => {
                let grants = allocator
                    .allocate(&programs.iter().enumerate().map(demand).collect::<Vec<_>>());
                held = grants.iter().map(|cpus| cpus.len() as Time).sum();
                changes += programs
                    .iter_mut()
                    .zip(grants)
                    .map(|(it, cpus)| it.grant(cpus, now))
                    .sum::<usize>();
                (is_allocation_due, touched) = (false, 0..programs.len());
            }
            Event::WarmedUp => {
                programs.iter_mut().for_each(|program| program.delays.reset());
                (core_time, changes) = (0, 0);
            }
        }
        for index in touched {
            let program = &mut programs[index];
            events.extend(
                program
                    .started
                    .drain(..)
                    .map(|(cpu, end)| Reverse((end, index, Event::Finish { cpu }))),
            );
            let request = program.planner.plan().requested();
            if std::mem::replace(&mut asked[index], request) != request
                && !std::mem::replace(&mut is_allocation_due, true)
            {
                events.push(Reverse((now + GRANT_DELAY, 0, Event::Allocation)));
            }
        }
    }
    Outcome {
        delays: programs.into_iter().map(|program| program.delays).sum(),
        mean_cores: core_time as f64 / PERIOD as f64,
        changes_per_second: changes as f64 / setup.programs as f64 / (PERIOD as f64 / 1e9),
    }
}

fn demand((user, program): (usize, &Program)) -> Demand {
    let mut demand =
        Demand::new(user as u32, program.planner.plan().requested(), Priority::DEFAULT);
    demand.current = program.cpus();
    demand
}
