//! The arrays of buffers that the vectored calls take.

use std::borrow::Cow;
use std::slice;

use libc::{iovec, msghdr};

use crate::boundary::{Errno, Result, misuse};

#[derive(Clone, Copy)]
pub(super) struct Vectors<'a>(&'a [iovec]);

// SAFETY: F1; the call that lent the array waits for whichever thread uses it.
unsafe impl Send for Vectors<'_> {}
// SAFETY: F1, as above.
unsafe impl Sync for Vectors<'_> {}

impl<'a> Vectors<'a> {
    /// `too_many` is the error for a count that the kernel would refuse.
    ///
    /// # Safety
    /// F1.
    pub(super) unsafe fn new(
        start: *const iovec,
        count: usize,
        too_many: i32,
    ) -> Result<Vectors<'a>> {
        match count {
            0 => Ok(Vectors(&[])),
            _ if count > libc::UIO_MAXIOV as usize => Err(Errno(too_many)),
            _ if start.is_null() => Err(misuse(libc::EFAULT, "the array of buffers is NULL")),
            // SAFETY: F1.
            _ => Ok(Vectors(unsafe { slice::from_raw_parts(start, count) })),
        }
    }

    /// A copy of a message's header, and its buffers.
    ///
    /// # Safety
    /// F1.
    pub(super) unsafe fn of_message(message: *const msghdr) -> Result<(msghdr, Vectors<'a>)> {
        // SAFETY: F1.
        let header = *unsafe { message.as_ref() }
            .ok_or_else(|| misuse(libc::EFAULT, "the message is NULL"))?;
        // SAFETY: F1.
        Ok((header, unsafe {
            Vectors::new(header.msg_iov, header.msg_iovlen as _, libc::EMSGSIZE)
        }?))
    }

    pub(super) fn size(self) -> usize {
        self.0.iter().fold(0, |sum, buffer| sum.saturating_add(buffer.iov_len))
    }

    /// What is left after the first `done` bytes.
    pub(super) fn after(self, mut done: usize) -> Cow<'a, [iovec]> {
        let mut rest = self.0;
        while let [first, others @ ..] = rest
            && done > 0
        {
            if done < first.iov_len {
                let (iov_base, iov_len) =
                    (first.iov_base.wrapping_byte_add(done), first.iov_len - done);
                return [&[iovec { iov_base, iov_len }], others].concat().into();
            }
            (rest, done) = (others, done - first.iov_len);
        }
        rest.into()
    }

    /// Lends `call` a copy of `header` whose buffers are what is left after `done` bytes.
    pub(super) fn in_message<R>(
        self,
        mut header: msghdr,
        done: usize,
        call: impl FnOnce(&mut msghdr) -> R,
    ) -> R {
        let rest = self.after(done);
        (header.msg_iov, header.msg_iovlen) = (rest.as_ptr().cast_mut(), rest.len() as _);
        call(&mut header)
    }
}

/// A header with no address and no control data.
pub(super) fn plain_header() -> msghdr {
    // SAFETY: F2; zeros are a valid `msghdr`.
    unsafe { std::mem::zeroed() }
}
