//! Reading and writing a file from `poll_` methods, whose buffers the blocking pool cannot borrow.

use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker, ready};

use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::cached::{CachedReads, LARGEST_READ};
use crate::ops::budget;
use crate::sys::atomics::lock;
use crate::thread::offload;

/// The most that one read copies.
const LARGEST_CALL: usize = 2 << 20;

/// It takes the page cache about 100 µs.
const LARGEST_WRITE: usize = 128 << 10;
/// A wait for room ends after this, in case its future has been dropped.
const LONGEST_WAIT_MILLISECONDS: u16 = 100;

type Call = Pin<Box<dyn Future<Output = io::Result<Vec<u8>>> + Send>>;

/// The call that is on the pool. A read gives its bytes.
#[derive(Default)]
pub(crate) struct PolledFile {
    cached: CachedReads,
    reading: Option<Call>,
    /// Ends when the file can take a write.
    making_room: Option<Call>,
    may_lack_room: Option<bool>,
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

    /// A write on the pool would go on after its future was dropped, unacknowledged. So the write is made here, where one that
    /// the disk holds up is taken over, and the pool only waits for room in a pipe or a device. There is never anything to flush.
    pub(crate) fn poll_write(
        &mut self,
        file: &Arc<std::fs::File>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(budget::poll_proceed(cx.waker()));
        ready!(self.poll_idle(file, cx))?;
        let may_lack_room = *self.may_lack_room.get_or_insert_with(|| may_lack_room(file));
        while may_lack_room && !has_room(file, PollTimeout::ZERO) {
            self.making_room.get_or_insert_with(|| {
                let file = Arc::clone(file);
                let wait =
                    move || Ok((has_room(&file, LONGEST_WAIT_MILLISECONDS.into()), Vec::new()).1);
                Box::pin(offload(wait))
            });
            ready!(finish(&mut self.making_room, &self.waiters, cx))?;
        }
        let most = if may_lack_room { libc::PIPE_BUF } else { LARGEST_WRITE };
        Poll::Ready((&**file).write(&bytes[..bytes.len().min(most)]))
    }

    /// Ready once no read is on the pool, and the file's cursor is where its user left it.
    pub(crate) fn poll_idle(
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

/// A write to a file that is open only for reading fails at once.
fn may_lack_room(file: &std::fs::File) -> bool {
    file.metadata().is_ok_and(|it| !it.is_file())
        && fcntl(file, FcntlArg::F_GETFL)
            .is_ok_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
}

/// After an error it is true, so that the write reports that.
fn has_room(file: &std::fs::File, timeout: PollTimeout) -> bool {
    !matches!(
        poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], timeout),
        Ok(0) | Err(nix::Error::EINTR)
    )
}

fn cut(mut bytes: Vec<u8>, count: usize) -> Vec<u8> {
    bytes.truncate(count);
    bytes
}
