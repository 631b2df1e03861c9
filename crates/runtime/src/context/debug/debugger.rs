//! The index through which `gdb/arachne.py` finds the contexts. It has a section of its own, so it
//! can be found in a program without symbols. The script depends on the offsets that are asserted
//! here, and on the formats of the state word and of a fiber's header.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::worker_info::WORKER_DEBUG_INFO;
use crate::context::pool::Chunk;
use crate::context::{WorkerDebugInfo, WorkerId};

#[repr(C)]
struct Index {
    /// Must equal the script's `VERSION`. Raise both when any format that the script reads changes.
    version: usize,
    workers: &'static [WorkerDebugInfo; WorkerId::LIMIT],
    chunks: AtomicPtr<&'static Chunk>,
    chunk_count: AtomicUsize,
}

// SAFETY: C9; no other item is placed in a section of this name.
#[unsafe(link_section = ".arachne")]
#[used]
static INDEX: Index = Index {
    version: 3,
    workers: &WORKER_DEBUG_INFO,
    chunks: AtomicPtr::new(ptr::null_mut()),
    chunk_count: AtomicUsize::new(0),
};

#[cfg(not(all(test, loom)))]
const _: () = {
    use std::mem::offset_of;

    use crate::context::Context;
    assert!(offset_of!(Context, next) == 8 && offset_of!(Context, job) == 16);
    assert!(offset_of!(Context, cold.origin) == 64 && offset_of!(Context, cold.name) == 72);
    assert!(size_of::<Chunk>() == 512 * 128 && size_of::<WorkerDebugInfo>() == 128);
};

/// Points the index at the pool's list of chunks. Call it whenever that list changes.
pub(in crate::context) fn publish_chunks(chunks: &[&'static Chunk]) {
    // No code reads the index, so it would be dropped from the program unless its address seemed to
    // escape.
    let index = std::hint::black_box(&INDEX);
    index.chunks.store(chunks.as_ptr().cast_mut(), Relaxed);
    index.chunk_count.store(chunks.len(), Relaxed);
}
