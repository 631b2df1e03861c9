//! The table of descriptors that Arachne threads have used, with each one's epoll registration.
//!
//! A plain `close` leaves its entry, which then serves the next file that has the number.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::{io, mem};

use arachne::io::Waitable;

use super::system::{close, option};
use crate::boundary::{Errno, Result, lock};

const SHARDS: usize = 64;

pub(super) type Entry = Arc<Waitable<Descriptor>>;

static ENTRIES: [Mutex<BTreeMap<RawFd, Entry>>; SHARDS] =
    [const { Mutex::new(BTreeMap::new()) }; SHARDS];

pub(super) struct Descriptor {
    fd: RawFd,
    /// Set when the program closes the descriptor while threads are waiting for it. The real
    /// `close` is put off until the last has left, so that none can reach a new file with the same
    /// number.
    is_closing: AtomicBool,
    /// With the cookie of the socket that had it.
    kept_error: Mutex<Option<(u64, Errno)>>,
    /// Held while the descriptor has `O_NONBLOCK` only for one system call.
    pub(super) flags: Mutex<()>,
}

impl Descriptor {
    /// Keeps a socket's error for its next call, since the kernel reports one only once.
    pub(super) fn keep_error(&self, error: Errno) {
        *lock(&self.kept_error) = cookie(self.fd).map(|owner| (owner, error));
    }

    pub(super) fn check_open(&self) -> io::Result<()> {
        if self.is_closing.load(Acquire) {
            Err(io::Error::from_raw_os_error(libc::EBADF))
        } else {
            Ok(())
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: F2; `fd` is not negative. If it is not open, system calls on it merely fail.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if *self.is_closing.get_mut() {
            // SAFETY: F1; the program called `arachne_close` on this descriptor.
            let _ = unsafe { close(self.fd) };
        }
    }
}

fn shard(fd: RawFd) -> &'static Mutex<BTreeMap<RawFd, Entry>> {
    &ENTRIES[fd as usize % SHARDS]
}

pub(super) fn entry(fd: RawFd) -> Result<Entry> {
    let new = || {
        let (is_closing, kept_error, flags) = Default::default();
        Arc::new(Waitable::unchanged(Descriptor { fd, is_closing, kept_error, flags }))
    };
    (fd >= 0)
        .then(|| Arc::clone(lock(shard(fd)).entry(fd).or_insert_with(new)))
        .ok_or(Errno(libc::EBADF))
}

/// Takes the error that [`Descriptor::keep_error`] has kept for the socket `fd`.
pub(super) fn take_error(fd: RawFd) -> Option<Errno> {
    let (owner, error) = lock(&lock(shard(fd)).get(&fd)?.get_ref().kept_error).take()?;
    (cookie(fd) == Some(owner)).then_some(error)
}

/// A number that no other socket has had.
fn cookie(fd: RawFd) -> Option<u64> {
    option(fd, libc::SO_COOKIE, 0).ok()
}

/// Removes the entry for `fd`, and returns whether the caller should close it. If it has waiters,
/// this wakes them and returns false, and the last to leave closes it.
pub(super) fn begin_closing(fd: RawFd) -> bool {
    let entry = lock(shard(fd)).remove(&fd);
    let Some(Err(in_use)) = entry.map(Arc::try_unwrap) else { return true };
    in_use.get_ref().is_closing.store(true, Release);
    in_use.wake_waiters();
    false
}

pub(crate) fn lock_for_fork() -> impl Sized {
    ENTRIES.each_ref().map(lock)
}

/// Empties the table in a forked child, where the threads that were using its entries do not exist.
pub(crate) fn forget_inherited() {
    ENTRIES.iter().for_each(|shard| mem::forget(mem::take(&mut *lock(shard))));
}
