//! What a client and the daemon say to each other.
//!
//! ```text
//!  client                                                   daemon
//!    | -- Hello (versions, constraints, CPUs) ---------------> |   a SOCK_SEQPACKET Unix socket,
//!    | <- Welcome, with the page and the doorbell ------------ |   which also tells each side
//!    | -- Enroll (slot, thread id) --------------------------> |   that the other has gone
//!    | <- Enrolled, with that thread's wake-up socket -------- |
//!
//!    | == requests, ranks, replies ==>  page  <== orders ===== |   a sealed memfd
//!    | -- doorbell: "read my half" --------------------------> |   an eventfd
//!    | <- wake-up: "read the orders" ------------------------- |   one socket for each thread
//!
//!    | -- Leave (slot) --------------------------------------> |
//!    | <- the end of the wake-up socket ---------------------- |   its affinity is its own again
//!
//!    | -- Wrap (process id) ---------------------------------> |   the cores are for that process
//!    | <- Enrolled ------------------------------------------- |
//! ```
//!
//! The *page* is memory that both sides map: [`page`] describes its requests, ranks, replies and
//! orders. A thread is *enrolled* from `Enroll` until `Leave`. Only the daemon sets the affinity of
//! an enrolled thread, so the two sides never race over it.
//!
//! A *wrapper* takes cores for a program that knows nothing of this. It enrolls one thread, which gets
//! every wake-up, and whose affinity shows the shared CPUs. Its slots from 1 up stand for cores, and
//! have no thread. It sets the program's affinity itself.

mod message;
mod page;
mod request;

#[cfg(feature = "daemon")]
pub(crate) use message::VERSION;
pub(crate) use message::{ClientMessage, DaemonMessage, Hello, MAX_MESSAGE};
#[cfg(feature = "daemon")]
pub(crate) use page::Order;
pub(crate) use page::{Page, Reply};

/// The number by which a client names one of its enrolled threads, in messages and in the page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub(crate) u16);

impl Slot {
    pub(crate) const LIMIT: usize = 2048;

    pub(crate) fn new(number: u16) -> Option<Slot> {
        (usize::from(number) < Slot::LIMIT).then_some(Slot(number))
    }
}
