//! Fetch-and-add, a sharded map and long critical sections, by delegation and by locks, on two cores. Every total is
//! checked.
//!
//! `cargo run --release --example delegation [ROUNDS]`

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

use arachne::delegate::Delegate;
use arachne::sync::SpinLock;
use arachne::{Builder, Runtime};
use support::bench::runtimes::{on_first_core, pinned};
use support::bench::{Comparison, Goal, Line, Table, measure_in_full, two_cpus};

const CALLS: usize = 64_000;
const KEYS: usize = 4096;
const SECTIONS: [(&str, usize); 5] = [
    ("a section of 4 lines", 4),
    ("a section of 16 lines", 16),
    ("a section of 64 lines", 64),
    ("a section of 256 lines", 256),
    ("a section of 1,024 lines", 1024),
];
const ONE_CLIENT: &str = "remote call, one client";

/// Shards of a value, however they are guarded.
trait Shared<T>: Sync {
    fn shards(&self) -> usize;
    fn with<R: Send>(&self, key: usize, f: impl FnOnce(&mut T) -> R + Send) -> R;
}

impl<T: Send> Shared<T> for Delegate<T> {
    fn shards(&self) -> usize {
        Delegate::shards(self).len()
    }

    #[inline(always)]
    fn with<R: Send>(&self, key: usize, f: impl FnOnce(&mut T) -> R + Send) -> R {
        self.shard(key).call(f)
    }
}

macro_rules! locked {
    ($($lock:ty => |$it:ident| $take:expr;)*) => {$(
        impl<T: Send> Shared<T> for Vec<Line<$lock>> {
            fn shards(&self) -> usize {
                self.len()
            }

            #[inline(always)]
            fn with<R: Send>(&self, key: usize, f: impl FnOnce(&mut T) -> R + Send) -> R {
                let $it = &self[key % self.len()].0;
                f(&mut $take)
            }
        }
    )*};
}

locked! {
    Mutex<T> => |lock| lock.lock().unwrap();
    parking_lot::Mutex<T> => |lock| lock.lock();
    SpinLock<T> => |lock| lock.lock();
}

fn locks<L: Default>(shards: usize) -> Vec<Line<L>> {
    (0..shards).map(|_| Line::default()).collect()
}

/// Shares the calls among threads on these cores, and returns the nanoseconds for each.
fn drive(cores: &[usize], clients: usize, call: impl Fn(usize) + Sync) -> Vec<f64> {
    drive_for(CALLS, cores, clients, call)
}

fn drive_for(
    calls: usize,
    cores: &[usize],
    clients: usize,
    call: impl Fn(usize) + Sync,
) -> Vec<f64> {
    // Long enough for a server to reach its core.
    arachne::sleep(std::time::Duration::from_millis(1));
    let (start, each, call) = (Instant::now(), calls / clients, &call);
    arachne::scope(|scope| {
        for (client, &core) in (0..clients).zip(cores.iter().cycle()) {
            let calls = move || (client * each..(client + 1) * each).for_each(call);
            Builder::new().on_core(core).spawn_scoped(scope, calls).unwrap();
        }
    });
    vec![start.elapsed().as_nanos() as f64 / calls as f64]
}

fn add(counter: impl Shared<usize>, cores: &[usize], clients: usize) -> Vec<f64> {
    let time = drive(cores, clients, |_| {
        _ = std::hint::black_box(counter.with(0, |count| std::mem::replace(count, *count + 1)))
    });
    assert_eq!(counter.with(0, |count| *count), CALLS);
    time
}

fn tally(map: impl Shared<HashMap<usize, usize>>) -> Vec<f64> {
    let time = drive(&[0, 1], 64, |call| {
        let key = call.wrapping_mul(0x9E37_79B9) / 64 % KEYS;
        map.with(key, move |map| *map.entry(key).or_default() += 1);
    });
    assert_eq!(
        (0..map.shards())
            .map(|shard| map.with(shard, |map| map.values().sum::<usize>()))
            .sum::<usize>(),
        CALLS
    );
    time
}

/// Each call follows a chain through this many cache lines, and writes to each, as an update of a linked
/// structure does. Between calls, a client has as much work of its own, or one core could do it all.
fn touch(chain: impl Shared<Vec<Line<[usize; 2]>>>, lines: usize) -> Vec<f64> {
    let link = |at: usize| Line([(at * 5 + 3) % lines, 0]);
    chain.with(0, |chain| chain.extend((0..lines).map(link)));
    let walk = |chain: &mut Vec<Line<[usize; 2]>>| {
        (0..lines).fold(0, |at, _| {
            let [next, visits] = &mut chain[at].0;
            *visits += 1;
            *next
        })
    };
    let own: Vec<_> = (0..lines).map(link).collect();
    let calls = CALLS / (lines / 16).clamp(1, 8);
    let time = drive_for(calls, &[0, 1], 64, |_| {
        let start = chain.with(0, walk);
        std::hint::black_box((0..lines).fold(start, |at, _| own[at].0[0]));
    });
    assert!(chain.with(0, |chain| chain.iter().all(|line| line.0[1] == calls)));
    time
}

fn main() {
    let rounds =
        std::env::args().nth(1).map_or(21, |text| text.parse().expect("ROUNDS is a number"));
    measure_in_full();
    support::process::confine_to(&two_cpus());
    let runtime: &Runtime = &pinned(2);
    macro_rules! on_core {
        ($body:expr) => {
            || on_first_core(runtime, || $body)
        };
    }
    macro_rules! with_locks {
        ($row:expr, $shards:expr, |$locks:ident| $body:expr) => {
            $row.with(
                "std",
                on_core!({
                    let $locks = locks::<Mutex<_>>($shards);
                    $body
                }),
            )
            .with(
                "parking_lot",
                on_core!({
                    let $locks = locks::<parking_lot::Mutex<_>>($shards);
                    $body
                }),
            )
            .with(
                "spin lock",
                on_core!({
                    let $locks = locks::<SpinLock<_>>($shards);
                    $body
                }),
            )
        };
    }
    let counter = |core| Delegate::designated(core, 0).unwrap();
    let mut comparison = Comparison::default();
    (comparison.remote(ONE_CLIENT, Goal::LineFloor(Some(3.0))))
        .with("delegated", on_core!(add(counter(1), &[0], 1)));
    (comparison.remote("remote call, 64 clients", Goal::Row(ONE_CLIENT, Some(0.3))))
        .with("delegated", on_core!(add(counter(1), &[0], 64)));
    (comparison.remote("dedicated, 64 clients", Goal::Row(ONE_CLIENT, Some(0.3))))
        .with("delegated", on_core!(add(Delegate::dedicated(0).unwrap(), &[0], 64)));
    let row = comparison.local("local call", Goal::Peer("std", Some(2.0)));
    with_locks!(row.with("delegated", on_core!(add(counter(0), &[0], 1))), 1, |it| add(
        it,
        &[0],
        1
    ));
    let row = comparison.remote("fetch-and-add, 64 clients on both cores", Goal::BestPeer(None));
    with_locks!(row.with("delegated", on_core!(add(counter(1), &[0, 1], 64))), 1, |it| add(
        it,
        &[0, 1],
        64
    ));
    let row = comparison.remote("map of two shards, flat", Goal::BestPeer(None));
    with_locks!(
        row.with("delegated", on_core!(tally(Delegate::flat(|_| HashMap::new()).unwrap()))),
        2,
        |it| tally(it)
    );
    let row =
        comparison.remote("map of two shards, elastic", Goal::Row("map of two shards, flat", None));
    row.with("delegated", on_core!(tally(Delegate::elastic(2, |_| HashMap::new()).unwrap())));

    for (name, lines) in SECTIONS {
        let row = comparison.remote(name, Goal::BestPeer(None));
        let delegate = || Delegate::designated(1, Vec::new()).unwrap();
        row.with("delegated", move || on_first_core(runtime, || touch(delegate(), lines)))
            .with("std", move || on_first_core(runtime, || touch(locks::<Mutex<_>>(1), lines)))
            .with("parking_lot", move || {
                on_first_core(runtime, || touch(locks::<parking_lot::Mutex<_>>(1), lines))
            })
            .with("spin lock", move || {
                on_first_core(runtime, || touch(locks::<SpinLock<_>>(1), lines))
            });
    }

    let mut table = Table::new(&["delegated", "std", "parking_lot", "spin lock", "floor"]);
    comparison.run(rounds, &mut table);
    println!("The time for each call.\n\n{table}");
}
