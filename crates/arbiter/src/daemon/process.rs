//! What `/proc` says of a client. Process and thread ids are those of the daemon's namespace.

use std::{fs, io};

use crate::{CpuList, sys};

/// A scan of this many threads takes some tens of milliseconds.
const MOST_SCANNED: usize = 4096;

pub(super) fn name(pid: i32) -> String {
    let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end().replace(char::is_control, "?")
}

/// With the id, this names one process for as long as the machine is up.
pub(super) fn start_time(pid: i32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(19)?.parse().ok()
}

/// Oldest first.
pub(super) fn threads(pid: i32) -> impl Iterator<Item = i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A thread's ids, from the daemon's PID namespace to its own.
fn ids(pid: i32, thread: i32) -> Vec<i32> {
    let status = fs::read(format!("/proc/{pid}/task/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
    line.split_whitespace().filter_map(|id| id.parse().ok()).collect()
}

/// Finds the thread of `pid` that calls itself `claimed`. Adds the files that it read to `cost`.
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

/// Checks first that the id has not passed to a thread of another process.
pub(super) fn move_thread(pid: i32, thread: i32, cpus: &CpuList) -> io::Result<()> {
    if sys::is_thread_of(pid, thread) {
        sys::set_affinity(thread, cpus)
    } else {
        Err(io::Error::from_raw_os_error(libc::ESRCH))
    }
}
