//! Boosted threads that never sleep, which would hold up a real machine's other work.

use std::process::Stdio;

use arachne_arbiter::CpuList;
use support::daemon::{Actor, Daemon};
use support::hold_until;
use support::process::{boosted_threads, confine_to, cpus_allowed_for, real_time_priority};

use crate::{Service, all, assert_in_guest};

/// It grants only CPU 1.
fn boosting_daemon() -> Daemon {
    assert_in_guest();
    Daemon::start("/player", &["--boost", "--cpus", "0-1"])
}

#[test]
#[ignore = "runs in the guest"]
fn a_boosted_worker_in_any_cgroup_does_not_starve_its_spare() {
    let daemon = boosting_daemon();
    // The second has no other CPU for its monitor.
    for cpus in ["0-7", "1"] {
        let mut command = std::process::Command::new("taskset");
        command.args(["-c", cpus, "/player", "--role", "responder", "4"]).stderr(Stdio::null());
        let service = Actor::start(command.env("ARACHNE_SOCKET", daemon.socket()));
        let mut service = Service::start("pod.slice", service);
        let service = &mut service.0;
        let worker = service.ask("");
        for _ in 0..2 {
            assert_ne!(service.ask("stall"), worker, "a spare has taken over");
            hold_until("work runs boosted", || {
                real_time_priority(service.ask("").parse().unwrap()) == 1
            });
        }
    }
}

#[test]
#[ignore = "runs in the guest"]
fn other_threads_get_a_turn_on_a_boosted_cpu_even_if_the_kernel_sets_no_limit() {
    let (daemon, limit) = (boosting_daemon(), "/proc/sys/kernel/sched_rt_runtime_us");
    std::fs::write(limit, "-1").unwrap();
    let holder = daemon.cast(&["holder", "4", "stubborn"]);
    hold_until("it is boosted", || boosted_threads(holder.pid()).len() == 1);
    // The call returns only once the caller has run on that CPU.
    std::thread::spawn(|| (confine_to(&[1]), std::thread::sleep(support::PATIENCE / 600)))
        .join()
        .unwrap();
    hold_until("it is boosted again", || boosted_threads(holder.pid()).len() == 1);
    std::fs::write(limit, "950000").unwrap();
}

#[test]
#[ignore = "runs in the guest"]
fn a_wrapped_program_gets_a_core_for_each_busy_process() {
    assert_in_guest();
    let daemon = Daemon::start("/player", &["--boost"]);
    let script =
        "for i in 1 2 3; do (while kill -0 $$; do :; done 2>/dev/null) & pids=\"$pids $!\"; done
                  while read line; do echo $pids; done";
    let mut wrapper = daemon.cast(&["arbiter", "run", "--max-cores", "3", "sh", "-c", script]);
    let busy: Vec<i32> = wrapper.ask("").split(' ').map(|pid| pid.parse().unwrap()).collect();
    let granted = || -> CpuList {
        let cpus = daemon.status()["clients"][0]["cpus"].as_array().cloned();
        cpus.into_iter().flatten().map(|cpu| cpu.as_u64().unwrap() as usize).collect()
    };
    let are_on = |cpus, priority| {
        busy.iter().all(|&pid| (cpus_allowed_for(pid), real_time_priority(pid)) == (cpus, priority))
    };
    hold_until("they are boosted on three cores", || granted().len() == 3 && are_on(granted(), 1));
    let urgent = crate::join(&daemon, &["1", "7"]);
    hold_until("they are on the shared CPU", || are_on(CpuList::from_iter([0]), 0));
    drop((urgent, daemon));
    hold_until("they are free", || are_on(all(), 0));
}
