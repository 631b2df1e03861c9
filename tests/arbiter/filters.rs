//! A program under a seccomp filter, beside a daemon.

use arachne::Runtime;
use nix::sys::signal::Signal;
use support::child::isolated;
use support::process::boosted_threads;
use support::{hold_until, seccomp};

use crate::{boosting, one_core};

const ACTIONS: [u32; 3] = [
    libc::SECCOMP_RET_KILL_PROCESS,
    libc::SECCOMP_RET_TRAP,
    libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
];

#[test]
fn one_that_may_not_schedule_gets_cores_but_no_boost_and_outlives_the_daemon() {
    isolated(&[], || {
        let (mut daemon, cpu) = boosting(&[]).unwrap_or_else(|| one_core(&[]));
        for (call, action) in
            [libc::SYS_sched_setaffinity, libc::SYS_sched_setscheduler].into_iter().zip(ACTIONS)
        {
            seccomp::forbid(call, None, action);
        }
        let runtime = daemon.runtime().min_cores(1).tokio(true).build().unwrap();
        let work = || {
            runtime.run(|| {
                arachne::run_blocking(|| support::compute_for(std::time::Duration::from_millis(30)))
            });
            runtime.block_on(async { tokio::spawn(async {}).await }).unwrap();
        };
        hold_until("it runs on the core", || {
            runtime.run(|| support::process::cpus_allowed_for(0)) == cpu
        });
        work();
        assert_eq!(boosted_threads(std::process::id() as i32), [0; 0]);
        daemon.process.end_with(Signal::SIGKILL);
        hold_until("it is embedded", || !runtime.metrics().has_arbiter());
        work();
    });
}

#[test]
fn one_that_may_not_speak_the_protocol_does_without() {
    isolated(&[], || {
        let (daemon, _) = one_core(&[]);
        for (call, action) in [libc::SYS_shutdown, libc::SYS_sendmsg, libc::SYS_getsockopt]
            .into_iter()
            .zip(ACTIONS.into_iter().rev())
        {
            seccomp::forbid(call, None, action);
            let runtime = Runtime::builder().socket(daemon.socket()).build().unwrap();
            assert!(!runtime.run(|| runtime.metrics().has_arbiter()));
        }
    });
}
