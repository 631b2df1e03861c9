//! Waiting for any of several descriptors.

use std::ffi::{c_int, c_short};
use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use libc::{nfds_t, pollfd};

use super::table::{self, Entry};
use super::waiting::{Direction, attempt, checked, is_arachne_thread};
use crate::boundary::{Errno, Result, or_else};
use crate::clock;

const PROBE_INTERVAL: Duration = Duration::from_millis(10);
const READING: c_short = libc::POLLIN | libc::POLLRDNORM;
const WRITING: c_short = libc::POLLOUT | libc::POLLWRNORM | libc::POLLWRBAND;

/// As poll, blocking only this thread. It fails with EBADF if one of the descriptors is given to
/// arachne_close() meanwhile. Events such as POLLPRI and POLLRDHUP can be up to 10 ms late, unless
/// POLLIN is requested with them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_poll(
    fds: *mut pollfd,
    count: nfds_t,
    milliseconds: c_int,
) -> c_int {
    let poll = |limit| {
        // SAFETY: F1.
        checked(unsafe { libc::poll(fds, count, limit) } as isize).map(|ready| ready as c_int)
    };
    or_else(-1, || {
        if !is_arachne_thread() {
            return Ok(poll(milliseconds)?);
        }
        let mut limit = arachne::time::sleep(clock::milliseconds(milliseconds));
        let mut is_over = milliseconds == 0;
        loop {
            match poll(0).map_err(Errno::from) {
                Ok(0) if !is_over => {}
                Err(Errno(libc::EINTR)) => continue,
                ready => return ready,
            }
            // SAFETY: F1; `poll` has just accepted `fds` as an array of `count` entries.
            let wanted: Vec<_> =
                (0..count as usize).map(|at| unsafe { fds.add(at).read() }).collect();
            is_over = !await_any(&wanted, &mut limit)?;
        }
    })
}

/// Blocks until one of the `wanted` events occurs. Returns false if `limit` expires first.
fn await_any(wanted: &[pollfd], limit: &mut arachne::time::Sleep) -> Result<bool> {
    let mut waits = Vec::new();
    for &pollfd { fd, events, .. } in wanted.iter().filter(|it| it.fd >= 0) {
        let entry = table::entry(fd)?;
        // Errors and hang-ups wake both directions, so an entry with no events waits as a reader.
        let sides = [(Direction::Write, events & WRITING), (Direction::Read, events & !WRITING)];
        let is_wanted =
            |&(side, part): &(_, c_short)| part != 0 || (events == 0 && side == Direction::Read);
        let wait = |(side, part)| Box::pin(await_events(Arc::clone(&entry), side, part));
        waits.extend(sides.into_iter().filter(is_wanted).map(wait));
    }
    arachne::wait(poll_fn(|cx| {
        match waits.iter_mut().map(|it| it.as_mut().poll(cx)).find(Poll::is_ready) {
            Some(ended) => ended.map(|result| Ok(result.map(|()| true)?)),
            None => Pin::new(&mut *limit).poll(cx).map(|()| Ok(false)),
        }
    }))
}

async fn await_events(entry: Entry, direction: Direction, events: c_short) -> io::Result<()> {
    let fd = entry.as_raw_fd();
    if direction == Direction::Write || events & READING != 0 {
        return attempt(&entry, direction, || probe(fd, events)).await;
    }
    // Waiting through epoll would mark the descriptor as not readable, though `probe` has not
    // checked for data, and its readers could then hang. So probe on a timer instead.
    while entry.get_ref().check_open().map(|()| probe(fd, events).is_err())? {
        arachne::time::sleep(PROBE_INTERVAL).await;
    }
    Ok(())
}

/// Fails with `WouldBlock` unless one of `events` has come.
pub(super) fn probe(fd: c_int, events: c_short) -> io::Result<()> {
    // SAFETY: F2.
    match checked(unsafe { libc::poll(&mut pollfd { fd, events, revents: 0 }, 1, 0) } as isize)? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}
