//! The daemon's listening socket, and the lock file that keeps two daemons from sharing it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::unistd::geteuid;

use super::{Failure, failed};

/// An exclusive `flock` on a file, which is removed on drop. If the process is killed, the file
/// stays but the kernel releases the lock.
pub(super) struct LockFile {
    path: PathBuf,
    _lock: Flock<File>,
}

impl LockFile {
    /// Locks a file named as `guarded` with `.lock` added. `None` if another process holds it.
    pub(super) fn beside(guarded: &Path) -> Result<Option<LockFile>, Failure> {
        let mut path = guarded.to_owned();
        path.as_mut_os_string().push(".lock");
        loop {
            let mut options = File::options();
            let file = options
                .create(true)
                .append(true)
                .mode(0o600)
                .custom_flags(libc::O_NOFOLLOW)
                .open(&path);
            let Ok(lock) = Flock::lock(
                file.map_err(failed("create", &path))?,
                FlockArg::LockExclusiveNonblock,
            ) else {
                return Ok(None);
            };
            // The last holder may have removed the file between the open and the lock. A lock on a
            // removed file excludes nobody, so try again.
            if lock.metadata().map_err(failed("examine", &path))?.nlink() > 0 {
                return Ok(Some(LockFile { path, _lock: lock }));
            }
        }
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub(super) struct Listener {
    socket: OwnedFd,
    path: PathBuf,
    _lock: LockFile,
}

impl Listener {
    /// Listens on `path`, replacing a stale socket. Root's socket is open to every user. Any other
    /// daemon can move only its own user's threads, so its socket is private.
    pub(super) fn bind(path: &Path) -> Result<Listener, Failure> {
        let is_root = geteuid().is_root();
        let address = UnixAddr::new(path).map_err(failed("listen on", path))?;
        if let Some(directory) = path.parent().filter(|directory| !directory.as_os_str().is_empty())
        {
            let mut builder = fs::DirBuilder::new();
            builder
                .recursive(true)
                .mode(if is_root { 0o755 } else { 0o700 })
                .create(directory)
                .map_err(failed("create", directory))?;
        }
        let in_use = || format!("another daemon is listening on {}", path.display());
        let lock = LockFile::beside(path)?.ok_or_else(in_use)?;
        let new_socket = || {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)
                .map_err(failed("listen on", path))
        };
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Ok(found) if !found.file_type().is_socket() => {
                return Err(format!("{} exists, and is not a socket", path.display()));
            }
            _ if socket::connect(new_socket()?.as_raw_fd(), &address)
                != Err(Errno::ECONNREFUSED) =>
            {
                return Err(in_use());
            }
            _ => fs::remove_file(path).map_err(failed("replace", path))?,
        }
        let socket = new_socket()?;
        crate::sys::refuse_files(socket.as_fd());
        socket::bind(socket.as_raw_fd(), &address).map_err(failed("listen on", path))?;
        let listener = Listener { socket, path: path.to_owned(), _lock: lock };
        socket::listen(&listener.socket, Backlog::MAXCONN).map_err(failed("listen on", path))?;
        // Clients that are waiting for a daemon connect when the mode changes, so set it last.
        fs::set_permissions(path, Permissions::from_mode(if is_root { 0o666 } else { 0o600 }))
            .map_err(failed("set the mode of", path))?;
        Ok(listener)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
