//! The sizes that a stack can have.

use std::num::NonZeroU8;

/// The usable size of a stack: a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StackSize {
    log2: NonZeroU8,
}

impl StackSize {
    /// A smaller stack would save no memory, since untouched pages are not resident, and would
    /// leave no room to print a panic.
    const SMALLEST: usize = 64 << 10;
    const LARGEST: usize = 1 << 30;
    pub(crate) const COUNT: usize = (Self::LARGEST / Self::SMALLEST).ilog2() as usize + 1;

    /// The default for an independent thread, which is that of std's threads.
    pub(crate) const INDEPENDENT: StackSize = StackSize::of(2 << 20);
    /// The default for a light thread. Several such stacks share a page table.
    pub(crate) const LIGHT: StackSize = StackSize::of(256 << 10);
    /// For signal handlers.
    pub(super) const SIGNAL: StackSize = StackSize::of(256 << 10);
    /// Requests outside this range are taken for mistakes, such as a count of kibibytes.
    pub(crate) const ACCEPTED: std::ops::RangeInclusive<usize> = 4096..=Self::LARGEST;

    pub(crate) fn at_least(bytes: usize) -> Option<StackSize> {
        Self::ACCEPTED
            .contains(&bytes)
            .then(|| StackSize::of(bytes.max(Self::SMALLEST).next_power_of_two()))
    }

    const fn of(power_of_two: usize) -> StackSize {
        StackSize { log2: NonZeroU8::new(power_of_two.ilog2() as u8).unwrap() }
    }

    pub(crate) fn bytes(self) -> usize {
        1 << self.log2.get()
    }

    pub(crate) fn index(self) -> usize {
        usize::from(self.log2.get()) - Self::SMALLEST.ilog2() as usize
    }

    /// Every size, in the order of [`index`](Self::index).
    pub(crate) fn all() -> impl Iterator<Item = StackSize> {
        (0..Self::COUNT).map(|index| StackSize::of(Self::SMALLEST << index))
    }
}
