//! The client's side: a connection, and on top of it, an interface for plain OS threads.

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
