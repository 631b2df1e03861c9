//! Reading a folder a few entries at a time.

use std::fs::DirEntry;
use std::path::Path;
use std::pin::Pin;
use std::{io, vec};

use crate::ops::budget;
use crate::thread::offload;

/// Enough that the trip to the blocking pool is a small part of the time.
const BATCH: usize = 256;

type Batch = (vec::IntoIter<io::Result<DirEntry>>, Option<std::fs::ReadDir>);

/// The entries of a folder, which are read as they are asked for.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// arachne::Runtime::new()?.block_on(async {
///     let mut entries = arachne::fs::ReadDir::open_async(&folder).await?;
///     while let Some(entry) = entries.next_entry().await? {
///         println!("{:?}", entry.file_name());
///     }
///     Ok::<(), std::io::Error>(())
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ReadDir {
    ready: vec::IntoIter<io::Result<DirEntry>>,
    /// The call for the next batch, which starts when it is first polled.
    next: Option<Pin<Box<dyn Future<Output = io::Result<Batch>> + Send + Sync>>>,
}

impl ReadDir {
    /// As [`std::fs::read_dir`].
    pub async fn open_async(path: impl AsRef<Path>) -> io::Result<ReadDir> {
        let path = path.as_ref().to_owned();
        offload(|| std::fs::read_dir(path).map(read_batch)).await.map(ReadDir::of)
    }

    /// The next entry, or `None` after the last. Dropping the future loses no entry.
    pub async fn next_entry(&mut self) -> io::Result<Option<DirEntry>> {
        budget::consume().await;
        if let Some(next) = self.next.as_mut().filter(|_| self.ready.len() == 0) {
            let batch = next.await;
            self.next = None;
            *self = ReadDir::of(batch?);
        }
        self.ready.next().transpose()
    }

    fn of((ready, rest): Batch) -> ReadDir {
        ReadDir { ready, next: rest.map(|rest| Box::pin(offload(|| Ok(read_batch(rest)))) as _) }
    }
}

fn read_batch(mut entries: std::fs::ReadDir) -> Batch {
    let batch: Vec<_> = entries.by_ref().take(BATCH).collect();
    let rest = (batch.len() == BATCH).then_some(entries);
    (batch.into_iter(), rest)
}

debug_as!(ReadDir);
