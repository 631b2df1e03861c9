//! A short, seeded run of each check.

use fastrand::Rng;

use crate::CpuList;
use crate::protocol::{ClientMessage, DaemonMessage, Hello, Slot};

/// Gives `check` valid inputs, those inputs after each of a few mutations, and noise.
fn run(check: fn(&[u8]), rounds: u64, valid: impl Fn(&mut Rng) -> Vec<u8>) {
    for seed in 0..rounds {
        let check = |input: &[u8]| {
            assert!(std::panic::catch_unwind(|| check(input)).is_ok(), "seed {seed}: {input:?}");
        };
        let random = &mut Rng::with_seed(seed);
        let mut input = valid(random);
        check(&input);
        for _ in 0..3 {
            mutate(&mut input, &valid(random), random);
            check(&input);
        }
        check(&(0..random.usize(..200)).map(|_| random.u8(..)).collect::<Vec<_>>());
    }
}

fn mutate(input: &mut Vec<u8>, other: &[u8], random: &mut Rng) {
    let at = random.usize(..=input.len());
    match random.u8(..5) {
        0 if at < input.len() => input[at] ^= 1 << random.u8(..8),
        1 if at < input.len() => _ = input.remove(at),
        2 => input.truncate(at),
        3 => _ = input.splice(at..at, other[random.usize(..=other.len())..].iter().copied()),
        _ => input.insert(at, random.u8(..)),
    }
}

fn one_of<const N: usize>(texts: [&str; N]) -> impl Fn(&mut Rng) -> Vec<u8> {
    move |random| texts[random.usize(..N)].into()
}

#[test]
fn messages() {
    run(super::message, 2000, |random| {
        let (slot, allowed) = (Slot(random.u16(..2048)), CpuList::from_iter(0..random.usize(..99)));
        let hello = Hello {
            no_shared_hypertwins: random.bool(),
            one_numa_node: random.bool(),
            most_boosted: random.u8(..64).checked_sub(1),
            allowed,
        };
        match random.u8(..10) {
            8 => ClientMessage::Wrap { program: random.i32(..) }.encode(),
            0 => ClientMessage::Hello(hello).encode(),
            1 => ClientMessage::Status.encode(),
            2 => ClientMessage::Incompatible(2..=random.u16(..)).encode(),
            3 => ClientMessage::Enroll { slot, thread: random.i32(..) }.encode(),
            4 => ClientMessage::Leave { slot }.encode(),
            5 => DaemonMessage::Refusal("no".into()).encode(),
            6 => DaemonMessage::Welcome { grantable: allowed, allowed }.encode(),
            7 => DaemonMessage::Enrolled.encode(),
            _ => DaemonMessage::Status(b"{}".into()).encode(),
        }
    });
}

#[test]
fn cpu_lists() {
    let lists = ["0-3,8\n", " 5 , 1 - 2,,", "0-99:2/4", "all", "1000-N", "63-64 1023", ""];
    run(super::cpu_list, 500, one_of(lists));
}

#[test]
fn caps() {
    let caps = ["*:priority=6,cores=1", "alice: cores = 4", "0:priority=7", "4294967295:cores=0"];
    run(super::cap, 2000, one_of(caps));
}

#[test]
fn pages() {
    let step = |random: &mut Rng| {
        let (area, index, word) = match random.u8(..4) {
            0 => (0, 0, random.u64(..5) << 8 | 1 << random.u8(..8)),
            1 => (1, random.u8(..4), random.u64(..4)),
            // A reply counts only if it has the serial number of a grant, and those start at 1.
            _ => {
                let (serial, is_released) = (random.u64(1..8), random.u64(..2));
                (2, random.u8(..8), serial << 32 | is_released << 16 | random.u64(..6))
            }
        };
        let choices = random.u8(..) & !0b1100 | area << 2;
        [&[choices, index, 0][..], &word.to_le_bytes()].concat()
    };
    run(super::page, 30, |random| (0..200).flat_map(|_| step(random)).collect());
}
