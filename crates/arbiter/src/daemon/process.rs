//! Reads a client's details from `/proc`. Process and thread ids are those of the daemon's PID
//! namespace, unless stated.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::time::Duration;
use std::{fs, io};

use crate::{CpuList, sys};

/// The most threads that one search examines. This many take some tens of milliseconds.
const MOST_SCANNED: usize = 4096;

pub(super) fn name(pid: i32) -> String {
    let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end().replace(char::is_control, "?")
}

/// When a process started. Ids are reused, but an id and a start time identify one process until
/// the machine reboots.
pub(super) fn start_time(pid: i32) -> Option<u64> {
    stat_fields(pid, 22..=22)?.pop()
}

/// The CPU time of a process, and of the children that it has reaped.
pub(super) fn cpu_time_with_children(pid: i32) -> Option<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    Some(TICK.mul_f64(stat_fields(pid, 14..=17)?.iter().sum::<u64>() as f64))
}

/// The fields are numbered as in proc_pid_stat(5).
fn stat_fields(pid: i32, numbers: RangeInclusive<usize>) -> Option<Vec<u64>> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let fields = (3..).zip(str::from_utf8(after_name).ok()?.split_whitespace());
    fields
        .filter(|(number, _)| numbers.contains(number))
        .map(|(_, field)| field.parse().ok())
        .collect()
}

/// How long a thread has run, and how long it has waited for a CPU.
pub(super) fn run_and_wait_times(pid: i32, thread: i32) -> Option<[Duration; 2]> {
    let text = fs::read_to_string(format!("/proc/{pid}/task/{thread}/schedstat")).ok()?;
    let mut times =
        text.split_whitespace().map(|field| field.parse().ok().map(Duration::from_nanos));
    Some([times.next()??, times.next()??])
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

/// What `/proc` says of one thread.
pub(super) struct ThreadStatus(String);

impl ThreadStatus {
    pub(super) fn read(pid: i32, thread: i32) -> ThreadStatus {
        let status = fs::read(format!("/proc/{pid}/task/{thread}/status")).unwrap_or_default();
        ThreadStatus(String::from_utf8_lossy(&status).into_owned())
    }

    fn numbers<T: FromStr>(&self, name: &str) -> Vec<T> {
        let line = self.0.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        line.split_whitespace().filter_map(|number| number.parse().ok()).collect()
    }

    /// Whether its real, effective and saved user are all `uid`.
    pub(super) fn belongs_to(&self, uid: u32) -> bool {
        self.numbers("Uid:").starts_with(&[uid; 3])
    }

    pub(super) fn parent(&self) -> Option<i32> {
        self.numbers("PPid:").pop()
    }
}

/// The ids of a process's threads, oldest first.
pub(super) fn threads(pid: i32) -> impl Iterator<Item = i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// It is much cheaper than listing them: the folder has a link for each, and two more.
pub(super) fn thread_count(pid: i32) -> usize {
    let links = fs::metadata(format!("/proc/{pid}/task")).map_or(0, |folder| folder.nlink());
    (links as usize).saturating_sub(2)
}

/// A thread's id in each PID namespace, from the daemon's down to its own.
fn ids(pid: i32, thread: i32) -> Vec<i32> {
    ThreadStatus::read(pid, thread).numbers("NSpid:")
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

/// Finds the child of `pid`'s main thread whose id in `pid`'s own PID namespace is `claimed`. It is among
/// the oldest.
pub(super) fn find_child(pid: i32, claimed: i32) -> Option<i32> {
    let depth = ids(pid, pid).len().checked_sub(1)?;
    children(pid, pid)
        .into_iter()
        .take(16)
        .find(|&child| ids(child, child).get(depth) == Some(&claimed))
}

/// Sets a thread's affinity, after checking that its id has not been reused by another process.
pub(super) fn move_thread(pid: i32, thread: i32, cpus: &CpuList) -> io::Result<()> {
    if sys::is_thread_of(pid, thread) {
        sys::set_affinity(thread, cpus)
    } else {
        Err(io::Error::from_raw_os_error(libc::ESRCH))
    }
}
