//! An open file.

use std::fmt;
use std::fs::{Metadata, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use super::cached::{CachedReads, LARGEST_READ};
use crate::ops::wait::BlockingScope;
use crate::ops::{budget, interrupt};
use crate::sync::{Mutex, MutexGuard};
use crate::thread::{offload, run_blocking_as};

/// An open file, whose calls go to the blocking pool, except for reads of cached data. Wrap it in a
/// `BufWriter` for small writes.
///
/// The futures own their buffers, because the call continues on the pool if its future is dropped.
/// Reading as a future takes an explicit offset, so that a dropped future cannot move the file's
/// cursor past bytes that nobody received.
///
/// With the feature `futures-io` or `tokio-io` it has those crates' traits, which use the cursor. A write
/// through them is ready only once it is done, and one that is dropped before that has written nothing. It is made on the caller's
/// worker. After dropping one of their reads, flush the file
/// before using its own methods.
pub struct File {
    file: Arc<std::fs::File>,
    cached: CachedReads,
    /// A read may take two calls, and another must not come between them.
    reading_at_cursor: AssertUnwindSafe<Mutex<()>>,
    /// The mutex is never locked. It only keeps the file `Sync`.
    #[cfg(any(feature = "futures-io", feature = "tokio-io"))]
    polled: std::sync::Mutex<super::polled::PolledFile>,
}

/// Forwards each listed method of `std::fs::File` to the blocking pool, as a blocking method and as
/// a future.
macro_rules! as_in_std_file {
    ($(fn $name:ident, $future:ident($($argument:ident: $type:ty)?) -> $result:ty;)*) => {$(
        #[doc = concat!("As [`std::fs::File::", stringify!($name), "`].")]
        #[track_caller]
        pub fn $name(&self $(, $argument: $type)?) -> io::Result<$result> {
            let blocking = BlockingScope::enter(stringify!($name));
            run_blocking_as(blocking, || self.file.$name($($argument)?))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") as a future.")]
        pub async fn $future(&self $(, $argument: $type)?) -> io::Result<$result> {
            let file = Arc::clone(&self.file);
            offload(move || file.$name($($argument)?)).await
        }
    )*};
}

impl File {
    /// Opens a file for reading.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> io::Result<File> {
        let path = path.as_ref();
        let blocking = BlockingScope::enter("open");
        run_blocking_as(blocking, || std::fs::File::open(path)).map(File::from)
    }

    /// [`open`](Self::open) as a future.
    pub async fn open_async(path: impl AsRef<Path>) -> io::Result<File> {
        let path = path.as_ref().to_owned();
        offload(move || std::fs::File::open(path)).await.map(File::from)
    }

    /// Opens a file for writing. It is created if it does not exist, and emptied if it does.
    #[track_caller]
    pub fn create(path: impl AsRef<Path>) -> io::Result<File> {
        let path = path.as_ref();
        let blocking = BlockingScope::enter("create");
        run_blocking_as(blocking, || std::fs::File::create(path)).map(File::from)
    }

    /// [`create`](Self::create) as a future.
    pub async fn create_async(path: impl AsRef<Path>) -> io::Result<File> {
        let path = path.as_ref().to_owned();
        offload(move || std::fs::File::create(path)).await.map(File::from)
    }

    /// Opens a file with the given `options`.
    #[track_caller]
    pub fn open_with(path: impl AsRef<Path>, options: &OpenOptions) -> io::Result<File> {
        let path = path.as_ref();
        let blocking = BlockingScope::enter("open_with");
        run_blocking_as(blocking, || options.open(path)).map(File::from)
    }

    /// [`open_with`](Self::open_with) as a future.
    pub async fn open_with_async(
        path: impl AsRef<Path>,
        options: &OpenOptions,
    ) -> io::Result<File> {
        let (path, options) = (path.as_ref().to_owned(), options.clone());
        offload(move || options.open(path)).await.map(File::from)
    }

    as_in_std_file! {
        fn metadata, metadata_async() -> Metadata;
        fn set_len, set_len_async(size: u64) -> ();
        fn sync_all, sync_all_async() -> ();
        fn sync_data, sync_data_async() -> ();
    }

    /// Reads up to `most` bytes from `offset`. It returns fewer only at the end of the file.
    pub async fn read_at_async(&self, most: usize, offset: u64) -> io::Result<Vec<u8>> {
        budget::consume().await;
        let mut bytes = vec![0; if most <= LARGEST_READ { most } else { 0 }];
        let read @ (Ok(count) | Err(count)) =
            self.cached.read(&self.file, &mut bytes, Some(offset));
        bytes.truncate(count);
        if count < most / 2 {
            bytes.shrink_to_fit();
        }
        if read.is_ok() {
            return Ok(bytes);
        }
        let file = Arc::clone(&self.file);
        offload(move || {
            let mut rest = ReadAt(&file, offset + count as u64).take((most - count) as u64);
            rest.read_to_end(&mut bytes).map(|_| bytes)
        })
        .await
    }

    /// One read at `offset`, or else at the cursor.
    #[inline]
    #[track_caller]
    fn read_once(
        &self,
        blocking: BlockingScope,
        buffer: &mut [u8],
        offset: Option<u64>,
    ) -> io::Result<usize> {
        interrupt::check();
        let count = match self.cached.read(&self.file, buffer, offset) {
            Ok(count) => return Ok(count),
            Err(count) => count,
        };
        let read_rest = || match offset {
            Some(offset) => self.file.read_at(&mut buffer[count..], offset + count as u64),
            None => (&*self.file).read(&mut buffer[count..]),
        };
        if count == 0 {
            return run_blocking_as(blocking, read_rest);
        }
        // The bytes so far must reach the caller, whatever happens to the rest.
        Ok(count + interrupt::shield(|| run_blocking_as(blocking, read_rest)).unwrap_or(0))
    }

    /// [`FileExt::write_all_at`] as a future.
    pub async fn write_all_at_async(
        &self,
        bytes: impl Into<Vec<u8>>,
        offset: u64,
    ) -> io::Result<()> {
        let (file, bytes) = (Arc::clone(&self.file), bytes.into());
        offload(move || file.write_all_at(&bytes, offset)).await
    }

    /// [`Write::write_all`] as a future.
    pub async fn write_all_async(&self, bytes: impl Into<Vec<u8>>) -> io::Result<()> {
        let (file, bytes) = (Arc::clone(&self.file), bytes.into());
        offload(move || (&*file).write_all(&bytes)).await
    }

    /// Converts this to a std file.
    ///
    /// # Errors
    /// If a dropped future's call is still using the file, and the descriptor cannot be duplicated.
    pub fn into_std(self) -> io::Result<std::fs::File> {
        Arc::try_unwrap(self.file).or_else(|shared| shared.try_clone())
    }

    #[cfg(any(feature = "futures-io", feature = "tokio-io"))]
    pub(crate) fn polled(&mut self) -> (&mut super::polled::PolledFile, &Arc<std::fs::File>) {
        (self.polled.get_mut().expect("it is never locked"), &self.file)
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("File").field(&self.file).finish()
    }
}

/// Reads a file from an offset onwards, without moving the file's cursor.
struct ReadAt<'a>(&'a std::fs::File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

impl From<std::fs::File> for File {
    fn from(file: std::fs::File) -> File {
        File {
            file: Arc::new(file),
            cached: CachedReads::default(),
            reading_at_cursor: AssertUnwindSafe(Mutex::new(())),
            #[cfg(any(feature = "futures-io", feature = "tokio-io"))]
            polled: Default::default(),
        }
    }
}

impl Read for &File {
    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let blocking = BlockingScope::enter_or("read", "`read_at_async(..).await`");
        let _alone = MutexGuard::uncounted(self.reading_at_cursor.lock());
        self.read_once(blocking, buffer, None)
    }

    #[track_caller]
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let blocking = BlockingScope::enter_or("read_vectored", "`read_at_async(..).await`");
        let _alone = MutexGuard::uncounted(self.reading_at_cursor.lock());
        run_blocking_as(blocking, || (&*self.file).read_vectored(buffers))
    }
}

impl Write for &File {
    #[track_caller]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let blocking = BlockingScope::enter_or("write", "`write_all_async(..).await`");
        run_blocking_as(blocking, || (&*self.file).write(bytes))
    }

    #[track_caller]
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let blocking = BlockingScope::enter_or("write_vectored", "`write_all_async(..).await`");
        run_blocking_as(blocking, || (&*self.file).write_vectored(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

io_by_reference!([] File);

impl FileExt for File {
    #[track_caller]
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let blocking = BlockingScope::enter("read_at");
        self.read_once(blocking, buffer, Some(offset))
    }

    #[track_caller]
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let blocking = BlockingScope::enter_or("write_at", "`write_all_at_async(..).await`");
        run_blocking_as(blocking, || self.file.write_at(bytes, offset))
    }
}

/// A seek only sets an offset in the kernel and does not wait for the disk, so it skips the
/// blocking pool.
impl Seek for &File {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        (&*self.file).seek(position)
    }
}

impl Seek for File {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        (&*self).seek(position)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl AsRawFd for File {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}
