//! TCP, UDP and Unix sockets that block only the calling thread.
//!
//! They follow `std::net` and `std::os::unix::net`, and each call that may block also has an
//! `_async` form. They work in threads, tasks and plain OS threads, in any runtime or in none.
//!
//! ```
//! use std::io::{Read, Write};
//! use arachne::net::{TcpListener, TcpStream};
//!
//! arachne::run(|| {
//!     let listener = TcpListener::bind("127.0.0.1:0")?;
//!     let mut client = TcpStream::connect(listener.local_addr()?)?;
//!     let (connection, _) = listener.accept()?;
//!     arachne::spawn(move || std::io::copy(&mut &connection, &mut &connection));
//!
//!     let mut reply = [0; 4];
//!     client.write_all(b"silk")?;
//!     client.read_exact(&mut reply)?;
//!     assert_eq!(&reply, b"silk");
//!     Ok::<(), std::io::Error>(())
//! })?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! - Calls take `&self`, so a reader and a writer can share a socket, by reference or in an `Arc`.
//! - Timeouts and `set_nonblocking` apply only to the blocking calls, which then fail with
//!   `WouldBlock` as std's do. To limit a future, wrap it in
//!   [`time::timeout`](crate::time::timeout).
//! - The futures are cancel-safe: one that is dropped has read, written or accepted nothing. The
//!   exceptions are `read_exact_async`, `read_to_end_async` and `write_all_async`, which may have
//!   transferred some of the bytes.
//! - No call fails with `Interrupted`, and none raises `SIGPIPE`.

mod bind;
mod datagram;
mod drain;
mod endpoint;
mod listener;
mod lookup;
mod requests;
mod shutdown_signal;
mod socket;
mod split;
mod stream;
mod tcp;
mod udp;
mod unix;

pub use drain::Drain;
pub use listener::Incoming;
pub use lookup::{ToSocketAddrs, lookup_host, lookup_host_async};
pub use requests::{Connection, thread_per_request, thread_per_request_or};
pub use socket::Socket;
#[cfg(any(feature = "futures-io", feature = "hyper", feature = "tokio-io"))]
pub(crate) use split::end_writing;
pub use split::{OwnedReadHalf, OwnedWriteHalf};
pub use stream::Stream;
#[cfg(any(feature = "futures-io", feature = "hyper", feature = "tokio-io"))]
pub(crate) use stream::calls;
pub use tcp::{TcpListener, TcpStream};
pub use udp::UdpSocket;
pub use unix::{UnixDatagram, UnixIncoming, UnixListener, UnixStream};
