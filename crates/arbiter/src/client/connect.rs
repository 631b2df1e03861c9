//! Finding the daemon, and talking on its socket.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;
use nix::unistd::geteuid;

use crate::protocol::{ClientMessage, DaemonMessage, MAX_MESSAGE};
use crate::{Error, paths, sys};

/// The longest that a client waits for a daemon that is stopped or overloaded.
pub(super) const DAEMON_TIMEOUT: Duration = Duration::from_secs(2);

/// Where to connect, and which cores are acceptable.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    socket: Option<PathBuf>,
    pub(super) no_shared_hypertwins: bool,
    pub(super) one_numa_node: bool,
}

impl Options {
    /// The default socket, and no constraints.
    pub fn new() -> Options {
        Options::default()
    }

    /// The daemon's socket. The default is `ARACHNE_SOCKET`, or else the system's daemon and then
    /// the user's own.
    pub fn socket(self, path: impl Into<PathBuf>) -> Options {
        Options { socket: Some(path.into()), ..self }
    }

    /// Accepts no core whose hypertwin belongs to another client, or is not managed by the daemon.
    pub fn no_shared_hypertwins(self, no_shared_hypertwins: bool) -> Options {
        Options { no_shared_hypertwins, ..self }
    }

    /// Accepts cores from only one NUMA node at a time.
    pub fn one_numa_node(self, one_numa_node: bool) -> Options {
        Options { one_numa_node, ..self }
    }

    pub(crate) fn sockets(&self) -> Vec<PathBuf> {
        self.socket.clone().map_or_else(paths::default_sockets, |socket| vec![socket])
    }
}

/// Whose daemon a caller accepts.
#[derive(Clone, Copy, PartialEq)]
enum Trust {
    RootOrSelf,
    /// For root, who is only going to read a status.
    #[cfg(feature = "daemon")]
    Anyone,
}

/// A socket connected to a daemon that the caller trusts.
pub(crate) struct DaemonSocket {
    pub(super) socket: OwnedFd,
    path: PathBuf,
}

impl DaemonSocket {
    pub(crate) fn open(options: &Options) -> Result<DaemonSocket, Error> {
        DaemonSocket::open_first(&options.sockets())
    }

    #[cfg(feature = "daemon")]
    pub(crate) fn open_for_status(options: &Options) -> Result<DaemonSocket, Error> {
        match &options.sockets()[..] {
            [path] if geteuid().is_root() => DaemonSocket::open_at(path, Trust::Anyone),
            sockets => DaemonSocket::open_first(sockets),
        }
    }

    /// Connects to the first of `sockets` that works. If none does, any other failure is reported
    /// in preference to "no daemon", since a caller retries the two differently.
    pub(super) fn open_first(sockets: &[PathBuf]) -> Result<DaemonSocket, Error> {
        let mut failure: Option<Error> = None;
        for path in sockets {
            match DaemonSocket::open_at(path, Trust::RootOrSelf) {
                Ok(daemon) => return Ok(daemon),
                Err(error) => failure = failure.filter(|it| !it.is_no_daemon()).or(Some(error)),
            }
        }
        Err(failure.unwrap_or(Error::Disconnected))
    }

    fn open_at(path: &Path, trust: Trust) -> Result<DaemonSocket, Error> {
        let timeout = TimeVal::new(DAEMON_TIMEOUT.as_secs() as _, 0);
        let connect = || {
            let socket = socket::socket(
                AddressFamily::Unix,
                SockType::SeqPacket,
                SockFlag::SOCK_CLOEXEC,
                None,
            )?;
            socket::setsockopt(&socket, sockopt::SendTimeout, &timeout)?;
            socket::setsockopt(&socket, sockopt::ReceiveTimeout, &timeout)?;
            socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
            if !sys::seccomp::may_join() {
                return Err(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    "a seccomp filter forbids a client's calls",
                ));
            }
            Ok((socket::getsockopt(&socket, sockopt::PeerCredentials)?.uid(), socket))
        };
        match uninterrupted(connect) {
            Ok((uid, socket)) if trust != Trust::RootOrSelf || is_root_or_self(uid, path) => {
                Ok(DaemonSocket { socket, path: path.to_owned() })
            }
            Ok((uid, _)) => Err(Error::Untrusted { uid }),
            Err(source) => Err(Error::Unreachable { socket: path.to_owned(), source }),
        }
    }

    pub(super) fn send(&self, message: &ClientMessage) -> io::Result<()> {
        sys::send(&self.socket, &message.encode(), &[])
    }

    pub(crate) fn request(
        &self,
        message: &ClientMessage,
    ) -> Result<(DaemonMessage, Vec<OwnedFd>), Error> {
        // Even if the send fails, a daemon that closed the connection may have sent a refusal
        // first, which makes a better error.
        let _ = self.send(message);
        self.receive()
    }

    pub(crate) fn receive(&self) -> Result<(DaemonMessage, Vec<OwnedFd>), Error> {
        let mut buffer = vec![0; MAX_MESSAGE];
        let mut receive =
            || uninterrupted(|| sys::receive_with_files(self.socket.as_fd(), &mut buffer));
        // The kernel reports a reset once, ahead of messages that are still queued, so a second
        // read can find the daemon's refusal.
        let received = receive().or_else(|error| {
            if error.kind() == io::ErrorKind::ConnectionReset { receive() } else { Err(error) }
        });
        match received.map(|(length, files)| (DaemonMessage::decode(&buffer[..length]), files)) {
            Ok((Some(DaemonMessage::Refusal(reason)), _)) => Err(Error::Refused { reason }),
            Ok((Some(answer), files)) => Ok((answer, files)),
            Ok((None, _)) => Err(Error::Disconnected),
            Err(error) => {
                // Close the socket, or a late answer would be mistaken for that to the next
                // request.
                self.close();
                let source = if error.kind() == io::ErrorKind::WouldBlock {
                    io::ErrorKind::TimedOut.into()
                } else {
                    error
                };
                Err(Error::Unreachable { socket: self.path.clone(), source })
            }
        }
    }

    pub(super) fn close(&self) {
        let _ = socket::shutdown(self.socket.as_raw_fd(), socket::Shutdown::Both);
    }
}

/// In a user namespace, the machine's root cannot be told from its other users: all have the overflow id.
/// So there that id passes too, but only in the system's folder, where nobody else can put a socket.
fn is_root_or_self(uid: u32, socket: &Path) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let is_outside_namespace = || {
        read("/proc/sys/kernel/overflowuid").trim().parse() == Ok(uid)
            && !read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
    };
    let is_in = |folder: &str| socket.parent() == Some(Path::new(folder));
    let is_systems =
        is_in(paths::SYSTEM_DIRECTORY) || is_in(&format!("/var{}", paths::SYSTEM_DIRECTORY));
    uid == 0 || uid == geteuid().as_raw() || (is_systems && is_outside_namespace())
}

fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
