//! Reads a client's details from `/proc`. Process and thread ids are those of the daemon's PID
//! namespace, unless stated.

use std::{fs, io};

use crate::{CpuList, sys};

/// The most threads that [`find_thread`] examines. This many take some tens of milliseconds.
const MOST_SCANNED: usize = 4096;

pub(super) fn name(pid: i32) -> String {
    let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end().replace(char::is_control, "?")
}

/// When a process started. Ids are reused, but an id and a start time identify one process until
/// the machine reboots.
pub(super) fn start_time(pid: i32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(19)?.parse().ok()
}

/// The ids of a process's threads, oldest first.
pub(super) fn threads(pid: i32) -> impl Iterator<Item = i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A thread's id in each PID namespace, from the daemon's down to its own.
fn ids(pid: i32, thread: i32) -> Vec<i32> {
    let status = fs::read(format!("/proc/{pid}/task/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
    line.split_whitespace().filter_map(|id| id.parse().ok()).collect()
}

/// Finds the thread of `pid` whose id in its own PID namespace is `claimed`. Adds the number of
/// files read to `cost`.
pub(super) fn find_thread(pid: i32, claimed: i32, cost: &mut usize) -> Option<i32> {
    *cost += 1;
    if ids(pid, pid).len() <= 1 {
        return sys::is_thread_of(pid, claimed).then_some(claimed);
    }
    let threads: Vec<_> = threads(pid).take(MOST_SCANNED).collect();
    threads.into_iter().rev().find(|&thread| {
        *cost += 1;
        ids(pid, thread).last() == Some(&claimed)
    })
}

/// Sets a thread's affinity, after checking that its id has not been reused by another process.
pub(super) fn move_thread(pid: i32, thread: i32, cpus: &CpuList) -> io::Result<()> {
    if sys::is_thread_of(pid, thread) {
        sys::set_affinity(thread, cpus)
    } else {
        Err(io::Error::from_raw_os_error(libc::ESRCH))
    }
}
