//! Sending a file. The system call has no flags, so those of a send are had in other ways.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{io, ptr};

use libc::{O_NONBLOCK, off_t, ssize_t};

use super::system::{checked, is_arachne_thread, option, set_status_flags, status_flags};
use super::table::{self, Entry};
use super::transfer::{count, on_file, transfer_all};
use super::waiting::{Direction, Operation};
use crate::boundary::{Errno, Opaque, lock};

/// As sendfile, blocking only this thread until all is sent, or the file ends. A socket has O_NONBLOCK
/// during each system call. Pages that are not in memory hold up the core while they are read, as in a
/// page fault. Any other `to` is treated as in arachne_write().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sendfile(
    to: c_int,
    from: c_int,
    offset: *mut off_t,
    size: usize,
) -> ssize_t {
    let offset = Opaque(offset.cast());
    // SAFETY: F1.
    let sendfile =
        |done| checked(unsafe { libc::sendfile(to, from, offset.get().cast(), size - done) });
    count(|| {
        let mut sending = Operation::begin(to, Direction::Write)?;
        let entry = Arc::clone(&sending.entry);
        let sent = if option(to, libc::SO_TYPE, 0).is_err() {
            transfer_all(&mut sending, size, |writing, done| on_file(writing, || sendfile(done)))
        } else if is_arachne_thread() {
            transfer_all(&mut sending, size, |sending, done| {
                sending.restart_timeout();
                sending.step(|| without_blocking(&entry, to, || without_sigpipe(|| sendfile(done))))
            })
        } else {
            without_sigpipe(|| sendfile(0)).map_err(Errno::from)
        };
        sent.map_err(|error| table::take_error(to).unwrap_or(error))
    })
}

fn without_blocking(
    entry: &Entry,
    fd: c_int,
    call: impl FnOnce() -> io::Result<usize>,
) -> io::Result<usize> {
    let _alone = lock(&entry.get_ref().flags);
    let flags = status_flags(fd)?;
    if flags & O_NONBLOCK != 0 {
        return call();
    }
    set_status_flags(fd, flags | O_NONBLOCK)?;
    (call(), set_status_flags(fd, flags)).0
}

/// Blocks the signal during `call`, and discards it if it came. If the program has blocked it, it stays.
fn without_sigpipe<T>(call: impl FnOnce() -> T) -> T {
    let (mut sigpipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: F2; each set is written before it is read.
    let was_blocked = unsafe {
        libc::sigemptyset(sigpipe.as_mut_ptr());
        libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), before.as_mut_ptr());
        libc::sigismember(before.as_ptr(), libc::SIGPIPE) == 1
    };
    let result = call();
    if !was_blocked {
        // SAFETY: F2.
        unsafe {
            libc::sigtimedwait(
                sigpipe.as_ptr(),
                ptr::null_mut(),
                &libc::timespec { tv_sec: 0, tv_nsec: 0 },
            );
            libc::pthread_sigmask(libc::SIG_UNBLOCK, sigpipe.as_ptr(), ptr::null_mut());
        }
    }
    result
}
