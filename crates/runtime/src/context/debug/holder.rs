//! Who holds a lock, for dumps.

use std::io::IoSliceMut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::context::ContextId;

/// The first field of a lock.
#[repr(transparent)]
pub(crate) struct Holder(AtomicUsize);

impl Holder {
    pub(crate) const fn new() -> Holder {
        Holder(AtomicUsize::new(0))
    }

    #[inline(always)]
    pub(crate) fn set(&self, holder: Option<ContextId>) {
        self.0.store(holder.map_or(0, |it| it.to_word().addr()), Relaxed);
    }

    /// Reads the one at `address`, as a debugger would, since the lock may have been freed.
    pub(super) fn peek(address: usize) -> Option<usize> {
        let mut word = [0; size_of::<usize>()];
        let from = RemoteIoVec { base: address, len: word.len() };
        process_vm_readv(Pid::this(), &mut [IoSliceMut::new(&mut word)], &[from]).ok()?;
        Some(usize::from_ne_bytes(word))
    }
}
