//! Files, by way of the blocking pool.
//!
//! epoll cannot wait for a regular file, so each call here is made on an OS thread while the
//! caller's worker runs other work. That adds two wake-ups, about 15 µs in all. To pay that only
//! once for several calls in a row, pass a closure that uses `std::fs` to
//! [`run_blocking`](crate::run_blocking) or [`spawn_blocking`](crate::spawn_blocking).
//!
//! A [`File`]'s reads of up to 256 KiB skip the pool if the data is in the page cache, and the file system
//! can tell, as ext4, XFS and Btrfs can.
//!
//! Dropping a future does not stop a call that it has started.
//!
//! ```
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("notes");
//! arachne::run(|| {
//!     arachne::fs::write(&path, "silk")?;
//!     assert_eq!(arachne::fs::read_to_string(&path)?, "silk");
//!     Ok::<(), std::io::Error>(())
//! })?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod cached;
mod file;
#[cfg(any(feature = "futures-io", feature = "tokio-io"))]
mod polled;
mod read_dir;

use std::fs::{DirEntry, Metadata, Permissions};
use std::io;
use std::path::{Path, PathBuf};

pub use file::File;
pub use read_dir::ReadDir;

use crate::ops::wait::BlockingScope;
use crate::thread::{offload, run_blocking_as};

/// Forwards each listed function of `std::fs` to the blocking pool, as a blocking function and as a
/// future. Each `$path` is an `impl AsRef<Path>`, which the future copies. `$other` is passed by
/// value.
macro_rules! as_in_std_fs {
    ($(fn $name:ident, $future:ident($($path:ident),+ $(; $other:ident: $type:ty)?) -> $result:ty;)*) => {$(
        #[doc = concat!("As [`std::fs::", stringify!($name), "`].")]
        #[track_caller]
        pub fn $name($($path: impl AsRef<Path>),+ $(, $other: $type)?) -> io::Result<$result> {
            $(let $path = $path.as_ref();)+
            let blocking = BlockingScope::enter(stringify!($name));
            run_blocking_as(blocking, move || std::fs::$name($($path),+ $(, $other)?))
        }

        #[doc = concat!("[`", stringify!($name), "()`] as a future.")]
        pub async fn $future($($path: impl AsRef<Path>),+ $(, $other: $type)?) -> io::Result<$result> {
            $(let $path = $path.as_ref().to_owned();)+
            offload(move || std::fs::$name($($path),+ $(, $other)?)).await
        }
    )*};
}

as_in_std_fs! {
    fn canonicalize, canonicalize_async(path) -> PathBuf;
    fn copy, copy_async(from, to) -> u64;
    fn create_dir, create_dir_async(path) -> ();
    fn create_dir_all, create_dir_all_async(path) -> ();
    fn exists, exists_async(path) -> bool;
    fn hard_link, hard_link_async(original, link) -> ();
    fn metadata, metadata_async(path) -> Metadata;
    fn read, read_async(path) -> Vec<u8>;
    fn read_link, read_link_async(path) -> PathBuf;
    fn read_to_string, read_to_string_async(path) -> String;
    fn remove_dir, remove_dir_async(path) -> ();
    fn remove_dir_all, remove_dir_all_async(path) -> ();
    fn remove_file, remove_file_async(path) -> ();
    fn rename, rename_async(from, to) -> ();
    fn set_permissions, set_permissions_async(path; permissions: Permissions) -> ();
    fn symlink_metadata, symlink_metadata_async(path) -> Metadata;
}

/// As [`std::fs::write`].
#[track_caller]
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
    let (path, contents) = (path.as_ref(), contents.as_ref());
    let blocking = BlockingScope::enter("write");
    run_blocking_as(blocking, || std::fs::write(path, contents))
}

/// [`write()`] as a future.
pub async fn write_async(path: impl AsRef<Path>, contents: impl Into<Vec<u8>>) -> io::Result<()> {
    let (path, contents) = (path.as_ref().to_owned(), contents.into());
    offload(|| std::fs::write(path, contents)).await
}

/// As [`std::fs::read_dir`], but returns all the entries at once.
#[track_caller]
pub fn read_dir(path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>> {
    let path = path.as_ref();
    let blocking = BlockingScope::enter("read_dir");
    run_blocking_as(blocking, || std::fs::read_dir(path)?.collect())
}

/// [`read_dir()`] as a future. For a large folder, use [`ReadDir`].
pub async fn read_dir_async(path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>> {
    let path = path.as_ref().to_owned();
    offload(|| std::fs::read_dir(path)?.collect()).await
}
