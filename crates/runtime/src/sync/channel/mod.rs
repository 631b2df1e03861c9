//! Channels with any number of senders and receivers. Each message goes to one receiver.
//!
//! A channel is *disconnected* when all its senders, or all its receivers, have been dropped.
//! Receivers still get what was already sent, and a failed send returns its value.
//!
//! To wait on several channels, a thread passes any `select` to [`wait`](crate::wait). The futures
//! that lose are dropped, which takes no message from their channels:
//!
//! ```
//! use arachne::sync::channel;
//! use futures::FutureExt;
//!
//! let (_numbers, from_numbers) = channel::unbounded::<u32>();
//! let (words, from_words) = channel::bounded(1);
//! arachne::run(|| {
//!     arachne::spawn(move || words.send("web").unwrap());
//!     let heard = arachne::wait(async {
//!         futures::select! {
//!             number = from_numbers.recv_async().fuse() => number.unwrap().to_string(),
//!             word = from_words.recv_async().fuse() => word.unwrap().to_owned(),
//!         }
//!     });
//!     assert_eq!(heard, "web");
//! });
//! ```

mod buffer;
mod ends;
mod errors;
#[cfg(all(test, loom))]
mod models;
mod oneshot;
mod shared;
pub(super) mod waiters;

pub use ends::{Receiver, Sender, bounded, unbounded};
pub use errors::{
    RecvError, RecvTimeoutError, SendError, SendTimeoutError, TryRecvError, TrySendError,
};
pub use oneshot::{OneshotReceiver, OneshotSender, oneshot};
