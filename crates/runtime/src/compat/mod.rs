//! Adapters for libraries that were written for other runtimes. Each needs its Cargo feature, and
//! none is on by default.
//!
//! | Feature | Gives |
//! |---|---|
//! | `futures-io` | `AsyncRead` and `AsyncWrite` of the futures crates, on streams and `Waitable` |
//! | `tokio-io` | tokio's `AsyncRead` and `AsyncWrite`, on the same types |
//! | `hyper` | hyper's `Read` and `Write` on streams, and the module `hyper` |
//! | `tokio-bridge` | The module `tokio`, for futures that need tokio's reactor |

#[cfg(feature = "futures-io")]
mod futures_io;
#[cfg(feature = "hyper")]
pub mod hyper;
#[cfg(any(feature = "futures-io", feature = "hyper", feature = "tokio-io"))]
mod polled;
#[cfg(feature = "tokio-bridge")]
pub mod tokio;
#[cfg(feature = "tokio-io")]
mod tokio_io;
