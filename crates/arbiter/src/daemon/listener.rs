//! The daemon's listening socket.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::geteuid;

use super::state_file::LockFile;
use super::{Failure, failed};
use crate::sys;

pub(super) struct Listener {
    socket: OwnedFd,
    path: PathBuf,
    /// `None` if a service manager made the socket, and so keeps it.
    lock: Option<LockFile>,
}

impl Listener {
    /// The socket that a service manager has passed, if any.
    pub(super) fn passed() -> Result<Option<Listener>, Failure> {
        let mut files =
            sys::passed_files().map_err(|error| format!("invalid LISTEN_FDS: {error}"))?;
        let Some(socket) = files.pop() else { return Ok(None) };
        let address = socket::getsockname::<UnixAddr>(socket.as_raw_fd()).ok();
        let is_right = files.is_empty()
            && socket::getsockopt(&socket, sockopt::SockType) == Ok(SockType::SeqPacket)
            && socket::getsockopt(&socket, sockopt::AcceptConn) == Ok(true);
        let Some(path) = address.as_ref().and_then(UnixAddr::path).filter(|_| is_right) else {
            return Err(
                "the service manager must pass one socket, as by ListenSequentialPacket=PATH"
                    .to_owned(),
            );
        };
        fcntl(&socket, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(failed("listen on", path))?;
        sys::refuse_files(socket.as_fd());
        Ok(Some(Listener { socket, path: path.to_owned(), lock: None }))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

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
            if is_root && fs::metadata(directory).is_ok_and(|it| it.mode() & 0o011 == 0) {
                tracing::warn!(folder = %directory.display(), "other users cannot reach the socket in this folder");
            }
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
        sys::refuse_files(socket.as_fd());
        socket::bind(socket.as_raw_fd(), &address).map_err(failed("listen on", path))?;
        let listener = Listener { socket, path: path.to_owned(), lock: Some(lock) };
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
        if self.lock.is_some() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
