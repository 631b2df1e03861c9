//! Whether an HTTP/2 connection is waiting only for its client. Its socket cannot tell, since it is always being read, and a client
//! can answer pings while it holds up a request or a reply.

use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::sys::atomics::{Locked, lock};
use crate::time;

/// The receive window of a connection, and of each stream. As they are equal, a stream's is spent only when its connection's is.
pub(super) const WINDOW: u32 = 1 << 20;
const FIRST_WINDOW: i64 = 65_535;
/// A client may wait until it can send a frame of this size.
const USUAL_FRAME: i64 = 1 << 14;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Client,
    Server,
}

#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) length: usize,
    pub(super) kind: u8,
    pub(super) flags: u8,
    pub(super) stream: u32,
    pub(super) first_word: u32,
    /// Its last byte has passed.
    pub(super) is_whole: bool,
}

#[derive(Default)]
pub(super) struct Activity {
    /// Its last write is waiting for the client, which the kernel times.
    pub(super) is_writing: AtomicBool,
    /// Set only under HTTP/2.
    streams: OnceLock<Box<Mutex<Streams>>>,
}

struct Streams {
    /// Those whose replies have not ended.
    open: FxHashMap<u32, Stream>,
    /// The ids that a new stream may have are above the first, and up to the second.
    ids: (u32, u32),
    /// How many bytes the client may send.
    window: i64,
    /// How many replies are waiting for the service.
    working: usize,
    /// A stream has been upgraded, as to a WebSocket, and may be quiet for any time.
    has_tunnel: bool,
    moved_at: Instant,
}

struct Stream {
    is_uploading: bool,
    is_answered: bool,
}

/// Counts a reply as waiting for the service, while it lives.
pub(super) struct Working(Arc<Activity>);

impl Streams {
    fn two_way(&self) -> usize {
        self.open.values().filter(|it| it.is_uploading && it.is_answered).count()
    }

    /// A service is taken to be waiting for any upload that it has not answered, and that the client is free to go on with. At
    /// shutdown, so is one that has answered.
    fn is_in_use(&self, is_closing: bool) -> bool {
        let counts_answered = is_closing && !self.has_tunnel;
        let awaits_client = |it: &&Stream| {
            it.is_uploading && (counts_answered || !it.is_answered) && self.window >= USUAL_FRAME
        };
        self.working > self.open.values().filter(awaits_client).count()
            || (self.has_tunnel && !is_closing && self.two_way() > 0)
    }
}

impl Activity {
    /// The client has begun to speak HTTP/2.
    pub(super) fn begin(&self) {
        let (open, ids, moved_at) = (FxHashMap::default(), (0, u32::MAX), time::now());
        let streams =
            Streams { open, ids, window: FIRST_WINDOW, working: 0, has_tunnel: false, moved_at };
        self.streams.get_or_init(|| Box::new(streams.into()));
    }

    fn streams(&self) -> Option<Locked<'_, Streams>> {
        self.streams.get().map(|it| lock(it))
    }

    pub(super) fn note(
        &self,
        from: Side,
        Frame { length, kind, flags, stream, first_word, is_whole }: Frame,
    ) {
        let Some(mut all) = self.streams() else { return };
        if kind == DATA && length > 0 && all.open.contains_key(&stream) {
            all.moved_at = time::now();
        }
        let ends = flags & END_STREAM != 0;
        match (from, kind) {
            _ if !is_whole => {}
            (Side::Client, HEADERS) if stream > all.ids.0 && stream <= all.ids.1 => {
                all.ids.0 = stream;
                all.open.insert(stream, Stream { is_uploading: !ends, is_answered: false });
            }
            (Side::Client, DATA | HEADERS) => {
                all.window -= if kind == DATA { length as i64 } else { 0 };
                all.open.entry(stream).and_modify(|it| it.is_uploading &= !ends);
            }
            (Side::Server, DATA | HEADERS) if !ends => {
                _ = all.open.entry(stream).and_modify(|it| it.is_answered = true)
            }
            (_, DATA | HEADERS | RST_STREAM) => _ = all.open.remove(&stream),
            (Side::Server, GOAWAY) => all.ids.1 = first_word,
            (Side::Server, WINDOW_UPDATE) if stream == 0 => {
                all.window += i64::from(first_word);
                all.moved_at = time::now();
            }
            _ => {}
        }
    }

    pub(super) fn note_tunnel(&self) {
        if let Some(mut all) = self.streams() {
            all.has_tunnel = true;
        }
    }

    pub(super) fn owes_replies(&self) -> bool {
        self.streams().is_some_and(|all| all.open.values().any(|it| !it.is_uploading))
    }

    pub(super) fn has_only_tunnels(&self) -> bool {
        self.streams().is_some_and(|all| {
            all.has_tunnel
                && all.working == 0
                && (1..).contains(&all.open.len())
                && all.two_way() == all.open.len()
        })
    }

    /// Completes under HTTP/2, once it has waited only for its client for `timeout`. Poll it after the connection.
    pub(super) async fn stalled_for(&self, timeout: Option<Duration>, is_closing: bool) {
        let streams =
            poll_fn(|_| self.streams.get().zip(timeout).map_or(Poll::Pending, Poll::Ready));
        let (streams, timeout) = streams.await;
        loop {
            let since = lock(streams).moved_at;
            time::sleep_until(since + timeout.min(time::CENTURY)).await;
            let mut all = lock(streams);
            if self.is_writing.load(Relaxed) || all.is_in_use(is_closing) {
                all.moved_at = time::now();
            } else if all.moved_at == since {
                return;
            }
        }
    }
}

impl Working {
    /// `None` under HTTP/1.
    pub(super) fn on(activity: &Arc<Activity>) -> Option<Working> {
        activity.streams()?.working += 1;
        Some(Working(Arc::clone(activity)))
    }

    pub(super) fn activity(&self) -> Arc<Activity> {
        Arc::clone(&self.0)
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        if let Some(mut all) = self.0.streams() {
            (all.working, all.moved_at) = (all.working - 1, time::now());
        }
    }
}
