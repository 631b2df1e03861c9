//! The parts that a test, benchmark or example needs other processes to play.
//!
//! Each but the arbiter answers every line on its standard input with one line, and exits at the
//! end.

use std::process::exit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

use arachne::policy::FixedPolicy;
use arachne::{Builder, Runtime, UseArbiter};
use arachne_arbiter::{Client, CpuList, Priority};
use nix::sched::sched_getcpu;
use nix::unistd::{Uid, setuid};

use crate::process::{self, kernel_thread};
use crate::stall::{STALLS, Stall, Stalls};

pub const FLAG: &str = "--role";

/// If this process was started to play a role, does that and exits.
pub fn play() {
    let arguments: Vec<String> = env::args().skip(1).collect();
    if let [FLAG, role @ ..] = &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        play_role(role);
    }
}

fn play_role(role: &[&str]) {
    match role {
        // Another user may be unable to reach the program, so it changes user once it has started.
        ["as", uid, role @ ..] => {
            setuid(Uid::from_raw(uid.parse().unwrap())).unwrap();
            play_role(role)
        }
        ["arbiter", ..] => {
            let code = arachne_arbiter::daemon::main(role.iter().map(Into::into));
            exit(i32::from(code != std::process::ExitCode::SUCCESS));
        }
        ["responder", priority] => responder(priority.parse().unwrap()),
        ["holder", priority, manners] => holder(priority.parse().unwrap(), *manners == "polite"),
        ["program", priority, cores, options @ ..] => {
            program(priority.parse().unwrap(), cores.parse().unwrap(), options)
        }
        ["hog"] => hog(),
        ["greedy"] => answer_lines(greedy),
        _ => {}
    }
}

pub fn answer_lines(mut answer: impl FnMut(&str) -> String) -> ! {
    io::stdin().lines().map_while(Result::ok).for_each(|line| println!("{}", answer(&line)));
    exit(0)
}

/// Answers with how many cores a runtime can have. If asked, it first gets past jobs that stall.
fn greedy(request: &str) -> String {
    let settings = Runtime::builder().arbiter(UseArbiter::Never).policy(FixedPolicy::new());
    let (runtime, stalls) = (settings.build().unwrap(), Stalls::default());
    if request == "stall" {
        STALLS.into_iter().for_each(|how| drop(runtime.spawn(stalls.job(how))));
        stalls.await_started(STALLS.len());
    }
    runtime.run(|| runtime.metrics().cores().to_string())
}

/// A runtime that asks any daemon for one core, and logs to standard error. It answers with the kernel
/// thread that runs its work, after doing there what it is asked.
fn responder(priority: u8) -> ! {
    tracing_subscriber::fmt().with_writer(io::stderr).init();
    let settings = Runtime::builder().priority(priority).min_cores(1);
    let (all, stalls) = (process::allowed_cpus(), Stalls::default());
    let runtime = settings.idle_spin(Duration::ZERO).build().unwrap();
    answer_lines(|request| {
        if request == "stall" {
            let started = stalls.started();
            drop(runtime.spawn(stalls.job(Stall::Computing)));
            stalls.await_started(started + 1);
        }
        let job = || match request {
            "leave the core" => (process::confine_to(&all), kernel_thread()).1,
            "start a thread" => {
                let (report, reported) = mpsc::channel();
                thread::spawn(move || (report.send(kernel_thread()), thread::sleep(Duration::MAX)));
                reported.recv().unwrap()
            }
            _ => kernel_thread(),
        };
        runtime.run(job).to_string()
    })
}

static LAST_CPU: AtomicUsize = AtomicUsize::new(usize::MAX);

fn note_cpu() {
    LAST_CPU.store(sched_getcpu().unwrap(), Relaxed);
}

/// Answers with the CPU on which its spinning thread last ran.
fn report_cpu() -> ! {
    answer_lines(|_| LAST_CPU.load(Relaxed).to_string())
}

/// Spins on one core from the arbiter. Unless it is polite, it never gives that back.
fn holder(level: u8, is_polite: bool) -> ! {
    let client = Client::connect().unwrap();
    client.request(1, Priority::new(level).unwrap());
    thread::spawn(move || {
        let mut thread = client.enroll_current_thread().unwrap();
        while let Ok(core) = thread.wait_for_core() {
            while !(is_polite && core.must_release()) {
                note_cpu();
            }
        }
    });
    report_cpu()
}

/// Spins, and is no client.
fn hog() -> ! {
    thread::spawn(|| {
        loop {
            note_cpu();
        }
    });
    report_cpu()
}

/// A runtime that always asks for `cores`. Answers with the CPUs on which threads find themselves,
/// one sent to each core that it holds.
fn program(priority: u8, cores: usize, options: &[&str]) -> ! {
    let settings =
        Runtime::builder().arbiter(UseArbiter::Required).priority(priority).max_cores(cores);
    let settings = settings
        .no_shared_hypertwins(options.contains(&"whole"))
        .one_numa_node(options.contains(&"one-node"));
    let runtime =
        settings.policy(FixedPolicy::new()).idle_spin(Duration::ZERO).build().unwrap_or_else(
            |error| {
                println!("{error}");
                exit(1)
            },
        );
    answer_lines(|_| {
        let probe =
            |core| Builder::new().on_core(core).spawn_on(&runtime.handle(), sched_getcpu).ok();
        let probes: Vec<_> = (0..runtime.metrics().cores()).filter_map(probe).collect();
        let cpus: CpuList =
            probes.into_iter().map(|probe| probe.join().unwrap().unwrap()).collect();
        cpus.to_string()
    })
}
