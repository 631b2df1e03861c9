//! Who is boosted, and for how long.

use std::fs;
use std::process::Stdio;

use arachne_arbiter::Priority;
use nix::sys::signal::Signal;
use serde_json::Value;
use support::daemon::{Actor, Daemon};
use support::process::{boosted_threads, cpus_allowed_for, kernel_thread, real_time_priority};
use support::{hold_until, tools};

use crate::{NO_FORCE, PLAYER, boosting, can, is_root};

fn service(daemon: &Daemon, uid: &str, priority: &str) -> Actor {
    Actor::start(daemon.command(&["as", uid, "responder", priority]).stderr(Stdio::null()))
}

/// Returns the worker.
#[track_caller]
fn await_boost(service: &mut Actor) -> i32 {
    let mut worker = 0;
    hold_until("the worker alone is boosted", || {
        worker = service.ask("").parse().unwrap();
        boosted_threads(service.pid()) == [worker]
    });
    worker
}

#[test]
fn a_boost_comes_and_goes_with_the_grant_and_is_not_inherited() {
    let Some((daemon, cpu)) = boosting(&NO_FORCE) else { return };
    assert_eq!(real_time_priority(daemon.process.pid()), 2, "the daemon is above its clients");
    let mut humble = service(&daemon, "0", "6");
    assert_eq!(cpus_allowed_for(await_boost(&mut humble)), cpu);
    assert_eq!(real_time_priority(humble.ask("start a thread").parse().unwrap()), 0);

    let mut urgent = service(&daemon, "0", "1");
    await_boost(&mut urgent);
    assert_eq!(boosted_threads(humble.pid()), [0; 0]);
    drop(urgent);
    await_boost(&mut humble);
}

#[test]
fn a_pin_and_a_boost_follow_the_core_through_a_takeover() {
    let Some((daemon, cpu)) = boosting(&NO_FORCE) else { return };
    let mut service = service(&daemon, "0", "4");
    for _ in 0..2 {
        let stuck = await_boost(&mut service);
        service.ask("stall");
        let spare = await_boost(&mut service);
        assert!(spare != stuck && cpus_allowed_for(spare) == cpu);
        assert!(cpus_allowed_for(stuck) != cpu || cpus_allowed_for(0) == cpu);
    }
}

#[test]
fn a_thread_of_the_library_is_boosted_only_while_it_has_a_core() {
    let Some((mut daemon, _)) = boosting(&NO_FORCE) else { return };
    let client = daemon.connect();
    let mut thread = client.enroll_current_thread().unwrap();
    client.request(1, Priority::DEFAULT);
    let core = thread.wait_for_core().unwrap();
    assert_eq!(real_time_priority(kernel_thread()), 1);
    client.request(0, Priority::DEFAULT);
    drop(core);
    hold_until("the boost has gone", || real_time_priority(kernel_thread()) == 0);

    client.request(1, Priority::DEFAULT);
    let core = thread.wait_for_core().unwrap();
    daemon.process.end_with(Signal::SIGKILL);
    drop(core);
    assert!(thread.wait_for_core().is_err());
    assert_eq!(real_time_priority(kernel_thread()), 0);
}

#[test]
fn only_the_users_that_the_operator_names_are_boosted() {
    let Some((daemon, cpu)) = boosting(&["--boost-user", " 1234, Daemon,"]) else { return };
    let mut stranger = service(&daemon, "1235", "6");
    hold_until("it has the core", || cpus_allowed_for(stranger.ask("").parse().unwrap()) == cpu);
    assert_eq!(daemon.client(stranger.pid()).unwrap()["may_boost"], false);
    assert_eq!(boosted_threads(stranger.pid()), [0; 0]);
    await_boost(&mut service(&daemon, "1234", "1"));
}

#[test]
fn a_thread_that_leaves_its_cpu_loses_the_boost() {
    let Some((daemon, _)) = boosting(&[]) else { return };
    let mut service = service(&daemon, "0", "4");
    await_boost(&mut service);
    hold_until("it has lost it", || {
        real_time_priority(service.ask("leave the core").parse().unwrap()) == 0
    });
}

#[test]
fn no_boost_outlives_the_daemon() {
    let Some((mut daemon, _)) = boosting(&["--boost-user", "1234"]) else { return };
    let (mut service, all) = (service(&daemon, "1234", "4"), cpus_allowed_for(0));
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let worker = await_boost(&mut service);
        daemon.process.end_with(signal);
        hold_until("it is unpinned", || cpus_allowed_for(worker) == all);
        assert_eq!(real_time_priority(worker), 0, "the boost goes first");
        daemon.restart();
    }
}

#[test]
fn the_journal_undoes_the_boost_of_a_client_that_cannot() {
    let Some((mut daemon, _)) = boosting(&[]) else { return };
    for is_restarted in [true, false] {
        let mut service = service(&daemon, "0", "4");
        await_boost(&mut service);
        service.signal(Signal::SIGSTOP);
        nix::sys::wait::waitpid(
            nix::unistd::Pid::from_raw(service.pid()),
            Some(nix::sys::wait::WaitPidFlag::WUNTRACED),
        )
        .unwrap();
        assert!(daemon.restore().contains("nothing to undo"), "the daemon is still running");
        daemon.process.end_with(Signal::SIGKILL);
        if is_restarted {
            daemon.restart();
        } else {
            assert!(daemon.restore().contains("Boosts have been undone"));
        }
        assert_eq!(boosted_threads(service.pid()), [0; 0]);
    }
}

/// The daemon of commit 2fe3c4ff16e6b8c5c9c72fe12a116d029e3879a4 left this journal when it was killed with one
/// boosted client. Never edit it: for a new format, add a file.
#[test]
fn restore_undoes_a_journal_of_version_1() {
    let Some((daemon, _)) = boosting(&[]) else { return };
    let mut client = Actor::start(tools::command("chrt").args(["-R", "1", "cat"]));
    assert_eq!(client.ask("started"), "started");
    assert_eq!(real_time_priority(client.pid()), 1);

    let mut journal: Value = serde_json::from_str(include_str!("boost-journal-1.json")).unwrap();
    let stat = fs::read_to_string(format!("/proc/{}/stat", client.pid())).unwrap();
    let start_time: u64 = stat.split(' ').nth(21).unwrap().parse().unwrap();
    let recorded = journal["processes"].as_object_mut().unwrap();
    assert!(std::mem::take(recorded).values().map(Value::is_u64).eq([true]));
    recorded.insert(client.pid().to_string(), start_time.into());
    journal["boot"] = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().into();
    let path = daemon.directory.path().join("boost-82fbe1f319b36d1b.json");
    fs::write(&path, journal.to_string()).unwrap();

    assert!(daemon.restore().contains("Boosts have been undone"));
    assert!(real_time_priority(client.pid()) == 0 && !path.exists());
}

#[test]
fn a_daemon_that_the_kernel_refuses_says_why_and_still_grants() {
    if !is_root() || !can("two CPUs", cpus_allowed_for(0).len() > 1) {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let (socket, log) = (directory.path().join("socket"), directory.path().join("log"));
    let mut serve = tools::command("bash");
    serve.args(["-c", r#"ulimit -r 0; exec setpriv --bounding-set -sys_nice "$@""#, "bash"]);
    serve.args([PLAYER, "--role", "arbiter", "serve", "--boost", "--state-dir"]);
    serve.arg(directory.path()).env("ARACHNE_SOCKET", &socket);
    let _daemon = Actor::start(serve.stderr(fs::File::create(&log).unwrap()));
    // Without that capability, a daemon can move only a process that has no more than it has.
    let mut client = tools::command("setpriv");
    client.args(["--bounding-set", "-sys_nice", PLAYER, "--role", "responder", "4"]);
    let mut client = Actor::start(client.env("ARACHNE_SOCKET", &socket).stderr(Stdio::null()));
    hold_until("it has a core", || cpus_allowed_for(client.ask("").parse().unwrap()).len() == 1);
    assert_eq!(boosted_threads(client.pid()), [0; 0]);
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains("going on without --boost") && log.contains("CAP_SYS_NICE"), "{log}");
}
