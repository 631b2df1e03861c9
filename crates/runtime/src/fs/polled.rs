//! Reading and writing a file from `poll_` methods, whose buffers the blocking pool cannot borrow.

use std::io::{self, Read, Seek, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::thread::offload;

/// The most that one call copies.
const LARGEST_CALL: usize = 2 << 20;

type Call = Pin<Box<dyn Future<Output = io::Result<Vec<u8>>> + Send>>;

/// The call that is on the pool. It gives the bytes that it has read or written.
#[derive(Default)]
pub(crate) struct PolledFile {
    reading: Option<Call>,
    writing: Option<Call>,
    /// Bytes that have been read and not yet taken. Only a file that cannot seek keeps any.
    unread: Vec<u8>,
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
        ready!(finish(&mut self.writing, cx))?;
        if self.unread.is_empty() && room > 0 {
            self.reading.get_or_insert_with(|| {
                let (file, mut bytes) = (Arc::clone(file), vec![0; room.min(LARGEST_CALL)]);
                Box::pin(offload(move || (&*file).read(&mut bytes).map(|count| cut(bytes, count))))
            });
            self.unread = ready!(finish(&mut self.reading, cx))?;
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
        ready!(self.poll_end_of_read(file, cx))?;
        loop {
            let is_own = self.writing.is_none();
            self.writing.get_or_insert_with(|| {
                let (file, bytes) =
                    (Arc::clone(file), bytes[..bytes.len().min(LARGEST_CALL)].to_vec());
                Box::pin(offload(move || (&*file).write(&bytes).map(|count| cut(bytes, count))))
            });
            // The call may be that of an earlier write, whose future was dropped.
            let written = ready!(finish(&mut self.writing, cx))?;
            if is_own || bytes.starts_with(&written) && written.is_empty() == bytes.is_empty() {
                return Poll::Ready(Ok(written.len()));
            }
        }
    }

    /// Ready once no call is on the pool, and the file's cursor is where its user left it.
    pub(crate) fn poll_idle(
        &mut self,
        file: &std::fs::File,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(finish(&mut self.writing, cx))?;
        self.poll_end_of_read(file, cx)
    }

    fn poll_end_of_read(
        &mut self,
        file: &std::fs::File,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        self.unread.extend(ready!(finish(&mut self.reading, cx))?);
        self.put_back(file);
        Poll::Ready(Ok(()))
    }

    fn put_back(&mut self, mut file: &std::fs::File) {
        if !self.unread.is_empty() && file.seek_relative(-(self.unread.len() as i64)).is_ok() {
            self.unread.clear();
        }
    }
}

/// Waits for `call`, if there is one, and clears it.
fn finish(call: &mut Option<Call>, cx: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
    let Some(running) = call else { return Poll::Ready(Ok(Vec::new())) };
    let result = ready!(running.as_mut().poll(cx));
    *call = None;
    Poll::Ready(result)
}

fn cut(mut bytes: Vec<u8>, count: usize) -> Vec<u8> {
    bytes.truncate(count);
    bytes
}
