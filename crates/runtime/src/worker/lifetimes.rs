//! Which entry points produce threads that live long.
//!
//! A started thread stays on its worker. If connections opened at idle all started on the one core
//! held then, later load could never use the others. So a worker counts its *residents*, the
//! threads that have paused on it, by entry point. By Little's law, residents that outnumber the
//! last millisecond's departures live longer than a millisecond on average. Later threads of such
//! an entry point are dealt out to all workers in turn, coreless ones included.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use crate::sys::clock::Nanos;

/// Departures lose half their weight every 2^19 ns, so they add up to about a millisecond's.
const HALF_LIFE_BITS: u32 = 19;

#[derive(Default)]
pub(super) struct LifetimeStats {
    by_entry: HashMap<usize, Lineage, BuildHasherDefault<AddressHasher>>,
    /// Has the [`bit`] of each key, so that threads which never pause are spared the look-up.
    filter: u64,
    residents: usize,
}

#[derive(Default)]
struct Lineage {
    residents: usize,
    departures: usize,
    epoch: u64,
    turn: usize,
}

impl LifetimeStats {
    /// If threads of `entry` live long: how many workers onward the next should go.
    #[inline(always)]
    pub(super) fn turn_to_spread(&mut self, entry: usize, now: Nanos) -> Option<usize> {
        let lineage = self.known(entry)?;
        let epoch = now >> HALF_LIFE_BITS;
        lineage.departures >>= epoch.saturating_sub(lineage.epoch).min(63);
        lineage.epoch = epoch;
        (lineage.residents > lineage.departures).then(|| {
            lineage.turn += 1;
            lineage.turn
        })
    }

    /// A thread has paused for the first time.
    #[inline]
    pub(super) fn moved_in(&mut self, entry: usize) {
        self.by_entry.entry(entry).or_default().residents += 1;
        self.filter |= bit(entry);
        self.residents += 1;
    }

    /// A resident has ended.
    #[inline]
    pub(super) fn moved_out(&mut self, entry: usize) {
        let lineage = self.by_entry.entry(entry).or_default();
        lineage.residents -= 1;
        lineage.departures += 1;
        self.residents -= 1;
    }

    /// A thread has ended without a pause.
    #[inline(always)]
    pub(super) fn passed_through(&mut self, entry: usize) {
        if let Some(lineage) = self.known(entry) {
            lineage.departures += 1;
        }
    }

    #[inline(always)]
    fn known(&mut self, entry: usize) -> Option<&mut Lineage> {
        if self.filter & bit(entry) == 0 { None } else { self.by_entry.get_mut(&entry) }
    }

    pub(super) fn has_residents(&self) -> bool {
        self.residents > 0
    }
}

#[inline(always)]
fn bit(entry: usize) -> u64 {
    1 << (entry / 16 % 64)
}

/// The keys are our own code addresses, so one multiplication is hash enough.
#[derive(Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("only addresses are hashed")
    }

    #[inline(always)]
    fn write_usize(&mut self, address: usize) {
        self.0 = (address as u64 >> 4).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::sys::clock::{MICROSECOND, MILLISECOND};

    #[test]
    fn threads_that_stay_are_dealt_out_in_turn() {
        let mut lifetimes = LifetimeStats::default();
        assert_eq!(lifetimes.turn_to_spread(16, 0), None);
        lifetimes.moved_in(16);
        assert_eq!([0; 3].map(|now| lifetimes.turn_to_spread(16, now)), [1, 2, 3].map(Some));
        assert_eq!(lifetimes.turn_to_spread(32, 0), None);
    }

    #[test]
    fn threads_that_block_briefly_stay_put_until_they_pile_up() {
        let mut lifetimes = LifetimeStats::default();
        (0..4).for_each(|_| lifetimes.moved_in(16));
        for step in 0..1000 {
            let spreads = lifetimes.turn_to_spread(16, step * 10 * MICROSECOND).is_some();
            assert_eq!(spreads, step < 4, "{step}");
            lifetimes.moved_in(16);
            lifetimes.moved_out(16);
        }
        assert!(lifetimes.turn_to_spread(16, 20 * MILLISECOND).is_some());
    }
}
