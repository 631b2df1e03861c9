//! Waiting for any of several descriptors.

use std::ffi::{c_int, c_short};
use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::pin::Pin;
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
