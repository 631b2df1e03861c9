//! Unix-domain sockets.

mod datagram;
mod listener;
mod stream;

use std::time::Duration;

pub use datagram::UnixDatagram;
pub use listener::{UnixIncoming, UnixListener};
pub use stream::UnixStream;

/// How long `connect` and `send_to` sleep between attempts while the peer's queue is full. They
/// cannot wait in epoll: the kernel sends an unconnected socket no event when that queue has room.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);
