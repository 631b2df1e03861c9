//! `Stream`s of connections, messages, entries, ticks and signals.
//!
//! A stream keeps its place in the queue of waiters from one poll to the next, so each is a value of
//! its own, and the types that it is made from stay small.

use std::fs::DirEntry;
use std::io;
use std::time::Instant;

use futures_util::stream::{FusedStream, unfold};
use futures_util::{Stream, StreamExt};

use crate::fs::ReadDir;
use crate::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use crate::signal::{Signal, Signals};
use crate::sync::channel::Receiver;
use crate::time::Interval;

impl TcpListener {
    /// The connections that it accepts, without end. It needs the feature `stream`.
    pub fn into_stream(self) -> impl Stream<Item = io::Result<TcpStream>> + Send + Unpin {
        Box::pin(unfold(self, async |it| Some((it.accept_async().await.map(|it| it.0), it))))
    }
}

impl UnixListener {
    /// The connections that it accepts, without end. It needs the feature `stream`.
    pub fn into_stream(self) -> impl Stream<Item = io::Result<UnixStream>> + Send + Unpin {
        Box::pin(unfold(self, async |it| Some((it.accept_async().await.map(|it| it.0), it))))
    }
}

impl<T: Send> Receiver<T> {
    /// The messages, until the channel is disconnected. It needs the feature `stream`.
    pub fn into_stream(self) -> impl FusedStream<Item = T> + Send + Unpin {
        Box::pin(unfold(self, async |it| Some((it.recv_async().await.ok()?, it))).fuse())
    }
}

impl ReadDir {
    /// The entries. It needs the feature `stream`.
    pub fn into_stream(self) -> impl Stream<Item = io::Result<DirEntry>> + Send + Unpin {
        Box::pin(unfold(self, async |mut it| Some((it.next_entry().await.transpose()?, it))))
    }
}

impl Interval {
    /// The time at which each tick was due. It needs the feature `stream`.
    pub fn into_stream(self) -> impl Stream<Item = Instant> + Send + Unpin {
        Box::pin(unfold(self, async |mut it| Some((it.tick().await, it))))
    }
}

impl Signals {
    /// The signals as they arrive. It needs the feature `stream`.
    pub fn into_stream(self) -> impl Stream<Item = io::Result<Signal>> + Send + Unpin {
        Box::pin(unfold(self, async |it| Some((it.recv_async().await, it))))
    }
}
