//! The shedder, in front of a simulated server with one queue.

use std::time::Duration;

use arachne_policy::{Arrival, Priority, Shedder};

const TARGET: Duration = Duration::from_millis(5);
const SERVICE: Duration = Duration::from_micros(100);

/// Serves requests that arrive at these times. Returns the delay of each, or `None` if it is refused.
fn serve(arrivals: impl Iterator<Item = Duration>, has_room: bool) -> Vec<Option<Duration>> {
    let (mut shedder, mut now) = (Shedder::new(TARGET), Duration::ZERO);
    let start = |arrived| {
        now = now.max(arrived);
        let mut arrival = Arrival::new(now, now - arrived);
        arrival.has_room = has_room;
        shedder.admit(arrival).then(|| (now += SERVICE, arrival.delay).1)
    };
    arrivals.map(start).collect()
}

fn steadily(load: f64, seconds: f64) -> impl Iterator<Item = Duration> {
    let times = (0..).map(move |count| SERVICE.mul_f64(f64::from(count) / load));
    times.take_while(move |time| time.as_secs_f64() < seconds)
}

#[test]
fn bursts_that_drain_are_served_whole() {
    let bursts = (0..20).flat_map(|burst| [Duration::from_millis(100 * burst); 400]);
    assert!(serve(bursts, false).iter().all(Option::is_some));
}

#[test]
fn under_overload_the_capacity_goes_to_requests_that_are_in_time() {
    for load in [1.2, 2.0, 10.0] {
        let in_time = serve(steadily(load, 4.0), false).into_iter().flatten();
        let share = in_time.filter(|&delay| delay <= TARGET).count() as f64 / 40_000.0;
        assert!(share > 0.97, "{share} at {load}");
    }
}

#[test]
fn it_waits_longer_while_a_core_may_come_and_stops_with_the_overload() {
    let first_refusal =
        |has_room| serve(steadily(2.0, 1.0), has_room).iter().position(Option::is_none);
    assert!(first_refusal(true).unwrap() > 3 * first_refusal(false).unwrap());

    let afterwards = steadily(0.9, 1.0).map(|time| time + Duration::from_secs(1));
    let delays = serve(steadily(2.0, 1.0).chain(afterwards), false);
    assert!(delays[20_100..].iter().all(Option::is_some));
}

#[test]
fn lower_priorities_are_refused_while_a_higher_one_is_shed() {
    let (mut shedder, now) = (Shedder::new(TARGET), Duration::from_secs(1));
    assert!(!shedder.admit(Arrival::new(now, now)));
    let punctual = |priority| {
        let mut arrival = Arrival::new(now, Duration::ZERO);
        arrival.priority = priority;
        shedder.admit(arrival)
    };
    assert_eq!(
        [Priority::High, Priority::Normal, Priority::Low].map(punctual),
        [true, true, false]
    );
}
