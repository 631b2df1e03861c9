//! Stacks, carved from large mappings.
//!
//! ```text
//! low   | guard | stack  <- grows | guard | stack  <- grows | not carved yet |   high
//! ```
//!
//! Freeing a stack makes no system call. [`StackPool::trim`] returns the memory a little later, when
//! it can often unmap a whole slab at once, and with that its page tables and addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{array, io, mem};

use corosensei::stack::StackPointer;

use super::StackSize;
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, Nanos};
use crate::sys::memory::{self, Mapping};

const SLAB_BYTES: usize = 32 << 20;
/// A slab of donors' stacks is larger, since they are. Otherwise a million would need too many mappings.
const DONOR_SLAB_BYTES: usize = 256 << 20;
/// For about this many stacks of each size, every guard is a mapping of its own, because `gcore`
/// leaves out a mapping that has a guard inside it. Later slabs keep their guards inside where the
/// kernel can, to save mappings.
const SPLIT_STACKS: usize = 4096;
/// Under a limit on address space, stacks leave this much for the heap. A thread can wait for a
/// stack, but a failed allocation aborts the process.
const HEAP_RESERVE: usize = 64 << 20;
/// A slab is trimmed once none of its stacks has been freed for this long.
const SETTLED_AFTER: Nanos = 20 * MILLISECOND;

/// The distance between stacks. It is a whole number of pages at every page size.
#[derive(Clone, Copy)]
pub(crate) struct GuardSize(usize);

impl GuardSize {
    /// Rust probes each page of a large frame, but glibc does not, and its frames reach 64 KiB.
    pub(crate) const FOR_RUST: GuardSize = GuardSize(64 << 10);

    /// C probes only if its compiler is told to, and may have any frame that fits a pthread's stack.
    /// Such guards take no memory, but would soon use up a limit on address space.
    pub(crate) fn for_c() -> GuardSize {
        if memory::has_address_limit() { GuardSize::FOR_RUST } else { GuardSize(8 << 20) }
    }
}

/// One runtime's stacks.
pub(crate) struct StackPool {
    guard: GuardSize,
    /// What each stack has above its size, for a donor.
    headroom: usize,
    sizes: [Mutex<Slabs>; StackSize::COUNT],
}

/// The slabs for one size of stack, each known by its lowest address.
#[derive(Default)]
struct Slabs {
    all: BTreeMap<usize, Slab>,
    with_room: BTreeSet<usize>,
    /// Those that have dirty stacks.
    untrimmed: BTreeSet<usize>,
}

struct Slab {
    mapping: Mapping,
    uncarved: Range<usize>,
    in_use: usize,
    /// The lowest address of each free stack. Only the dirty ones have resident memory.
    clean: Vec<usize>,
    dirty: Vec<usize>,
    last_freed: Nanos,
}

impl StackPool {
    pub(crate) fn new(guard: GuardSize) -> Arc<StackPool> {
        StackPool::with_headroom(guard, 0)
    }

    /// `headroom` is a whole number of pages.
    pub(super) fn with_headroom(guard: GuardSize, headroom: usize) -> Arc<StackPool> {
        Arc::new(StackPool { guard, headroom, sizes: array::from_fn(|_| Mutex::default()) })
    }

    pub(super) fn take(self: &Arc<Self>, size: StackSize) -> io::Result<Stack> {
        let shape = self.shape(size);
        let take = || lock(&self.sizes[size.index()]).take(shape);
        // Slabs of other sizes may be empty, and hold the addresses that this one needs.
        let low = take().or_else(|_| {
            self.trim_settled(Nanos::MAX, Nanos::MAX);
            take()
        })?;
        let high = StackPointer::new(low + shape.bytes()).expect("it is above `low`");
        Ok(Stack { low, high, size, pool: Arc::clone(self) })
    }

    fn shape(&self, size: StackSize) -> Shape {
        let slab = if self.headroom == 0 { SLAB_BYTES } else { DONOR_SLAB_BYTES };
        Shape { guard: self.guard.0, usable: size.bytes() + self.headroom, slab }
    }

    /// Whether a thread that needs a stack of `size` can expect to get one, if only when another
    /// thread ends.
    pub(crate) fn can_provide(self: &Arc<Self>, size: StackSize) -> bool {
        let has_slab = !lock(&self.sizes[size.index()]).all.is_empty();
        has_slab || self.take(size).is_ok()
    }

    pub(crate) fn needs_trim(&self) -> bool {
        self.sizes.iter().any(|slabs| !lock(slabs).untrimmed.is_empty())
    }

    /// Returns the memory of free stacks to the kernel. Returns false if `deadline` cut that short.
    pub(crate) fn trim(&self, now: Nanos, deadline: Nanos) -> bool {
        self.trim_settled(now.saturating_sub(SETTLED_AFTER), deadline)
    }

    /// Trims the slabs that have not had a stack freed since `settled`.
    fn trim_settled(&self, settled: Nanos, deadline: Nanos) -> bool {
        for (slabs, size) in self.sizes.iter().zip(StackSize::all()) {
            let untrimmed = lock(slabs).untrimmed.clone();
            for start in untrimmed {
                if clock::now() >= deadline {
                    return false;
                }
                trim_slab(slabs, start, self.shape(size), settled);
            }
        }
        true
    }
}

/// Makes its system calls without the lock, which workers need to start threads.
fn trim_slab(slabs: &Mutex<Slabs>, start: usize, shape: Shape, settled: Nanos) {
    let mut locked = lock(slabs);
    let Some(slab) = locked.all.get_mut(&start).filter(|slab| slab.last_freed <= settled) else {
        return;
    };
    if slab.in_use == 0 {
        locked.untrimmed.remove(&start);
        locked.with_room.remove(&start);
        let unused = locked.all.remove(&start);
        drop(locked);
        return drop(unused);
    }
    // Counting them as in use keeps the slab mapped meanwhile.
    let dirty = mem::take(&mut slab.dirty);
    slab.in_use += dirty.len();
    if !slab.has_room() {
        locked.with_room.remove(&start);
    }
    locked.untrimmed.remove(&start);
    drop(locked);
    // SAFETY: S1 and S2; the stacks are free, and in no list.
    dirty.iter().for_each(|&low| unsafe { memory::discard(shape.usable(low)) });
    let Slabs { all, with_room, untrimmed } = &mut *lock(slabs);
    if let Some(slab) = all.get_mut(&start).filter(|_| !dirty.is_empty()) {
        slab.in_use -= dirty.len();
        slab.clean.extend(dirty);
        with_room.insert(start);
        untrimmed.extend((slab.in_use == 0).then_some(start));
    }
}

impl Slabs {
    /// Returns a stack's lowest address. Always using the same slabs first lets the others empty.
    fn take(&mut self, shape: Shape) -> io::Result<usize> {
        let start = match self.with_room.last() {
            Some(&start) => start,
            None => self.grow(shape)?,
        };
        let prefer_split = self.all.len() * shape.stacks_per_slab() <= SPLIT_STACKS;
        let slab = self.all.get_mut(&start).expect("a slab with room is listed");
        let low =
            slab.take(shape, prefer_split).inspect_err(|_| _ = self.untrimmed.insert(start))?;
        if !slab.has_room() {
            self.with_room.remove(&start);
        }
        Ok(low)
    }

    fn grow(&mut self, shape: Shape) -> io::Result<usize> {
        let map = |stacks: usize| {
            let mapping = Mapping::for_stacks(stacks * shape.bytes())?;
            Mapping::for_stacks(HEAP_RESERVE).map(|_| mapping)
        };
        let mapping = match map(shape.stacks_per_slab()) {
            Ok(mapping) => mapping,
            // Without a first stack no thread could run, so that one is worth taking the last room for.
            Err(_) if self.all.is_empty() => Mapping::for_stacks(shape.bytes())?,
            Err(_) => map(1)?,
        };
        let (uncarved, start) = (mapping.addresses(), mapping.addresses().start);
        let (clean, dirty) = Default::default();
        self.all.insert(start, Slab { mapping, uncarved, in_use: 0, clean, dirty, last_freed: 0 });
        self.with_room.insert(start);
        Ok(start)
    }

    fn put(&mut self, low: usize) {
        let (&start, slab) = self.all.range_mut(..=low).next_back().expect("a stack has a slab");
        if slab.dirty.is_empty() {
            self.with_room.insert(start);
            self.untrimmed.insert(start);
        }
        slab.dirty.push(low);
        (slab.in_use, slab.last_freed) = (slab.in_use - 1, clock::now());
    }
}

impl Slab {
    fn has_room(&self) -> bool {
        !self.clean.is_empty() || !self.dirty.is_empty() || !self.uncarved.is_empty()
    }

    fn take(&mut self, shape: Shape, prefer_split: bool) -> io::Result<usize> {
        let low = if let Some(low) = self.clean.pop() {
            low
        } else if let Some(low) = self.dirty.pop() {
            // Otherwise a light load could keep for ever what one deep thread once touched.
            // SAFETY: S1 and S2; the stack is free.
            unsafe { memory::discard(shape.usable(low)) };
            low
        } else {
            let low = self.uncarved.start;
            // SAFETY: S1; no stack has been made from these addresses.
            unsafe { self.mapping.install_guard(shape.guard(low), prefer_split) }?;
            self.uncarved.start += shape.bytes();
            low
        };
        self.in_use += 1;
        Ok(low)
    }
}

/// The sizes of a stack's two parts, and of a slab of such stacks.
#[derive(Clone, Copy)]
struct Shape {
    guard: usize,
    usable: usize,
    slab: usize,
}

impl Shape {
    fn bytes(self) -> usize {
        self.guard + self.usable
    }

    fn stacks_per_slab(self) -> usize {
        (self.slab / self.bytes()).max(1)
    }

    fn guard(self, low: usize) -> Range<usize> {
        low..low + self.guard
    }

    fn usable(self, low: usize) -> Range<usize> {
        low + self.guard..low + self.bytes()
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

    /// Keeps a coroutine below `top`.
    pub(super) fn lower_top(&mut self, top: usize) {
        assert!((self.guard().end + self.size.bytes()..=self.high.get()).contains(&top));
        self.high = StackPointer::new(top).expect("it is above the guard");
    }

    pub(super) fn top(&self) -> usize {
        self.high.get()
    }

    pub(super) fn guard(&self) -> Range<usize> {
        self.pool.shape(self.size).guard(self.low)
    }

    pub(super) fn usable(&self) -> Range<usize> {
        self.pool.shape(self.size).usable(self.low)
    }
}

// SAFETY: S1; the range is aligned, and its lowest pages are a guard.
unsafe impl corosensei::stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        self.high
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.low).expect("no mapping starts at address zero")
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        lock(&self.pool.sizes[self.size.index()]).put(self.low);
    }
}
