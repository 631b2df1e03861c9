//! Adapters for libraries that were written for other runtimes. Each needs its Cargo feature, and
//! none is on by default.
//!
//! | Feature | Gives |
//! |---|---|
//! | `futures-io` | `AsyncRead` and `AsyncWrite` of the futures crates, on streams, files and `Waitable` |
//! | `tokio-io` | tokio's `AsyncRead` and `AsyncWrite`, on the same types |
//! | `stream` | `into_stream` on listeners, receivers, intervals and signals |
//! | `hyper` | hyper's `Read` and `Write` on streams, and the module `hyper` |
//! | `rustls` | TLS in that module's server |
//! | `tokio` | [`RuntimeBuilder::tokio`](crate::RuntimeBuilder::tokio), the module `tokio`, `tokio-io` and `stream` |

#[cfg(feature = "futures-io")]
mod futures_io;
#[cfg(feature = "hyper")]
pub mod hyper;
#[cfg(any(feature = "futures-io", feature = "hyper", feature = "tokio-io"))]
mod polled;
#[cfg(feature = "stream")]
mod stream;
#[cfg(feature = "tokio")]
pub mod tokio;
#[cfg(feature = "tokio-io")]
mod tokio_io;
