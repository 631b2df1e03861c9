//! How the daemon and its clients find each other, however and in whatever order they are started.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use arachne::Runtime;
use nix::sys::signal::Signal;
use support::child::isolated;
use support::daemon::Actor;
use support::{hold_until, process, tools};

use crate::{PLAYER, can, is_root, one_core};

const SERVE: [&str; 6] = [PLAYER, "--role", "arbiter", "serve", "--unmanaged=0", "--state-dir"];

#[test]
fn a_runtime_joins_a_daemon_that_starts_later_and_does_not_poll_for_it() {
    isolated(&[], || {
        let (log, (mut daemon, cpu)) = (support::log::capture(), one_core(&[]));
        assert!(daemon.process.end_with(Signal::SIGTERM));
        fs::remove_dir(daemon.socket().parent().unwrap()).unwrap();
        let runtime = Runtime::builder().socket(daemon.socket()).min_cores(1).build().unwrap();
        assert!(log.text().contains("using embedded cores"), "{}", log.text());
        hold_until("nothing wakes for 1.2 s", || {
            let before = process::arachne_sleeps();
            std::thread::sleep(Duration::from_millis(1200));
            process::arachne_sleeps() == before
        });
        daemon.restart();
        hold_until("it runs on the core", || runtime.run(|| process::cpus_allowed_for(0)) == cpu);
        hold_until("it says so", || log.text().contains("using the arbiter's cores"));
    });
}

#[test]
fn every_client_that_starts_with_the_daemon_joins_it() {
    let (mut daemon, _) = one_core(&[]);
    daemon.process.end_with(Signal::SIGTERM);
    let _clients = std::thread::scope(|scope| {
        let mut command = daemon.command(&["responder", "4"]);
        command.stderr(std::process::Stdio::null());
        let clients = scope.spawn(move || [(); 12].map(|()| Actor::start(&mut command)));
        daemon.restart();
        clients.join().unwrap()
    });
    hold_until("all have joined", || daemon.status()["clients"].as_array().unwrap().len() == 12);
}

#[test]
fn it_is_ready_when_it_tells_the_service_manager_so() {
    let directory = tempfile::tempdir().unwrap();
    let (socket, notify) = (directory.path().join("socket"), directory.path().join("notify"));
    let manager = UnixDatagram::bind(&notify).unwrap();
    manager.set_read_timeout(Some(support::PATIENCE)).unwrap();
    let mut serve = Command::new(SERVE[0]);
    serve.args(&SERVE[1..]).arg(directory.path()).stderr(std::process::Stdio::null());
    let _daemon = Actor::start(serve.env("ARACHNE_SOCKET", &socket).env("NOTIFY_SOCKET", &notify));
    let mut message = [0; 64];
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(message[..length].trim_ascii(), b"READY=1");
    arachne_arbiter::Client::connect_with(&arachne_arbiter::Options::new().socket(socket)).unwrap();
}

#[test]
fn a_client_starts_the_daemon_through_a_service_managers_socket() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let runtime = Runtime::builder().socket(&socket).min_cores(1).build().unwrap();
    let mut activate = tools::command("systemd-socket-activate");
    activate.args(["--seqpacket", "--listen"]).arg(&socket).args(SERVE).arg(directory.path());
    let mut daemon = Actor::start(activate.stderr(std::process::Stdio::null()));
    hold_until("it has joined", || runtime.metrics().has_arbiter());
    assert!(daemon.end_with(Signal::SIGTERM) && socket.exists(), "the socket is the manager's");
}

#[test]
fn a_hang_up_does_not_stop_it() {
    let (daemon, _) = one_core(&[]);
    daemon.process.signal(Signal::SIGHUP);
    // The first question could be answered before the signal is read.
    (0..2).for_each(|_| assert!(daemon.run(&["status"]).is_some()));
}

#[test]
fn roots_umask_does_not_shut_other_users_out() {
    if !is_root() {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("new/socket");
    let mut serve = tools::command("bash");
    serve.args(["-c", r#"umask 077; exec "$@" 2>/dev/null"#, "bash"]).args(SERVE);
    let _daemon = Actor::start(serve.arg(directory.path()).env("ARACHNE_SOCKET", &socket));
    let mode = |path| fs::metadata(path).map_or(0, |it| it.mode() & 0o777);
    hold_until("anyone may connect", || mode(socket.as_path()) == 0o666);
    assert_eq!(mode(socket.parent().unwrap()), 0o755);
}

#[test]
fn a_client_in_a_user_namespace_accepts_an_outsiders_daemon_only_in_roots_folder() {
    let in_namespace = || {
        let mut command = tools::command("setpriv");
        command.args(["--reuid=1234", "--regid=1234", "--clear-groups"]);
        command.args(["unshare", "--map-root-user", "--mount"]);
        command
    };
    let works = || in_namespace().arg("true").output().unwrap().status.success();
    if is_root() && can("user namespaces", works()) {
        let (daemon, cpu) = one_core(&[]);
        daemon.open_to_all();
        let copy = daemon.directory.path().join("player");
        assert!(tools::command("install").arg(PLAYER).arg(&copy).status().unwrap().success());
        let mut elsewhere = in_namespace();
        elsewhere.arg(&copy).args(["--role", "arbiter", "run", "true"]);
        let errors = elsewhere.env("ARACHNE_SOCKET", daemon.socket()).output().unwrap().stderr;
        assert!(String::from_utf8(errors).unwrap().contains("must be in /run/arachne"));
        let script = r#"mount -nt tmpfs none /run && mkdir /run/arachne && mount -n --bind "$1" /run/arachne &&
            exec "$0" --role program 4 1"#;
        let mut program = in_namespace();
        program.args(["sh", "-c", script]).arg(copy).arg(daemon.socket().parent().unwrap());
        let mut program = Actor::start(program.env_remove("ARACHNE_SOCKET"));
        hold_until("it runs on the core", || program.ask("") == cpu.to_string());
    }
}
