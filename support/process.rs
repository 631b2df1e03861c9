//! What the kernel says about this process.

use std::fs;
use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{Pid, Uid, setuid};

/// A number from a `status` file in `/proc`.
fn status_field(path: &str, field: &str) -> Option<u64> {
    let status = fs::read_to_string(path).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.split_whitespace().next()?.parse().ok()
}

/// A size from `/proc/self/status`, such as `VmRSS`, in bytes.
pub fn memory(field: &str) -> u64 {
    status_field("/proc/self/status", field).unwrap() * 1024
}

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).unwrap().into()
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The `/proc` directory of each kernel thread that Arachne started.
pub fn arachne_threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let paths = tasks.map(|task| task.unwrap().path().display().to_string());
    let is_ours = |path: &String| {
        fs::read_to_string(format!("{path}/comm")).is_ok_and(|name| name.starts_with("arachne-"))
    };
    paths.filter(is_ours).collect()
}

/// Starts the thread that drives timers outside any worker, which stays for good.
pub fn start_fallback_driver() {
    // A short sleep could be over before its first poll, and would then set no timer.
    let sleep = pin!(arachne::time::sleep(crate::PATIENCE));
    assert!(sleep.poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

/// How many kernel threads the process has, without those of donors, which follow the number of threads.
pub fn threads_but_donors() -> usize {
    let name = |thread| fs::read_to_string(format!("/proc/self/task/{thread}/comm"));
    kernel_threads().into_iter().flat_map(name).filter(|name| name != "arachne-donor\n").count()
}

/// How many times those threads have gone to sleep.
pub fn arachne_sleeps() -> u64 {
    let sleeps = |path: &String| status_field(&format!("{path}/status"), "voluntary_ctxt_switches");
    arachne_threads().iter().filter_map(sleeps).sum()
}

/// The CPUs that the calling kernel thread may use.
pub fn allowed_cpus() -> Vec<usize> {
    cpus_allowed_for(0).iter().collect()
}

/// Confines the calling kernel thread to `cpus`.
pub fn confine_to(cpus: &[usize]) {
    sched_setaffinity(Pid::from_raw(0), &cpu_set(cpus)).unwrap();
}

/// The calling kernel thread. Unlike a thread-local, it cannot be cached across a switch.
pub fn kernel_thread() -> i32 {
    nix::unistd::gettid().as_raw()
}

/// The CPUs that any thread on the machine may use.
pub fn cpus_allowed_for(thread: i32) -> arachne_arbiter::CpuList {
    let set = sched_getaffinity(Pid::from_raw(thread)).unwrap();
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu).unwrap()).collect()
}

/// How many times the threads of a process have gone to sleep.
pub fn sleeps_of(pid: i32) -> u64 {
    let tasks = fs::read_dir(format!("/proc/{pid}/task"))
        .unwrap()
        .map(|task| task.unwrap().path().join("status"));
    tasks.filter_map(|status| status_field(status.to_str()?, "voluntary_ctxt_switches")).sum()
}

/// Raises the limit on open descriptors as far as it goes, and returns it.
pub fn raise_descriptor_limit() -> usize {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    most as usize
}

/// The CPU time that another process has used.
pub fn cpu_time_of(pid: u32) -> Duration {
    ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32)).and_then(ClockId::now).unwrap().into()
}

/// Its resident memory and page tables, in bytes.
pub fn memory_of(pid: u32) -> u64 {
    let field = |name| status_field(&format!("/proc/{pid}/status"), name).unwrap() * 1024;
    field("VmRSS") + field("VmPTE")
}

/// Runs `body` with a soft limit lowered. For the limit on processes, which root ignores, this
/// process becomes another user for good.
pub fn with_limit<R>(resource: Resource, limit: u64, body: impl FnOnce() -> R) -> R {
    if resource == Resource::RLIMIT_NPROC && Uid::effective().is_root() {
        setuid(Uid::from_raw(65534)).unwrap();
    }
    let (before, most) = getrlimit(resource).unwrap();
    setrlimit(resource, limit, most).unwrap();
    let result = body();
    setrlimit(resource, before, most).unwrap();
    result
}

/// The ids of this process's kernel threads.
pub fn kernel_threads() -> Vec<i32> {
    threads_of(std::process::id() as i32)
}

pub fn threads_of(pid: i32) -> Vec<i32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    tasks.map(|task| task.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect()
}

/// The real-time priority of any thread on the machine. It is 0 in the usual class, and 1 if boosted.
pub fn real_time_priority(thread: i32) -> u8 {
    let stat = fs::read_to_string(format!("/proc/{thread}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(") ").next().unwrap_or_default();
    after_name.split(' ').nth(37).map_or(0, |field| field.parse().unwrap())
}

pub fn boosted_threads(pid: i32) -> Vec<i32> {
    threads_of(pid).into_iter().filter(|&thread| real_time_priority(thread) > 0).collect()
}

/// Confines every thread of this process to `cpus`, as `taskset --all-tasks` does.
pub fn confine_process_to(cpus: &[usize]) {
    for thread in kernel_threads() {
        // It may have ended.
        let _ = sched_setaffinity(Pid::from_raw(thread), &cpu_set(cpus));
    }
}

fn cpu_set(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu).unwrap());
    set
}
