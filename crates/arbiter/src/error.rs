//! What can go wrong for a client.

use std::path::PathBuf;
use std::{fmt, io};

/// Why a client could not reach the daemon, or go on using it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// No daemon answered.
    #[non_exhaustive]
    Unreachable {
        /// The socket that was tried.
        socket: PathBuf,
        /// What the kernel said.
        source: io::Error,
    },
    /// The daemon is run by a user who is neither root nor the caller.
    #[non_exhaustive]
    Untrusted {
        /// That user's id.
        uid: u32,
    },
    /// The daemon refused the connection or the thread.
    #[non_exhaustive]
    Refused {
        /// Why, in words for a person.
        reason: String,
    },
    /// The connection has closed, or the daemon sent something invalid.
    Disconnected,
    /// The kernel refused something that the client needs.
    Os(io::Error),
}

impl Error {
    /// Whether no daemon is listening on the socket, as opposed to one that refused or was slow.
    #[doc(hidden)] // For the runtime, like `internal`.
    pub fn is_no_daemon(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        matches!(self, Error::Unreachable { source, .. } if matches!(source.kind(), NotFound | ConnectionRefused))
    }

    /// Whether trying again is of no use until something on the socket's path has changed.
    pub(crate) fn lasts(&self) -> bool {
        use io::ErrorKind::{InvalidInput, NotADirectory, PermissionDenied};
        match self {
            Error::Untrusted { .. } => true,
            Error::Unreachable { source, .. } => {
                self.is_no_daemon()
                    || matches!(source.kind(), InvalidInput | NotADirectory | PermissionDenied)
            }
            _ => false,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Unreachable { socket, source } => {
                write!(f, "no arbiter answers at {}: {source}", socket.display())
            }
            Error::Untrusted { uid } => {
                write!(
                    f,
                    "the arbiter is run by user {uid}, who is neither root nor this user. In a user namespace, root's socket must be in /run/arachne"
                )
            }
            Error::Refused { reason } => write!(f, "the arbiter refused: {reason}"),
            Error::Disconnected => f.write_str("the connection to the arbiter was lost"),
            Error::Os(source) => source.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(source: io::Error) -> Error {
        Error::Os(source)
    }
}
