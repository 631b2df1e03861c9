//! What the library knows of each descriptor that an Arachne thread has used.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use arachne::io::Waitable;

use crate::boundary::{Errno, Result, lock};

const SHARDS: usize = 64;

pub(super) type Entry = Arc<Waitable<Descriptor>>;

static ENTRIES: [Mutex<BTreeMap<RawFd, Entry>>; SHARDS] =
    [const { Mutex::new(BTreeMap::new()) }; SHARDS];

pub(super) struct Descriptor {
    fd: RawFd,
    /// The program has closed it. The kernel is told when its last waiter has left, so that none of
    /// them can reach a new file by the same number.
    is_closing: AtomicBool,
}

impl Descriptor {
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
        // SAFETY: F2; it is not negative. If it is not open, the kernel says so.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if *self.is_closing.get_mut() {
            // SAFETY: F1; the program asked for it.
            unsafe { libc::close(self.fd) };
        }
    }
}

fn shard(fd: RawFd) -> &'static Mutex<BTreeMap<RawFd, Entry>> {
    &ENTRIES[fd as usize % SHARDS]
}

pub(super) fn entry(fd: RawFd) -> Result<Entry> {
    let new = || Arc::new(Waitable::unchanged(Descriptor { fd, is_closing: false.into() }));
    (fd >= 0)
        .then(|| Arc::clone(lock(shard(fd)).entry(fd).or_insert_with(new)))
        .ok_or(Errno(libc::EBADF))
}

/// The number may belong to a new file, and its entry be left from a plain `close`.
pub(super) fn forget(fd: RawFd) {
    let mut entries = lock(shard(fd));
    if entries.get(&fd).is_some_and(|entry| Arc::strong_count(entry) == 1) {
        entries.remove(&fd);
    }
}

/// Returns whether the caller is to close the descriptor. If not, it has waiters, and the last of
/// them will.
pub(super) fn begin_closing(fd: RawFd) -> bool {
    let entry = lock(shard(fd)).remove(&fd);
    let Some(Err(in_use)) = entry.map(Arc::try_unwrap) else { return true };
    in_use.get_ref().is_closing.store(true, Release);
    in_use.wake_waiters();
    false
}
