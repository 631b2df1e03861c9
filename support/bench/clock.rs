//! The cheapest clock that is ordered with the instructions around it, and ways to sample with it.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::{Line, scaled};

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn ticks() -> u64 {
    use std::arch::x86_64::{_mm_lfence, _rdtsc};
    // SAFETY: every x86-64 CPU has both instructions.
    unsafe {
        _mm_lfence();
        _rdtsc()
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn ticks() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_nanos() as u64
}

pub fn nanos(ticks_elapsed: u64) -> f64 {
    static PER_TICK: LazyLock<f64> = LazyLock::new(|| {
        let (start, first) = (Instant::now(), ticks());
        crate::spin_for(Duration::from_millis(20));
        start.elapsed().as_nanos() as f64 / (ticks() - first) as f64
    });
    ticks_elapsed as f64 * *PER_TICK
}

static ARRIVED_AT: Line<AtomicU64> = Line(AtomicU64::new(0));

/// Ends the sample that [`hand_offs`] is waiting for.
#[inline(always)]
pub fn arrive() {
    ARRIVED_AT.0.store(ticks(), Release);
}

/// Times `count` hand-offs, each from just before `send` until another thread calls [`arrive`],
/// with a random 1 to 3 µs between them. The caller keeps running throughout. What `send` returns
/// is dropped after the sample.
#[inline(always)]
pub fn hand_offs<T>(count: usize, mut send: impl FnMut() -> T) -> Vec<f64> {
    stamped_hand_offs(count, 1000..3000, |_| send())
}

/// As [`hand_offs`], with `gap` nanoseconds between them. `send` is given the timestamp.
#[inline(always)]
pub fn stamped_hand_offs<T>(
    count: usize,
    gap: std::ops::Range<u64>,
    send: impl FnMut(u64) -> T,
) -> Vec<f64> {
    prepared_hand_offs(count, gap, || (), send)
}

/// As [`stamped_hand_offs`], with a call to `prepare` just before each.
#[inline(always)]
pub fn prepared_hand_offs<T>(
    count: usize,
    gap: std::ops::Range<u64>,
    prepare: impl Fn(),
    mut send: impl FnMut(u64) -> T,
) -> Vec<f64> {
    let (count, warm_up) = (scaled(count), scaled(count / 10));
    let mut samples = Vec::with_capacity(count + warm_up);
    for _ in 0..count + warm_up {
        ARRIVED_AT.0.store(0, Relaxed);
        crate::spin_for(Duration::from_nanos(fastrand::u64(gap.clone())));
        prepare();
        let sent_at = ticks();
        let sent = send(sent_at);
        let arrived_at = loop {
            match ARRIVED_AT.0.load(Acquire) {
                0 => {}
                time => break time,
            }
        };
        drop(sent);
        samples.push(nanos(arrived_at.saturating_sub(sent_at)));
    }
    samples.split_off(warm_up)
}

/// Times operations that are too short to time singly. Each sample is the mean of a batch.
pub struct Laps {
    last: u64,
    samples: Vec<f64>,
    wanted: usize,
}

impl Laps {
    pub fn new(batches: usize) -> Laps {
        let wanted = scaled(batches) + 1;
        Laps { samples: Vec::with_capacity(wanted), last: ticks(), wanted }
    }

    pub fn is_running(&self) -> bool {
        self.samples.len() < self.wanted
    }

    /// Ends a batch of `operations`.
    pub fn lap(&mut self, operations: usize) {
        self.samples.push(nanos(ticks() - self.last) / operations as f64);
        self.last = ticks();
    }

    /// The samples, less the first, which warmed up.
    pub fn finish(mut self) -> Vec<f64> {
        self.samples.split_off(1)
    }
}

/// Samples `batches` of `size` evaluations of `$operation`, each of which counts as `$each`
/// operations. It is a macro so that the operation may await.
#[macro_export]
macro_rules! laps {
    ($batches:expr, $size:expr, $each:expr, $operation:expr) => {{
        let mut laps = $crate::bench::clock::Laps::new($batches);
        while laps.is_running() {
            for _ in 0..$size {
                $operation;
            }
            laps.lap($size * $each);
        }
        laps.finish()
    }};
}
