//! The client side of the protocol. [`Session`] is the raw connection, which the runtime uses.
//! [`Client`] builds an interface for plain OS threads on it.

mod connect;
mod rendezvous;
mod session;
#[cfg(all(test, feature = "daemon"))]
mod tests;
mod threads;

#[cfg(feature = "daemon")]
pub(crate) use connect::DaemonSocket;
pub use connect::Options;
pub use rendezvous::Rendezvous;
pub use session::{Grant, Session, Watch};
pub use threads::{Client, Core, CoreThread};
