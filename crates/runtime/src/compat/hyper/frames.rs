//! Reading HTTP/2's frame headers as they pass, since hyper does not say what its streams are waiting for.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::activity::{Activity, Frame, Side};
use crate::compat::polled::Count;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HEADER: usize = 9;
const WORD: usize = 4;

/// A stream of plain text, whose frames are reported to an [`Activity`] if it turns out to be HTTP/2.
pub(super) struct Followed<T> {
    stream: T,
    activity: Arc<Activity>,
    /// What has yet to come of the preface. It is `None` under HTTP/1.
    preface: Option<&'static [u8]>,
    /// Indexed by [`Side`].
    scanners: [Scanner; 2],
}

#[derive(Default)]
struct Scanner {
    start: [u8; HEADER + WORD],
    /// How much of the current frame has passed.
    passed: u32,
}

impl Scanner {
    /// Reports a frame for each piece of it that passes, from its first word on.
    fn scan(&mut self, mut bytes: &[u8], mut report: impl FnMut(Frame)) {
        while !bytes.is_empty() {
            let passed = self.passed as usize;
            let end = HEADER + if passed < HEADER { 0 } else { self.frame().length };
            let piece = bytes.split_off(..bytes.len().min(end - passed)).expect("it is within");
            self.start.iter_mut().skip(passed).zip(piece).for_each(|(to, from)| *to = *from);
            let (passed, frame) = (passed + piece.len(), self.frame());
            let is_whole = passed == HEADER + frame.length;
            self.passed = if is_whole { 0 } else { passed as u32 };
            if is_whole || passed > HEADER {
                report(Frame { is_whole, ..frame });
            }
        }
    }

    fn frame(&self) -> Frame {
        let word = |at: usize| u32::from_be_bytes(std::array::from_fn(|it| self.start[at + it]));
        let [stream, first_word] = [5, HEADER].map(|at| word(at) & u32::MAX >> 1);
        let (length, kind, flags) = (word(0) as usize >> 8, self.start[3], self.start[4]);
        Frame { length, kind, flags, stream, first_word, is_whole: false }
    }
}

impl<T> Followed<T> {
    pub(super) fn new(stream: T, activity: &Arc<Activity>) -> Followed<T> {
        let (activity, scanners) = (Arc::clone(activity), Default::default());
        Followed { stream, activity, preface: Some(PREFACE), scanners }
    }

    fn note_read(&mut self, bytes: &[u8]) {
        let Some(preface) = self.preface else { return };
        let (start, rest) = bytes.split_at(preface.len().min(bytes.len()));
        self.preface = preface.strip_prefix(start);
        if self.preface.is_some_and(<[u8]>::is_empty) && !start.is_empty() {
            self.activity.begin();
        }
        self.note(Side::Client, rest);
    }

    fn note(&mut self, from: Side, bytes: &[u8]) {
        if self.preface.is_some_and(<[u8]>::is_empty) {
            self.scanners[from as usize].scan(bytes, |frame| self.activity.note(from, frame));
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Followed<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer));
        self.note_read(&buffer.filled()[before..]);
        let has_ended = read.as_ref().map_or_else(
            |it| it.kind() == io::ErrorKind::UnexpectedEof,
            |()| buffer.filled().len() == before,
        );
        // hyper would drop the requests that have arrived. The connection's task gives up on them as it does under HTTP/1.
        if has_ended && self.activity.owes_replies() { Poll::Pending } else { Poll::Ready(read) }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Followed<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Count {
        let count = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
        self.note(Side::Server, &bytes[..count]);
        Poll::Ready(Ok(count))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Count {
        let count = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, slices))?;
        slices.iter().fold(count, |left, slice| {
            self.note(Side::Server, &slice[..left.min(slice.len())]);
            left.saturating_sub(slice.len())
        });
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn frames_are_found_however_they_are_split() {
        let frames: [&[u8]; 3] = [
            b"\0\0\x04\x08\0\0\0\0\0\x80\0\0\x07",
            b"\0\0\0\0\x01\0\0\0\x03",
            b"\0\0\x06\0\0\0\0\0\x05\0\0\0\x07ab",
        ];
        for size in 1..40 {
            let (mut scanner, mut found) = (Scanner::default(), Vec::new());
            for piece in frames.concat().chunks(size) {
                scanner.scan(piece, |it| {
                    found.extend(it.is_whole.then_some((
                        it.kind,
                        it.flags,
                        it.stream,
                        it.length,
                        it.first_word,
                    )))
                });
            }
            assert_eq!(found, [(8, 0, 0, 4, 7), (0, 1, 3, 0, 7), (0, 0, 5, 6, 7)]);
        }
    }
}
