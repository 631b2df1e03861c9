//! What goes on around a runtime while it works: its daemon dies, and someone keeps looking in.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Duration;
use std::{env, fs, io, thread};

use arachne::Handle;
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use support::daemon::Daemon;

/// The daemon's process, until it is about to be reaped.
static DAEMON: AtomicI32 = AtomicI32::new(0);

/// It isolates only in the emulated machine.
pub fn start_daemon() -> Daemon {
    let is_guest = fs::read_to_string("/proc/cmdline").unwrap().contains("arachne_guest=");
    let flags: &[_] = if is_guest { &["--isolate"] } else { &["--unmanaged", "0"] };
    let daemon = Daemon::start(env::current_exe().unwrap(), flags);
    DAEMON.store(daemon.process.pid(), SeqCst);
    daemon
}

/// For an exit that runs no destructors.
pub fn dismiss_daemon() {
    if let pid @ 1.. = DAEMON.swap(0, SeqCst) {
        let _ = [Signal::SIGCONT, Signal::SIGTERM].map(|signal| kill(Pid::from_raw(pid), signal));
    }
}

/// Returns how many daemons it ended during `work`.
pub fn during(daemon: &mut Daemon, runtime: &Handle, seed: u64, work: impl FnOnce()) -> usize {
    let (is_over, mut random) = (AtomicBool::new(false), Rng::with_seed(seed));
    thread::scope(|scope| {
        let meddler = scope.spawn(|| {
            let mut kills = kill_and_restart(daemon, &mut random);
            while !is_over.load(SeqCst) {
                pause(&mut random);
                match random.u8(..6) {
                    0 => kills += kill_and_restart(daemon, &mut random),
                    1 => {
                        daemon.process.signal(Signal::SIGSTOP);
                        pause(&mut random);
                        daemon.process.signal(Signal::SIGCONT);
                    }
                    2 => {
                        let trace = runtime.trace();
                        thread::sleep(Duration::from_millis(2));
                        trace.write_to(io::sink()).unwrap();
                    }
                    _ => drop((arachne::inspect::dump().to_string(), runtime.metrics())),
                }
            }
            kills
        });
        work();
        is_over.store(true, SeqCst);
        meddler.join().unwrap()
    })
}

fn kill_and_restart(daemon: &mut Daemon, random: &mut Rng) -> usize {
    pause(random);
    DAEMON.store(0, SeqCst);
    daemon.process.end_with(if random.bool() { Signal::SIGKILL } else { Signal::SIGTERM });
    pause(random);
    daemon.restart();
    DAEMON.store(daemon.process.pid(), SeqCst);
    1
}

fn pause(random: &mut Rng) {
    thread::sleep(Duration::from_millis(random.u64(..60)));
}
