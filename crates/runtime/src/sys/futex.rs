//! Sleeping on a word of memory.

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use nix::sys::time::TimeSpec;

pub(crate) type Word = AtomicU32;

/// Sleeps while `word` holds `seen`, up to `timeout`. It may return early.
pub(crate) fn wait(word: &Word, seen: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(TimeSpec::from_duration);
    let timeout = timeout.as_ref().map_or(ptr::null(), |spec| ptr::from_ref(spec.as_ref()));
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: K1.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, seen, timeout) };
}

pub(crate) fn wake(word: &Word) {
    let operation = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: K1.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, i32::MAX) };
}
