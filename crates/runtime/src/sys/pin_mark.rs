//! A mark on pinned workers, which the threads and processes that they start inherit.
//!
//! Those also inherit the worker's single CPU. The mark tells them from threads that the program has
//! pinned on purpose. It is a blocked `SIGSTKFLT`, which the kernel never sends, and which `/proc`
//! shows to other threads.

use std::fs;

use nix::sys::signal::{SigSet, Signal};

use super::affinity::Tid;

/// The signal that a pinned worker blocks.
pub const MARK: Signal = Signal::SIGSTKFLT;
/// A thread that blocks this too has blocked every signal, and its mask says nothing.
const NEVER_BLOCKED_ALONE: Signal = Signal::SIGILL;

pub(crate) fn set_on_caller() {
    let _ = SigSet::from(MARK).thread_block();
}

/// It is async-signal-safe.
pub(crate) fn clear_on_caller() {
    let _ = SigSet::thread_get_mask().and_then(|mask| without(mask).thread_set_mask());
}

pub(crate) fn with(mut mask: SigSet) -> SigSet {
    mask.add(MARK);
    mask
}

pub(crate) fn without(mut mask: SigSet) -> SigSet {
    if !mask.contains(NEVER_BLOCKED_ALONE) {
        mask.remove(MARK);
    }
    mask
}

/// Returns `None` if the thread blocks every signal, as it does until libc has finished starting it.
pub(crate) fn is_on(Tid(thread): Tid) -> Option<bool> {
    let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
    let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:"));
    let blocked = blocked.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).unwrap_or(0);
    let blocks = |signal: Signal| blocked >> (signal as u32 - 1) & 1 != 0;
    (!blocks(NEVER_BLOCKED_ALONE)).then(|| blocks(MARK))
}
