//! Waiting for any of several descriptors.

use std::cell::Cell;
use std::ffi::{c_int, c_short};
use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use libc::{nfds_t, pollfd};

use super::system::{checked, is_arachne_thread, probe};
use super::table::{self, Entry};
use super::waiting::{Direction, attempt};
use crate::boundary::{Errno, Result, or_else};
use crate::clock;

const READING: c_short = libc::POLLIN | libc::POLLRDNORM;
const WRITING: c_short = libc::POLLOUT | libc::POLLWRNORM | libc::POLLWRBAND;

/// As poll, blocking only this thread. It fails with EBADF if one of the descriptors is given to
/// arachne_close() meanwhile.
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
        // SAFETY: F1.
        let only = (count == 1 && !is_over).then(|| unsafe { fds.as_ref() }.copied());
        if let Some(only) = only.flatten().filter(|it| it.fd >= 0)
            && let Some(direction) = sole_direction(only.events)
            && let Some(ready) = await_one(only.fd, direction, &mut limit, || poll(0))?
        {
            return Ok(ready);
        }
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

fn sole_direction(events: c_short) -> Option<Direction> {
    match (events & READING != 0, events & WRITING != 0) {
        (true, false) => Some(Direction::Read),
        (false, true) if events & !WRITING == 0 => Some(Direction::Write),
        _ => None,
    }
}

/// The usual poll of a thread that has one connection. It allocates nothing, and the call that finds the descriptor ready is also
/// the one that reports it. `None` leaves the answer to the general form.
fn await_one(
    fd: c_int,
    direction: Direction,
    limit: &mut arachne::time::Sleep,
    poll: impl Fn() -> io::Result<c_int>,
) -> Result<Option<c_int>> {
    let (entry, has_polled, mut has_waited) = (table::entry(fd)?, Cell::new(false), false);
    let call = || match (has_polled.set(true), poll()?).1 {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        ready => Ok(ready),
    };
    // The number may name another file now, which the entry knows nothing of, and which epoll may refuse.
    let must_wait = || {
        entry.renew(direction == Direction::Write).is_ok() && (has_polled.get() || call().is_err())
    };
    let mut attempt = pin!(attempt(&entry, direction, call));
    arachne::wait(poll_fn(|cx| match attempt.as_mut().poll(cx) {
        Poll::Ready(result) => {
            Poll::Ready(entry.get_ref().check_open().map(|()| result.ok()).map_err(Errno::from))
        }
        Poll::Pending if !std::mem::replace(&mut has_waited, true) && !must_wait() => {
            Poll::Ready(Ok(None))
        }
        Poll::Pending => Pin::new(&mut *limit).poll(cx).map(|()| Ok(None)),
    }))
}

/// Blocks until one of the `wanted` events occurs. Returns false if `limit` expires first.
fn await_any(wanted: &[pollfd], limit: &mut arachne::time::Sleep) -> Result<bool> {
    let (mut waits, mut to_renew) = (Vec::new(), Vec::new());
    for &pollfd { fd, events, .. } in wanted.iter().filter(|it| it.fd >= 0) {
        let entry = table::entry(fd)?;
        // Errors and hang-ups wake both directions, so an entry with no events waits as a reader.
        let sides = [(Direction::Write, events & WRITING), (Direction::Read, events & !WRITING)];
        let is_wanted =
            |&(side, part): &(_, c_short)| part != 0 || (events == 0 && side == Direction::Read);
        for (side, part) in sides.into_iter().filter(is_wanted) {
            waits.push(Box::pin(await_events(Arc::clone(&entry), side, part)));
            to_renew.push((Arc::clone(&entry), side == Direction::Write));
        }
    }
    arachne::wait(poll_fn(|cx| {
        match waits.iter_mut().map(|it| it.as_mut().poll(cx)).find(Poll::is_ready) {
            Some(ended) => ended.map(|result| Ok(result.map(|()| true)?)),
            None => {
                to_renew.drain(..).try_for_each(|(entry, is_writing)| entry.renew(is_writing))?;
                Pin::new(&mut *limit).poll(cx).map(|()| Ok(false))
            }
        }
    }))
}

async fn await_events(entry: Entry, direction: Direction, events: c_short) -> io::Result<()> {
    let fd = entry.as_raw_fd();
    if direction == Direction::Write || events & READING != 0 {
        return attempt(&entry, direction, || probe(fd, events).map(drop)).await;
    }
    // `attempt` would mark the descriptor as not readable, though `probe` has not checked for data, and
    // its readers could then hang.
    loop {
        let event = entry.next_read_event();
        entry.get_ref().check_open()?;
        if probe(fd, events).is_ok() {
            return Ok(());
        }
        match event.await {
            // A file that epoll refuses, such as a regular one, has no such events.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => std::future::pending().await,
            result => result?,
        }
    }
}
