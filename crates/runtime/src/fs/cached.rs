//! The part of a read that the page cache can serve, which is done on the worker.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::page_cache;

/// Copying more than this would hold up the worker for longer than the pool takes.
pub(super) const LARGEST_READ: usize = 256 << 10;

const UNKNOWN: u8 = 0;
const SUPPORTED: u8 = 1;
const UNSUPPORTED: u8 = 2;

/// Remembers whether one file can be read in this way.
#[derive(Default)]
pub(super) struct CachedReads(AtomicU8);

impl CachedReads {
    /// Fills `buffer` from `offset`, or else from the cursor, up to the end of the file. Returns the count,
    /// which is an `Err` if the rest must be read on the pool.
    #[inline]
    pub(super) fn read(
        &self,
        file: &File,
        buffer: &mut [u8],
        offset: Option<u64>,
    ) -> Result<usize, usize> {
        let is_in_range = offset.is_none_or(|offset| offset < 1 << 62);
        if !(1..=LARGEST_READ).contains(&buffer.len()) || !is_in_range || !self.is_supported(file) {
            return Err(0);
        }
        let mut count = 0;
        while count < buffer.len() {
            let at = offset.map(|start| start as i64 + count as i64);
            match page_cache::read(file, &mut buffer[count..], at) {
                Ok(0) => break,
                Ok(more) => count += more,
                Err(error) => {
                    // The pool reports any error that is real.
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
                        self.0.store(UNSUPPORTED, Relaxed);
                    }
                    return Err(count);
                }
            }
        }
        Ok(count)
    }

    #[inline]
    fn is_supported(&self, file: &File) -> bool {
        if self.0.load(Relaxed) == UNKNOWN {
            self.0.store(if page_cache::can_read(file) { SUPPORTED } else { UNSUPPORTED }, Relaxed);
        }
        self.0.load(Relaxed) == SUPPORTED
    }
}
