//! The client library on plain OS threads.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use arachne_arbiter::{Client, Error, Options, Priority};
use nix::sys::signal::Signal;
use support::daemon::Actor;
use support::hold_until;
use support::process::{confine_to, cpus_allowed_for, sleeps_of};

use crate::{NO_FORCE, PLAYER, can, is_root, one_core};

#[test]
fn a_core_goes_to_the_higher_priority_and_back_by_cooperation() {
    let ((daemon, cpu), before) = (one_core(&NO_FORCE), cpus_allowed_for(0));
    let holder = daemon.cast(&["holder", "5", "polite"]);
    hold_until("the holder has the core", || daemon.cpus_of(holder.pid()) == cpu);
    let client = daemon.connect();
    let mut thread = client.enroll_current_thread().unwrap();
    client.request(1, Priority::LOWEST);
    assert!(thread.wait_for_core_timeout(Duration::from_millis(30)).unwrap().is_none());

    client.request(1, Priority::HIGHEST);
    let core = thread.wait_for_core().unwrap();
    assert!(cpus_allowed_for(0) == cpu && cpu.contains(core.cpu()) && !core.must_release());
    client.request(0, Priority::HIGHEST);
    hold_until("the core is recalled", || core.must_release());
    drop(core);
    hold_until("the holder has it again", || daemon.cpus_of(holder.pid()) == cpu);
    assert_eq!(daemon.client(holder.pid()).unwrap()["forced_releases"], 0);
    drop(thread);
    hold_until("this thread is free", || cpus_allowed_for(0) == before);
}

#[test]
fn an_affinity_that_is_set_after_leaving_stays() {
    let (daemon, cpu) = one_core(&[]);
    let client = daemon.connect();
    for _ in 0..10 {
        drop(client.enroll_current_thread().unwrap());
        confine_to(&cpu.iter().collect::<Vec<_>>());
        daemon.status();
        assert_eq!(cpus_allowed_for(0), cpu);
    }
}

#[test]
fn a_request_at_several_priorities_competes_at_each() {
    let (daemon, cpu) = one_core(&NO_FORCE);
    let holder = daemon.cast(&["holder", "4", "polite"]);
    hold_until("the holder has the core", || daemon.cpus_of(holder.pid()) == cpu);
    let client = daemon.connect();
    let mut thread = client.enroll_current_thread().unwrap();
    let request = |cores: [usize; Priority::COUNT]| {
        client.request_by_priority(cores);
        hold_until("the daemon has the request", || {
            daemon.client(std::process::id() as i32).unwrap()["demand_by_priority"]
                == serde_json::json!(cores)
        });
    };
    request([0, 0, 0, 0, 0, 2, 0, 300]);
    assert!(thread.wait_for_core_timeout(Duration::ZERO).unwrap().is_none());

    request([0, 0, 1, 0, 0, 2, 0, 300]);
    let core = thread.wait_for_core().unwrap();
    assert!(!core.must_release());
    request([0, 0, 0, 0, 0, 2, 0, 300]);
    hold_until("the core is recalled", || core.must_release());
}

#[test]
fn a_stubborn_stopped_or_killed_holder_loses_its_core() {
    let (daemon, cpu) = one_core(&[]);
    let client = daemon.connect();
    for (manners, signal) in
        [("stubborn", None), ("polite", Some(Signal::SIGSTOP)), ("polite", Some(Signal::SIGKILL))]
    {
        client.request(0, Priority::LOWEST);
        let holder = daemon.cast(&["holder", "3", manners]);
        hold_until("the holder has the core", || daemon.cpus_of(holder.pid()) == cpu);
        signal.into_iter().for_each(|signal| holder.signal(signal));
        let is_killed = signal == Some(Signal::SIGKILL);
        client.request(1, if is_killed { Priority::LOWEST } else { Priority::HIGHEST });
        // Not on this thread, whose affinity the next holder inherits.
        let take = || drop(client.enroll_current_thread().unwrap().wait_for_core().unwrap());
        std::thread::scope(|scope| _ = scope.spawn(take));
        if signal.is_none() {
            assert_eq!(daemon.client(holder.pid()).unwrap()["forced_releases"], 1);
            assert!(
                daemon.run(&["status", "--prometheus"]).unwrap().contains("name=\"player\"} 1")
            );
        }
    }
}

#[test]
fn a_waiting_thread_learns_that_the_daemon_has_gone() {
    let ((mut daemon, _), before) = (one_core(&[]), cpus_allowed_for(0));
    let client = daemon.connect();
    let mut thread = client.enroll_current_thread().unwrap();
    client.request(1, Priority::DEFAULT);
    let core = thread.wait_for_core().unwrap();
    daemon.process.end_with(Signal::SIGKILL);
    drop(core);
    assert!(matches!(thread.wait_for_core(), Err(Error::Disconnected)));
    assert_eq!(cpus_allowed_for(0), before);
}

#[test]
fn an_unwanted_core_is_shared_again_and_then_the_daemon_never_wakes() {
    let (daemon, _) = one_core(&[]);
    let client = daemon.connect();
    client.request(1, Priority::DEFAULT);
    drop(client.enroll_current_thread().unwrap().wait_for_core().unwrap());
    hold_until("the core is shared", || daemon.status()["cpus"][0]["state"] == "shared");
    hold_until("nothing wakes for 200 ms", || {
        let before = sleeps_of(daemon.process.pid());
        std::thread::sleep(Duration::from_millis(200));
        sleeps_of(daemon.process.pid()) == before
    });
}

#[test]
fn a_cap_limits_a_users_cores() {
    let (daemon, _) = one_core(&["--cap", &format!("{}:cores=0", nix::unistd::geteuid())]);
    let runtime = daemon.runtime().min_cores(1).build().unwrap();
    assert_eq!(daemon.client(std::process::id() as i32).unwrap()["demand"], 1);
    assert_eq!(runtime.metrics().cores(), 0);
}

#[test]
fn a_client_in_another_pid_namespace_gets_a_core() {
    let unshare = || {
        let mut command = support::tools::command("unshare");
        command.args(["--pid", "--fork", "--kill-child"]);
        command
    };
    if is_root()
        && can(
            "PID namespaces",
            unshare().arg("true").status().is_ok_and(|status| status.success()),
        )
    {
        let (daemon, cpu) = one_core(&[]);
        let mut program = Actor::start(
            unshare()
                .args([PLAYER, "--role", "program", "4", "1"])
                .env("ARACHNE_SOCKET", daemon.socket()),
        );
        hold_until("it runs on the core", || program.ask("") == cpu.to_string());
    }
}

#[test]
fn an_ordinary_user_can_run_a_daemon_that_others_do_not_trust() {
    if !is_root() {
        return;
    }
    // The build directory may be closed to other users.
    let directory = tempfile::tempdir().unwrap();
    let (player, socket) =
        (directory.path().join("player"), directory.path().join("arachne/arbiter.sock"));
    assert!(
        support::tools::command("install").arg(PLAYER).arg(&player).status().unwrap().success()
    );
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o777)).unwrap();
    let as_nobody = |role: &[&str]| {
        let mut command = Command::new(&player);
        command
            .arg("--role")
            .args(role)
            .uid(65534)
            .env("XDG_RUNTIME_DIR", directory.path())
            .env_remove("ARACHNE_SOCKET");
        command
    };
    let _daemon = Actor::start(
        as_nobody(&["arbiter", "serve", "--unmanaged", "0"]).stderr(std::process::Stdio::null()),
    );
    let connect = || Client::connect_with(&Options::new().socket(&socket));
    hold_until("root declines the daemon", || {
        matches!(connect(), Err(Error::Untrusted { uid: 65534, .. }))
    });
    let mut status = Command::new(PLAYER);
    status.args(["--role", "arbiter", "status", "--socket"]).arg(&socket);
    assert!(status.output().unwrap().status.success(), "root may read its status");
    let mut own = Actor::start(as_nobody(&["program", "4", "1"]).env("ARACHNE_SOCKET", &socket));
    hold_until("its own user gets a core", || own.ask("").parse::<usize>().is_ok());
}
