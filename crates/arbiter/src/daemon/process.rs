//! Reads a client's details from `/proc`. Process and thread ids are those of the daemon's PID
//! namespace, unless stated.

use std::collections::{BTreeSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, io};

use procfs_core::FromRead;
use procfs_core::process::{LimitValue, Limits, Schedstat, Stat, Status};

use crate::{CpuList, sys};

/// The most threads that one search examines. This many take some tens of milliseconds.
const MOST_SCANNED: usize = 4096;

/// A process's name may be any bytes, which the parsers do not all allow for.
fn read<T: FromRead>(path: String) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&fs::read(path).ok()?).as_bytes()).ok()
}

pub(super) fn stat(pid: i32) -> Option<Stat> {
    read(format!("/proc/{pid}/stat"))
}

pub(super) fn name(pid: i32) -> String {
    stat(pid).map_or_else(String::new, |it| it.comm.replace(char::is_control, "?"))
}

/// When a process started. Ids are reused, but an id and a start time identify one process until
/// the machine reboots.
pub(super) fn start_time(pid: i32) -> Option<u64> {
    Some(stat(pid)?.starttime)
}

/// How long a thread has run, and how long it has waited for a CPU.
pub(super) fn run_and_wait_times(pid: i32, thread: i32) -> Option<[Duration; 2]> {
    let times: Schedstat = read(format!("/proc/{pid}/task/{thread}/schedstat"))?;
    Some([times.sum_exec_runtime, times.run_delay].map(Duration::from_nanos))
}

/// Whether the kernel would kill the process if a real-time thread of it ran for long.
pub(super) fn has_real_time_limit(pid: i32) -> bool {
    let limits = read::<Limits>(format!("/proc/{pid}/limits"));
    limits.is_none_or(|it| !matches!(it.max_realtime_timeout.soft_limit, LimitValue::Unlimited))
}

/// The children that one of a process's threads has.
pub(super) fn children(pid: i32, thread: i32) -> Vec<i32> {
    let list =
        fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    list.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// Each of the `roots` and its descendants, parents first, with their threads. It stops at
/// [`MOST_SCANNED`] threads.
pub(super) fn trees(roots: impl IntoIterator<Item = i32>) -> Vec<(i32, Vec<i32>)> {
    let (mut unvisited, mut seen) = (VecDeque::from_iter(roots), BTreeSet::new());
    let (mut found, mut room) = (Vec::new(), MOST_SCANNED);
    while let Some(pid) = unvisited.pop_front().filter(|_| room > 0) {
        if seen.insert(pid) {
            let threads: Vec<_> = threads(pid).take(room).collect();
            room -= threads.len().max(1);
            unvisited.extend(threads.iter().flat_map(|&thread| children(pid, thread)));
            found.push((pid, threads));
        }
    }
    found
}

fn status(pid: i32, thread: i32) -> Option<Status> {
    read(format!("/proc/{pid}/task/{thread}/status"))
}

/// Whether a thread's real, effective and saved user are all `uid`.
pub(super) fn belongs_to(pid: i32, thread: i32, uid: u32) -> bool {
    status(pid, thread).is_some_and(|it| [it.ruid, it.euid, it.suid] == [uid; 3])
}

/// The ids of a process's threads, oldest first.
pub(super) fn threads(pid: i32) -> impl Iterator<Item = i32> {
    numbers_in(format!("/proc/{pid}/task"))
}

pub(super) fn numbers_in(folder: String) -> impl Iterator<Item = i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// It is much cheaper than listing them: the folder has a link for each, and two more.
pub(super) fn thread_count(pid: i32) -> usize {
    let links = fs::metadata(format!("/proc/{pid}/task")).map_or(0, |folder| folder.nlink());
    (links as usize).saturating_sub(2)
}

/// A thread's id in each PID namespace, from the daemon's down to its own.
fn ids(pid: i32, thread: i32) -> Vec<i32> {
    status(pid, thread).and_then(|it| it.nspid).unwrap_or_default()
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

/// Finds the process whose id in `pid`'s own PID namespace is `claimed`. Adds the number of files read to `cost`.
///
/// Without the right to trace them, processes of sibling namespaces can be told apart only by their cgroups, and by
/// having started at about the same time as `pid`.
pub(super) fn find_neighbour(pid: i32, claimed: i32, cost: &mut usize) -> Option<i32> {
    let depth = ids(pid, pid).len().saturating_sub(1);
    if depth == 0 {
        return sys::is_thread_of(claimed, claimed).then_some(claimed);
    }
    let cgroups = |pid| fs::read(format!("/proc/{pid}/cgroup")).ok();
    let (mut others, own) = (Vec::from_iter(numbers_in("/proc".to_owned())), cgroups(pid));
    let namespace = |pid| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let is_beside = |other| {
        namespace(pid).zip(namespace(other)).map_or_else(|| cgroups(other) == own, |(a, b)| a == b)
    };
    others.sort_by_key(|other| other.abs_diff(pid));
    *cost += others.len() / 8;
    others.into_iter().take(256).find(|&other| {
        *cost += 1;
        ids(other, other).get(depth) == Some(&claimed) && is_beside(other)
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
