//! Setting `O_NONBLOCK` for a while.
//!
//! Duplicates share the flag, as standard input and output often do. So whoever clears it must see that no other user here loses it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Mutex;

use nix::errno::Errno;

use super::atomics::{Locked, lock};
use super::fork::{PerProcess, Process};

/// For each user's device, inode and descriptor, whether it must clear the flag.
type Users = BTreeMap<(u64, u64, RawFd), bool>;

fn users() -> Locked<'static, Users> {
    static USERS: PerProcess<Mutex<Users>> = PerProcess::new();
    lock(USERS.get_or_init(Mutex::default))
}

/// Drop it while the descriptor is still open. In a forked child that does nothing, since the parent still needs the flag.
pub(crate) struct Nonblocking((u64, u64, RawFd), Process);

impl Nonblocking {
    pub(crate) fn set(fd: BorrowedFd<'_>) -> io::Result<Nonblocking> {
        let (file, mut users) = (nix::sys::stat::fstat(fd)?, users());
        let key = (file.st_dev, file.st_ino, fd.as_raw_fd());
        *users.entry(key).or_default() |= !replace_flag(key.2, true)?;
        Ok(Nonblocking(key, Process::current()))
    }
}

impl Drop for Nonblocking {
    fn drop(&mut self) {
        let ((device, inode, fd), mut users) = (self.0, users());
        if !self.1.is_ancestor()
            && users.remove(&self.0) == Some(true)
            && replace_flag(fd, false).is_ok()
        {
            for (&(.., other), must_clear) in
                users.range_mut((device, inode, 0)..=(device, inode, RawFd::MAX))
            {
                *must_clear =
                    *must_clear || replace_flag(other, true).is_ok_and(|was_set| !was_set);
            }
        }
    }
}

fn replace_flag(fd: RawFd, is_set: bool) -> io::Result<bool> {
    // SAFETY: K1.
    unsafe {
        let before = Errno::result(libc::fcntl(fd, libc::F_GETFL))?;
        let flag = if is_set { libc::O_NONBLOCK } else { 0 };
        Errno::result(libc::fcntl(fd, libc::F_SETFL, before & !libc::O_NONBLOCK | flag))?;
        Ok(before & libc::O_NONBLOCK != 0)
    }
}
