//! The state of the process: what the runtime finds there, and what it passes on.

use std::env;
use std::io::{self, Read};
use std::process::{Command, Stdio};

use arachne::policy::FixedPolicy;
use arachne::signal::{Signal, Signals};
use arachne::{Runtime, UseArbiter};
use nix::sys::prctl::get_timerslack;
use nix::sys::signal::{self, SigHandler, SigSet};
use support::child::isolated;
use support::process::{self, allowed_cpus, confine_process_to, cpus_allowed_for};
use support::{hold_until, seccomp};

fn greedy(pins: bool) -> Runtime {
    let settings = Runtime::builder().arbiter(UseArbiter::Never).policy(FixedPolicy::new());
    settings.pin(pins).build().unwrap()
}

fn cpus_of(thread: i32) -> Vec<usize> {
    cpus_allowed_for(thread).iter().collect()
}

#[test]
fn without_pinning_the_runtime_never_sets_an_affinity() {
    isolated(&[], || {
        seccomp::forbid(libc::SYS_sched_setaffinity, None, libc::SECCOMP_RET_KILL_PROCESS);
        let job = || arachne::run_blocking(|| arachne::process::status(&mut Command::new("true")));
        assert!(greedy(false).run(|| arachne::spawn(job).join()).unwrap().unwrap().success());
    });
}

#[test]
fn without_pinning_a_thread_or_child_inherits_what_it_would_from_std() {
    isolated(&[], || {
        SigSet::from(signal::SIGUSR1).thread_block().unwrap();
        let state = || {
            let script = "grep -E '^(SigBlk|SigIgn|Cpus_allowed|Umask):' /proc/self/status; \
                          cat /proc/self/timerslack_ns; ls /proc/self/fd; nice";
            let child = Command::new("sh").args(["-c", script]).output().unwrap().stdout;
            let own = (SigSet::thread_get_mask(), get_timerslack(), allowed_cpus());
            (own, String::from_utf8(child).unwrap())
        };
        let (before, runtime) = (state(), greedy(false));
        assert_eq!(runtime.run(|| std::thread::spawn(state).join().unwrap()), before);
        assert_eq!(runtime.spawn_blocking(state).join().unwrap(), before);
        assert_eq!(runtime.run(|| greedy(false).run(state)), before);
        drop(runtime);
        assert_eq!(state(), before);
    });
}

#[test]
fn a_thread_or_child_that_a_pinned_worker_starts_gets_every_cpu_back() {
    isolated(&[], || {
        let (all, runtime) = (allowed_cpus(), greedy(true));
        let (thread, mut child) = runtime.run(|| {
            assert_eq!(allowed_cpus().len(), 1);
            let all = all.clone();
            let thread =
                std::thread::spawn(move || hold_until("it is unpinned", || allowed_cpus() == all));
            (thread, Command::new("sleep").arg("60").spawn().unwrap())
        });
        thread.join().unwrap();
        hold_until("the child is unpinned", || cpus_of(child.id() as i32) == all);
        child.kill().and_then(|()| child.wait()).unwrap();
    });
}

#[test]
fn the_workers_of_another_runtime_stay_pinned_in_this_process_and_in_a_child() {
    const IS_INNER: &str = "ARACHNE_TEST_INNER";
    isolated(&[], || {
        let is_pinned = |runtime: &Runtime| runtime.run(allowed_cpus).len() == 1;
        if let Ok(count) = env::var(IS_INNER) {
            hold_until("it is unpinned", || allowed_cpus().len().to_string() == count);
            let runtime = greedy(true);
            eprintln!("built");
            io::stdin().read_to_end(&mut Vec::new()).unwrap();
            return assert!(is_pinned(&runtime));
        }
        let (all, runtime) = (allowed_cpus(), greedy(true));
        let await_a_sweep = || {
            let all = all.clone();
            let wait = move || hold_until("it is unpinned", || allowed_cpus() == all);
            runtime.run(|| std::thread::spawn(wait)).join().unwrap();
        };
        let mut inner = support::child::command();
        inner.env(IS_INNER, all.len().to_string()).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut child = runtime.run(|| inner.stdout(Stdio::null()).spawn().unwrap());
        child.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let neighbour = greedy(true);
        (0..2).for_each(|_| await_a_sweep());
        assert!(is_pinned(&neighbour));
        assert!(child.wait().unwrap().success());
    });
}

#[test]
fn the_runtime_follows_the_processs_cpus_and_not_one_threads() {
    isolated(&[], || {
        let all = allowed_cpus();
        let most = greedy(false).metrics().cores();
        for pins in [false, true] {
            confine_process_to(&all[..1]);
            let runtime = greedy(pins);
            let holds = |cores| (runtime.run(|| ()), runtime.metrics().cores() == cores).1;
            confine_process_to(&all);
            hold_until("it has grown", || holds(most));

            process::confine_to(&all[..1]);
            assert_eq!(runtime.spawn_blocking(allowed_cpus).join().unwrap(), all);
            assert!(holds(most));

            let last = &all[all.len() - 1..];
            confine_process_to(last);
            hold_until("it has shrunk", || holds(1) && runtime.run(allowed_cpus) == last);
        }
    });
}

#[test]
fn a_signal_gets_back_the_action_that_it_had() {
    isolated(&[], || {
        // SAFETY: neither action is a handler.
        let swap = |action| unsafe { signal::signal(signal::SIGHUP, action) }.unwrap();
        for action in [SigHandler::SigIgn, SigHandler::SigDfl] {
            swap(action);
            for _ in 0..2 {
                let signals = Signals::new([Signal::Hangup]).unwrap();
                signal::raise(signal::SIGHUP).unwrap();
                assert_eq!(signals.recv().unwrap(), Signal::Hangup);
            }
            assert_eq!(format!("{:?}", swap(action)), format!("{action:?}"));
        }
    });
}

#[test]
fn a_child_that_asks_to_die_with_its_parent_outlives_the_pools_idle_time() {
    use std::os::unix::process::CommandExt;
    let idle = std::time::Duration::from_millis(1);
    let runtime = Runtime::builder().blocking_keep_alive(idle).build().unwrap();
    let mut command = Command::new("sleep");
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(signal::SIGKILL)?)) };
    assert!(runtime.run(|| arachne::process::status(command.arg("0.1"))).unwrap().success());
}

#[test]
fn the_runtimes_stack_size_is_its_tasks_too() {
    let runtime = Runtime::builder().stack_size(16 << 20).build().unwrap();
    let task = async { std::hint::black_box(&mut [1u8; 6 << 20])[77] };
    assert_eq!(runtime.block_on(runtime.spawn_task(task)).unwrap(), 1);
}
