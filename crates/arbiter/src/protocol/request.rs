//! Packs the cores wanted at all eight priorities into one word, so that a change is atomic.
//!
//! The low byte has a bit for each priority at which cores are wanted. The other 56 bits are
//! divided evenly among those priorities, highest first, and hold the numbers.

use crate::{CpuList, Priority};

const NUMBER_BITS: u32 = u64::BITS - Priority::COUNT as u32;

/// For each priority in `levels`: its index, and the position and mask of its number.
fn fields(levels: u8) -> impl Iterator<Item = (usize, u32, u64)> {
    let width = NUMBER_BITS / levels.count_ones().max(1);
    let present = (0..Priority::COUNT).filter(move |level| levels >> level & 1 != 0);
    present
        .zip(0..)
        .map(move |(level, nth)| (level, Priority::COUNT as u32 + nth * width, (1 << width) - 1))
}

/// A number too large for its field saturates. With up to five priorities, a field holds more CPUs
/// than the arbiter supports.
pub(super) fn pack(cores: [usize; Priority::COUNT]) -> u64 {
    let levels = cores.iter().rev().fold(0, |levels, &wanted| levels << 1 | u8::from(wanted > 0));
    fields(levels).fold(levels.into(), |word, (level, shift, mask)| {
        word | mask.min(cores[level].min(CpuList::LIMIT) as u64) << shift
    })
}

pub(super) fn unpack(word: u64) -> [usize; Priority::COUNT] {
    let mut cores = [0; Priority::COUNT];
    for (level, shift, mask) in fields(word as u8) {
        cores[level] = (word >> shift & mask).min(CpuList::LIMIT as u64) as usize;
    }
    cores
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_set_of_priorities_comes_back_up_to_its_limit() {
        for levels in 0..=u8::MAX {
            let at_each = |cores: &dyn Fn(usize) -> usize| {
                std::array::from_fn(|level| if levels >> level & 1 != 0 { cores(level) } else { 0 })
            };
            let limit = match levels.count_ones() {
                ..=5 => 1024,
                6 => 511,
                7 => 255,
                _ => 127,
            };
            for cores in [at_each(&|level| level + 1), at_each(&|level| limit - level)] {
                assert_eq!(unpack(pack(cores)), cores);
            }
            assert_eq!(unpack(pack(at_each(&|_| usize::MAX))), at_each(&|_| limit));
        }
    }
}
