//! The runtime as the arbiter's client.

use std::sync::mpsc;
use std::time::Duration;

use arachne::{Builder, Class, Error, Runtime, current_core};
use arachne_arbiter::CpuList;
use nix::sys::signal::Signal;
use support::child::isolated;
use support::daemon::Daemon;
use support::hold_until;
use support::process::{self, cpus_allowed_for, kernel_thread};
use support::stall::{STALLS, Stalls};

use crate::{NO_FORCE, PLAYER, one_core};

fn is_running_on(cpu: CpuList) -> bool {
    cpus_allowed_for(0) == cpu && current_core().is_some_and(|core| cpu.contains(core.number()))
}

fn await_running_on(cpu: CpuList) {
    hold_until("the worker is on the core that it is told it has", || is_running_on(cpu));
}

fn await_work_on(runtime: &Runtime, cpu: CpuList) {
    hold_until("work runs on the core", || runtime.run(|| is_running_on(cpu)));
}

#[test]
fn it_takes_a_core_for_work_and_holds_none_when_idle() {
    let (daemon, cpu) = one_core(&[]);
    let runtime = Runtime::builder().socket(daemon.socket()).build().unwrap();
    assert!(runtime.metrics().has_arbiter());
    for _ in 0..3 {
        runtime.run(|| await_running_on(cpu));
        hold_until("the core is back", || daemon.status()["cpus"][0]["state"] == "shared");
    }
    drop(runtime);
    hold_until("it has left", || daemon.status()["clients"][0].is_null());
}

#[test]
fn a_stuck_thread_is_evicted_without_force_and_later_gets_the_core_again() {
    let (daemon, cpu) = one_core(&NO_FORCE);
    let humble = daemon.runtime().priority(6).build().unwrap();
    let urgent = daemon.runtime().priority(1).min_cores(1);
    // This thread never yields, so only the monitor can hear the order.
    humble.run(|| {
        await_running_on(cpu);
        let urgent = urgent.build().unwrap();
        hold_until("the core has moved", || {
            urgent.metrics().cores() == 1 && current_core().is_none()
        });
        assert_eq!(humble.spawn(|| 7).join().unwrap(), 7, "work goes on with no core");
        drop(urgent);
        await_running_on(cpu);
    });
}

#[test]
fn a_spare_runs_on_the_granted_core_and_leaves_it_when_that_is_recalled() {
    let (daemon, cpu) = one_core(&NO_FORCE);
    let after = Some(Duration::from_micros(100));
    let humble = daemon.runtime().priority(6).min_cores(1).takeover_after(after).build().unwrap();
    for how in STALLS {
        await_work_on(&humble, cpu);
        let (stalls, (report, reported)) = (Stalls::default(), mpsc::channel());
        let job = stalls.job(how);
        humble.spawn(move || (report.send(kernel_thread()).unwrap(), job()));
        let stuck = reported.recv().unwrap();
        hold_until("another worker runs on the core", || {
            humble.run(|| is_running_on(cpu) && kernel_thread() != stuck)
        });

        let urgent = daemon.runtime().priority(1).min_cores(1).build().unwrap();
        hold_until("the core has moved", || urgent.metrics().cores() == 1);
        hold_until("the job has left it", || {
            cpus_allowed_for(stuck) != cpu || cpus_allowed_for(0) == cpu
        });
        hold_until("work goes on with no core", || humble.run(current_core).is_none());
    }
}

#[test]
fn an_exclusive_thread_runs_without_a_core_until_there_is_one() {
    let (daemon, cpu) = one_core(&NO_FORCE);
    let (runtime, (release, released)) =
        (daemon.runtime().max_cores(1).build().unwrap(), mpsc::channel::<()>());
    let rival = daemon.runtime().priority(0).min_cores(1).build().unwrap();
    hold_until("the rival has the core", || rival.metrics().cores() == 1);
    let exclusive = || Builder::new().class(Class::EXCLUSIVE);
    let tenant =
        exclusive().spawn_on(&runtime.handle(), move || (await_running_on(cpu), released.recv()));
    drop(rival);
    assert!(matches!(
        exclusive().spawn_on(&runtime.handle(), || ()),
        Err(Error::NoCoreAvailable(_))
    ));
    assert_eq!(runtime.run(current_core), None);
    drop(release);
    assert!(tenant.unwrap().join().is_ok());
    await_work_on(&runtime, cpu);
}

#[test]
fn it_carries_on_while_the_daemon_is_dead_and_rejoins_without_polling() {
    isolated(&[], || {
        let ((mut daemon, cpu), all) = (one_core(&[]), cpus_allowed_for(0));
        let runtime = daemon.runtime().min_cores(1).build().unwrap();
        for signal in [Signal::SIGKILL, Signal::SIGTERM] {
            await_work_on(&runtime, cpu);
            assert_eq!(daemon.process.end_with(signal), signal == Signal::SIGTERM);
            hold_until("it is embedded", || !runtime.metrics().has_arbiter());
            assert_eq!(
                runtime.run(|| (cpus_allowed_for(0), current_core().is_some())),
                (all, true)
            );
            if signal == Signal::SIGTERM {
                std::fs::remove_dir(daemon.socket().parent().unwrap()).unwrap();
            }
            hold_until("nothing wakes for 1.2 s", || {
                let before = process::arachne_sleeps();
                std::thread::sleep(Duration::from_millis(1200));
                process::arachne_sleeps() == before
            });
            daemon.restart();
            hold_until("it has rejoined", || daemon.cpus_of(std::process::id() as i32) == cpu);
        }
    });
}

#[test]
fn a_stopped_daemon_stops_no_client() {
    let (daemon, _) = one_core(&[]);
    let runtime = daemon.runtime().build().unwrap();
    daemon.process.signal(Signal::SIGSTOP);
    assert_eq!(
        runtime.run(|| (0..1000).map(|_| arachne::spawn(|| 1).join().unwrap()).sum::<u32>()),
        1000
    );
    drop(runtime);
}

#[test]
fn competing_runtimes_finish_all_their_work() {
    let daemon = Daemon::start(PLAYER, &["--unmanaged", "0"]);
    std::thread::scope(|scope| {
        for priority in [2, 4, 4] {
            let runtime = daemon.runtime().priority(priority).build().unwrap();
            scope.spawn(move || {
                for round in 0..30 {
                    let work = |job| {
                        move || {
                            (
                                support::spin_for(Duration::from_micros(20)),
                                arachne::yield_now(),
                                job,
                            )
                                .2
                        }
                    };
                    let jobs: Vec<_> =
                        runtime.run(|| (0..100u32).map(|job| arachne::spawn(work(job))).collect());
                    assert_eq!(jobs.into_iter().map(|job| job.join().unwrap()).sum::<u32>(), 4950);
                    std::thread::sleep(Duration::from_millis(round % 4 * u64::from(priority)));
                }
                hold_until("its cores are back", || runtime.metrics().cores() == 0);
            });
        }
    });
}

#[test]
fn the_blocking_pools_threads_are_freed_when_the_daemon_dies() {
    isolated(&[], || {
        let Some((mut daemon, cpu)) = crate::boosting(&NO_FORCE) else { return };
        let (runtime, all) = (daemon.runtime().min_cores(1).build().unwrap(), cpus_allowed_for(0));
        await_work_on(&runtime, cpu);
        let thread = runtime.run(|| arachne::run_blocking(support::process::kernel_thread));
        daemon.process.end_with(Signal::SIGKILL);
        hold_until("it may use every CPU", || cpus_allowed_for(thread) == all);
    });
}
