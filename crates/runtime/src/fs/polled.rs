//! Reading and writing a file from `poll_` methods, whose buffers the blocking pool cannot borrow.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker, ready};

use super::cached::{CachedReads, LARGEST_READ};
use crate::ops::budget;
use crate::sys::atomics::lock;
use crate::thread::offload;

/// The most that one call copies.
const LARGEST_CALL: usize = 2 << 20;

type Call = Pin<Box<dyn Future<Output = io::Result<Vec<u8>>> + Send>>;

/// The call that is on the pool. It gives the bytes that it has read or written.
#[derive(Default)]
pub(crate) struct PolledFile {
    cached: CachedReads,
    reading: Option<Call>,
    writing: Option<Call>,
    /// What a write wrote, if a read, flush or seek saw it end. The writer may yet come back for that.
    written: Option<Vec<u8>>,
    waiters: Arc<Waiters>,
    /// Bytes that have been read and not yet taken. Only a file that cannot seek keeps any.
    unread: Vec<u8>,
}

/// The halves of a split file may be in two tasks, which both wait for the one call.
#[derive(Default)]
struct Waiters(Mutex<Vec<Waker>>);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl PolledFile {
    /// Passes up to `room` bytes to `take`.
    pub(crate) fn poll_read(
        &mut self,
        file: &Arc<std::fs::File>,
        cx: &mut Context<'_>,
        room: usize,
        take: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_end_of_write(cx))?;
        // Once the budget is spent, the trip to the pool is what ends the turn.
        if self.unread.is_empty() && self.reading.is_none() && !budget::count_call() {
            let mut bytes = vec![0; room.min(LARGEST_READ)];
            if let Ok(count) | Err(count @ 1..) = self.cached.read(file, &mut bytes, None) {
                take(&bytes[..count]);
                return Poll::Ready(Ok(count));
            }
        }
        if self.unread.is_empty() && room > 0 {
            self.reading.get_or_insert_with(|| {
                let (file, mut bytes) = (Arc::clone(file), vec![0; room.min(LARGEST_CALL)]);
                Box::pin(offload(move || (&*file).read(&mut bytes).map(|count| cut(bytes, count))))
            });
            self.unread = ready!(finish(&mut self.reading, &self.waiters, cx))?;
        }
        let count = room.min(self.unread.len());
        take(self.unread.drain(..count).as_slice());
        self.put_back(file);
        Poll::Ready(Ok(count))
    }

    /// It is ready only once the bytes are written, so there is never anything to flush.
    pub(crate) fn poll_write(
        &mut self,
        file: &Arc<std::fs::File>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_end_of_write(cx))?;
        // The call may have been that of another write, whose future was dropped.
        if let Some(written) = self.written.take().filter(|it| bytes.starts_with(it)) {
            return Poll::Ready(Ok(written.len()));
        } else if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        ready!(self.poll_end_of_read(file, cx))?;
        let (file, bytes) = (Arc::clone(file), bytes[..bytes.len().min(LARGEST_CALL)].to_vec());
        let write = move || (&*file).write(&bytes).map(|count| cut(bytes, count));
        self.writing = Some(Box::pin(offload(write)));
        finish(&mut self.writing, &self.waiters, cx).map_ok(|written| written.len())
    }

    /// Ready once no call is on the pool, and the file's cursor is where its user left it.
    pub(crate) fn poll_idle(
        &mut self,
        file: &std::fs::File,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_end_of_write(cx))?;
        self.poll_end_of_read(file, cx)
    }

    /// Call it only when [idle](Self::poll_idle).
    pub(crate) fn seek(&mut self, mut file: &std::fs::File, position: SeekFrom) -> io::Result<u64> {
        self.written = None;
        file.seek(position)
    }

    fn poll_end_of_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.writing.is_some() {
            self.written = Some(ready!(finish(&mut self.writing, &self.waiters, cx))?);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_end_of_read(
        &mut self,
        file: &std::fs::File,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        self.unread.extend(ready!(finish(&mut self.reading, &self.waiters, cx))?);
        self.put_back(file);
        Poll::Ready(Ok(()))
    }

    fn put_back(&mut self, mut file: &std::fs::File) {
        let count = self.unread.len() as u64;
        // Some files, such as inotify's, accept any seek, but never leave position zero.
        if count > 0
            && file.stream_position().is_ok_and(|position| position >= count)
            && file.seek_relative(-(count as i64)).is_ok()
        {
            self.unread.clear();
        }
    }
}

/// Waits for `call`, if there is one, and clears it.
fn finish(
    call: &mut Option<Call>,
    waiters: &Arc<Waiters>,
    cx: &Context<'_>,
) -> Poll<io::Result<Vec<u8>>> {
    let Some(running) = call else { return Poll::Ready(Ok(Vec::new())) };
    let (own, mut wakers) = (cx.waker().clone(), lock(&waiters.0));
    if !wakers.iter().any(|it| it.will_wake(&own)) {
        wakers.push(own);
    }
    drop(wakers);
    let all = Waker::from(Arc::clone(waiters));
    let result = ready!(running.as_mut().poll(&mut Context::from_waker(&all)));
    *call = None;
    // The call may have ended too late to wake the others.
    lock(&waiters.0).retain(|it| !it.will_wake(cx.waker()));
    all.wake();
    Poll::Ready(result)
}

fn cut(mut bytes: Vec<u8>, count: usize) -> Vec<u8> {
    bytes.truncate(count);
    bytes
}
