//! What the process holds: heap, resident memory, mappings, descriptors and threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use support::{PATIENCE, fixed, hold_until, process};

/// The pool of contexts keeps lists, whose capacities vary.
const HEAP_SLACK: usize = 256 << 10;
/// A runtime's queues, lanes and wheels keep their greatest capacities.
const RUNTIME_SLACK: usize = 16 << 20;
/// The allocator keeps arenas and freed pages, and the C library keeps threads' stacks.
const RESIDENT_SLACK: u64 = 96 << 20;
const MAPPINGS_SLACK: usize = 200;

static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

pub fn heap() -> usize {
    HEAP.load(Relaxed)
}

/// Contexts are never freed, so a new peak would pass for a leak.
pub fn fill_the_pool_of_contexts() {
    let runtime = fixed(1);
    let tasks: Vec<_> = (0..16_000).map(|_| runtime.spawn_task(async {})).collect();
    drop((runtime, tasks));
}

pub fn check_growth_within_a_runtime(at_first: usize) {
    hold_until("the heap is near its first level", || heap() < at_first + RUNTIME_SLACK);
}

#[derive(Clone, Copy)]
pub struct Levels {
    heap: usize,
    resident: u64,
    mappings: usize,
    descriptors: usize,
    threads: usize,
}

impl Levels {
    fn now() -> Levels {
        Levels {
            heap: heap(),
            resident: process::memory("VmRSS"),
            mappings: fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
            descriptors: process::descriptors(),
            threads: fs::read_dir("/proc/self/task").unwrap().count(),
        }
    }

    /// Some of a runtime's threads end just after it is dropped.
    pub fn when_settled() -> Levels {
        process::start_fallback_driver();
        let began = Instant::now();
        loop {
            let threads = process::arachne_threads().into_iter();
            let names: String = threads.flat_map(|it| fs::read_to_string(it + "/comm")).collect();
            if names == "arachne-driver\n" {
                return Levels::now();
            }
            assert!(began.elapsed() < PATIENCE, "threads outlived their runtime:\n{names}");
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn await_return(self) -> Levels {
        let began = Instant::now();
        loop {
            let now = Levels::when_settled();
            if now.heap <= self.heap + HEAP_SLACK
                && now.resident <= self.resident + RESIDENT_SLACK
                && now.mappings <= self.mappings + MAPPINGS_SLACK
                && now.descriptors <= self.descriptors
                && now.threads <= self.threads
            {
                return now;
            }
            assert!(began.elapsed() < PATIENCE, "a leak: from {self} to {now}");
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl fmt::Display for Levels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Levels { heap, resident, mappings, descriptors, threads } = self;
        write!(f, "heap {} KiB, resident {} MiB, ", heap >> 10, resident >> 20)?;
        write!(f, "{mappings} mappings, {descriptors} descriptors, {threads} threads")
    }
}
