//! Stacks, carved from large mappings.
//!
//! ```text
//! low   | guard | stack  <- grows | guard | stack  <- grows | not carved yet |   high
//! ```

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{array, io};

use corosensei::stack::StackPointer;

use crate::sys::atomics::lock;
use crate::sys::memory::{self, Mapping};

/// One page would not be enough. Rust probes each page of a large frame, but C may jump past a
/// small guard, and glibc's frames reach 64 KiB. This is also a whole number of pages at every page
/// size.
const GUARD_BYTES: usize = 64 << 10;
const SLAB_BYTES: usize = 32 << 20;
/// In this many slabs of each stack size, every guard is a mapping of its own, because `gcore`
/// leaves out a mapping that has a guard inside it. That covers about 4,000 stacks of the default
/// size. Later slabs keep their guards inside where the kernel can, to save mappings.
const SPLIT_SLABS: usize = 40;

/// The usable size of a stack: a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StackSize {
    doublings: u8,
}

impl StackSize {
    /// A smaller stack would save no memory, since untouched pages are not resident, and would
    /// leave no room to print a panic.
    const SMALLEST: usize = 64 << 10;
    const LARGEST: usize = 1 << 30;
    pub(super) const COUNT: usize = (Self::LARGEST / Self::SMALLEST).ilog2() as usize + 1;

    pub(crate) const DEFAULT: StackSize = StackSize { doublings: 2 };
    /// Requests outside this range are taken for mistakes, such as a count of kibibytes.
    pub(crate) const ACCEPTED: std::ops::RangeInclusive<usize> = 4096..=Self::LARGEST;

    pub(crate) fn at_least(bytes: usize) -> Option<StackSize> {
        Self::ACCEPTED.contains(&bytes).then(|| StackSize {
            doublings: bytes.div_ceil(Self::SMALLEST).next_power_of_two().ilog2() as u8,
        })
    }

    pub(crate) fn bytes(self) -> usize {
        Self::SMALLEST << self.doublings
    }

    pub(super) fn index(self) -> usize {
        self.doublings.into()
    }

    fn with_guard(self) -> usize {
        self.bytes() + GUARD_BYTES
    }
}

/// One runtime's stacks. A free stack in the pool keeps its addresses, but no resident memory.
pub(crate) struct StackPool {
    sizes: [Mutex<Slabs>; StackSize::COUNT],
}

#[derive(Default)]
struct Slabs {
    mappings: Vec<Mapping>,
    uncarved: Range<usize>,
    free: Vec<usize>,
}

impl StackPool {
    pub(crate) fn new() -> Arc<StackPool> {
        Arc::new(StackPool { sizes: array::from_fn(|_| Mutex::default()) })
    }

    pub(super) fn take(self: &Arc<Self>, size: StackSize) -> io::Result<Stack> {
        let mut slabs = lock(&self.sizes[size.index()]);
        let low = match slabs.free.pop() {
            Some(low) => low,
            None => slabs.carve(size.with_guard())?,
        };
        let high = StackPointer::new(low + size.with_guard()).expect("it is above `low`");
        Ok(Stack { low, high, size, pool: Arc::clone(self) })
    }
}

impl Slabs {
    fn carve(&mut self, bytes: usize) -> io::Result<usize> {
        if self.uncarved.is_empty() {
            let mapping = Mapping::for_stacks((SLAB_BYTES / bytes).max(1) * bytes)?;
            self.uncarved = mapping.addresses();
            self.mappings.push(mapping);
        }
        let low = self.uncarved.start;
        // SAFETY: S1; no stack has been made from these addresses.
        unsafe {
            memory::install_guard(low..low + GUARD_BYTES, self.mappings.len() <= SPLIT_SLABS)
        }?;
        self.uncarved.start += bytes;
        Ok(low)
    }
}

pub(super) struct Stack {
    low: usize,
    high: StackPointer,
    size: StackSize,
    pool: Arc<StackPool>,
}

impl Stack {
    pub(super) fn size(&self) -> StackSize {
        self.size
    }

    pub(super) fn guard(&self) -> Range<usize> {
        self.low..self.low + GUARD_BYTES
    }

    pub(super) fn usable(&self) -> Range<usize> {
        self.low + GUARD_BYTES..self.high.get()
    }
}

// SAFETY: S1; the range is page-aligned, and its lowest pages are a guard.
unsafe impl corosensei::stack::Stack for Stack {
    #[inline]
    fn base(&self) -> StackPointer {
        self.high
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.low).expect("no mapping starts at address zero")
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: S1 and S2.
        unsafe { memory::discard(self.usable()) };
        lock(&self.pool.sizes[self.size.index()]).free.push(self.low);
    }
}
