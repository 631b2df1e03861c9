//! A hierarchical timing wheel: constant time to add or remove, and no clock of its own.
//!
//! Time is cut into ticks of about a microsecond. Level `n` has 64 slots of 64^n ticks each, and an
//! entry sits at the level of the highest base-64 digit in which its tick differs from the wheel's.
//! When the wheel reaches a slot, its entries expire or drop to a lower level.

use crate::paged_slab::PagedSlab;
use crate::sys::clock::{NEVER, Nanos};

const TICK_BITS: u32 = 10;
pub(crate) const TIMER_RESOLUTION: Nanos = 1 << TICK_BITS;
const SLOT_BITS: u32 = 6;
const SLOTS: usize = 1 << SLOT_BITS;
const LEVELS: usize = (Nanos::BITS - TICK_BITS).div_ceil(SLOT_BITS) as usize;
const NONE: u32 = u32::MAX;

/// Identifies an entry. It stays valid after the entry expires, until it is passed to `remove`.
pub(super) struct Key(u32);

struct Entry<T> {
    /// `None` once expired.
    value: Option<T>,
    tick: u64,
    slot: u16,
    /// Nobody has its key, so it is removed when it expires.
    is_detached: bool,
    previous: u32,
    next: u32,
}

#[derive(Clone, Copy)]
struct Slot {
    first: u32,
    /// No entry in this slot has an earlier tick. A worker sleeps until this tick. If it slept
    /// until the slot's start, it would wake once for each level that a timer drops through.
    earliest: u64,
}

const EMPTY: Slot = Slot { first: NONE, earliest: u64::MAX };

pub(super) struct Wheel<T> {
    tick: u64,
    occupied: [u64; LEVELS],
    slots: Box<[Slot; LEVELS * SLOTS]>,
    entries: PagedSlab<Entry<T>>,
}

impl<T> Wheel<T> {
    pub(super) fn new() -> Wheel<T> {
        Wheel {
            tick: 0,
            occupied: [0; LEVELS],
            slots: Box::new([EMPTY; LEVELS * SLOTS]),
            entries: PagedSlab::new(),
        }
    }

    pub(super) fn insert(&mut self, deadline: Nanos, value: T) -> Key {
        // Rounding up is what keeps a timer from firing early.
        let tick = deadline.div_ceil(TIMER_RESOLUTION).clamp(self.tick, NEVER >> TICK_BITS);
        let entry = Entry {
            value: Some(value),
            tick,
            slot: 0,
            is_detached: false,
            previous: NONE,
            next: NONE,
        };
        let index = u32::try_from(self.entries.insert(entry)).expect("fewer than 2^32 timers");
        self.link(index);
        Key(index)
    }

    /// Gives up the key of an entry that has not expired.
    pub(super) fn detach(&mut self, Key(index): Key) {
        self.entries[index as usize].is_detached = true;
    }

    /// Returns the value, unless it has expired.
    pub(super) fn remove(&mut self, Key(index): Key) -> Option<T> {
        if self.entries[index as usize].value.is_some() {
            self.unlink(index);
        }
        self.entries.remove(index as usize).value
    }

    /// The value, unless it has expired.
    pub(super) fn get_mut(&mut self, key: &Key) -> Option<&mut T> {
        self.entries[key.0 as usize].value.as_mut()
    }

    /// No entry expires before this. A removal does not update it, so it can be too early.
    pub(super) fn next_deadline(&self) -> Nanos {
        self.first_slot().map_or(NEVER, |slot| self.slots[slot].earliest << TICK_BITS)
    }

    /// Appends the value of every entry that is due at `now` to `expired`.
    pub(super) fn expire(&mut self, now: Nanos, expired: &mut Vec<T>) {
        let due = now >> TICK_BITS;
        while let Some(slot) = self.first_slot().filter(|&slot| self.slots[slot].earliest <= due) {
            let Slot { first: mut index, earliest } = self.clear(slot);
            self.tick = self.tick.max(earliest);
            while let Some(entry) = self.entries.get_mut(index as usize) {
                let next = entry.next;
                if entry.tick <= self.tick {
                    expired.extend(entry.value.take());
                    if entry.is_detached {
                        self.entries.remove(index as usize);
                    }
                } else {
                    self.link(index);
                }
                index = next;
            }
        }
    }

    /// The occupied slot that expires first. That is the lowest slot of the lowest level, because a
    /// lower level holds only earlier entries, and slots that the wheel has passed are empty.
    fn first_slot(&self) -> Option<usize> {
        let level = self.occupied.iter().position(|&slots| slots != 0)?;
        Some(level * SLOTS + self.occupied[level].trailing_zeros() as usize)
    }

    fn link(&mut self, index: u32) {
        let tick = self.entries[index as usize].tick;
        let level = ((tick ^ self.tick) | 1).ilog2() / SLOT_BITS;
        let digit = (tick >> (level * SLOT_BITS)) as usize % SLOTS;
        let position = level as usize * SLOTS + digit;
        self.occupied[level as usize] |= 1 << digit;
        let slot = &mut self.slots[position];
        slot.earliest = slot.earliest.min(tick);
        let next = std::mem::replace(&mut slot.first, index);
        if let Some(neighbour) = self.entries.get_mut(next as usize) {
            neighbour.previous = index;
        }
        let entry = &mut self.entries[index as usize];
        (entry.slot, entry.previous, entry.next) = (position as u16, NONE, next);
    }

    fn unlink(&mut self, index: u32) {
        let Entry { slot, previous, next, .. } = self.entries[index as usize];
        if let Some(neighbour) = self.entries.get_mut(next as usize) {
            neighbour.previous = previous;
        }
        match self.entries.get_mut(previous as usize) {
            Some(neighbour) => neighbour.next = next,
            None if next == NONE => drop(self.clear(slot.into())),
            None => self.slots[usize::from(slot)].first = next,
        }
    }

    fn clear(&mut self, slot: usize) -> Slot {
        self.occupied[slot / SLOTS] &= !(1 << (slot % SLOTS));
        std::mem::replace(&mut self.slots[slot], EMPTY)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Clone, Debug)]
    enum Action {
        Insert(Nanos),
        Remove(usize),
        Advance(Nanos),
    }

    fn action() -> impl Strategy<Value = Action> {
        let span = || (0..64u32, any::<u64>()).prop_map(|(shift, bits)| bits >> shift);
        prop_oneof![
            3 => span().prop_map(Action::Insert),
            1 => any::<usize>().prop_map(Action::Remove),
            2 => span().prop_map(|span| Action::Advance(span >> 12)),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn agrees_with_a_plain_list(actions in prop::collection::vec(action(), 0..300)) {
            const TICK: Nanos = 1 << TICK_BITS;
            let (mut wheel, mut now) = (Wheel::new(), 0u64);
            let mut listed: Vec<(usize, Key, Option<Nanos>)> = Vec::new();
            for (id, action) in actions.into_iter().enumerate() {
                match action {
                    Action::Insert(span) => {
                        let deadline = now.saturating_add(span);
                        listed.push((id, wheel.insert(deadline, id), Some(deadline)));
                    }
                    Action::Remove(_) if listed.is_empty() => {}
                    Action::Remove(which) => {
                        let (id, key, pending) = listed.swap_remove(which % listed.len());
                        prop_assert_eq!(wheel.remove(key), pending.map(|_| id));
                    }
                    Action::Advance(span) => {
                        now += span;
                        let mut expired = Vec::new();
                        wheel.expire(now, &mut expired);
                        for (id, _, pending) in &mut listed {
                            if expired.contains(id) {
                                prop_assert!(pending.take().unwrap() <= now, "early");
                            }
                            prop_assert!(pending.is_none_or(|at| at > now.saturating_sub(TICK) || now < TICK), "late");
                        }
                        prop_assert!(wheel.next_deadline() > now);
                    }
                }
                if let Some(first) = listed.iter().filter_map(|entry| entry.2).min() {
                    prop_assert!(wheel.next_deadline() <= first.saturating_add(TICK));
                }
            }
        }
    }
}
