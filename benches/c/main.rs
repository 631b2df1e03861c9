//! The C library, statically linked, beside the Rust interface and pthreads.

mod connections;
mod porting;
mod rust;

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use support::bench::clock::{arrive, hand_offs};
use support::bench::runtimes::{FAST, on_first_core, pinned_light, signals};
use support::bench::{Comparison, Goal, Table, on_cpu, scaled, two_cpus};
use support::c::{ROOT, compiler, run, static_link_flags};
use support::process::confine_to;

/// The C or C++ program, which sleeps between requests and exits when its input ends.
struct Sampler(RefCell<Child>);

impl Sampler {
    fn start(program: &Path, cores: usize, options: &[&str]) -> Sampler {
        let mut command = Command::new(program);
        command.args([format!("--minNumCores={cores}"), format!("--maxNumCores={cores}")]);
        command.args(["--pinWorkers=1", "--enableArbiter=0"]).args(options);
        Sampler(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap().into())
    }

    fn take(&self, kind: &str, count: usize) -> Vec<f64> {
        let (mut child, mut line) = (self.0.borrow_mut(), String::new());
        writeln!(child.stdin.as_mut().unwrap(), "{kind} {}", scaled(count)).unwrap();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.split_whitespace().map(|sample| sample.parse().unwrap()).collect()
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        assert!(self.0.get_mut().wait().unwrap().success());
    }
}

/// Builds a source file of the repository into `folder`.
fn build(folder: &Path, source: &str, libraries: &[&str]) -> PathBuf {
    let program = folder.join(source.replace(['/', '.'], "-"));
    let mut command = compiler(if source.ends_with(".cc") { "c++" } else { "cc" });
    command.args(["-O2", "-fstack-clash-protection"]).arg(Path::new(ROOT).join(source));
    run(command.args(static_link_flags()).args(libraries).arg("-o").arg(&program));
    program
}

fn compare_primitives(folder: &Path) {
    let [c, cpp] = ["benches/c/samples.c", "benches/c/samples.cc"].map(|it| build(folder, it, &[]));
    let (rust, two_cores) = (pinned_light(2), [&c, &cpp].map(|it| Sampler::start(it, 2, &[])));
    // Pthreads are at their best on one CPU too.
    let on_one_core = |it, options| on_cpu(two_cpus()[0], || Sampler::start(it, 1, options));
    let one_core = [&c, &cpp].map(|it| on_one_core(it, &[]));
    let independent = on_one_core(&c, &["--independentThreads"]);
    let rust_alone = on_cpu(two_cpus()[0], || pinned_light(1));
    let spawns = || on_first_core(&rust, || hand_offs(FAST, || arachne::spawn(arrive)));

    let mut table = Table::new(&["C", "C++", "Rust", "pthreads", "floor"]);
    let mut comparison = Comparison::default();
    (comparison.remote("remote create", Goal::Peer("Rust", Some(1.15))))
        .with("C", || two_cores[0].take("create", FAST))
        .with("Rust", spawns);
    (comparison.remote("remote create, two arguments", Goal::Peer("Rust", Some(1.15))))
        .with("C++", || two_cores[1].take("create", FAST))
        .with("Rust", spawns);
    (comparison.remote("remote signal", Goal::Peer("Rust", Some(1.1))))
        .with("C", || two_cores[0].take("signal", FAST))
        .with("Rust", || signals(&rust));
    (comparison.remote("notify until running", Goal::Peer("Rust", Some(1.15))))
        .with("C++", || two_cores[1].take("notify", FAST))
        .with("Rust", || rust::notices(&rust));
    (comparison.local("null yield", Goal::Peer("Rust", Some(1.15))))
        .with("C++", || one_core[1].take("null", 100))
        .with("Rust", || rust_alone.run(|| support::laps!(100, 500, 1, arachne::yield_now())));
    (comparison.local("exit to the next thread", Goal::Peer("Rust", Some(1.15))))
        .with("C++", || one_core[1].take("exit", 200))
        .with("Rust", || rust::exits(&rust_alone, scaled(200)));
    for (name, kind) in [("yield", "yield"), ("yield, one thread inside catch", "catch")] {
        (comparison.local(name, Goal::Peer("C", Some(1.25))))
            .with("C++", || one_core[1].take(kind, 100))
            .with("C", || one_core[0].take("yield", 100));
    }
    for (name, ours) in
        [("create and join", &one_core[0]), ("create and join, independent", &independent)]
    {
        (comparison.local(name, Goal::Peer("pthreads", Some(0.02))))
            .with("C", || ours.take("join", 100))
            .with("pthreads", || one_core[0].take("pthreads", 40));
    }
    comparison.run(41, &mut table);
    println!("{table}");
}

fn main() {
    confine_to(&two_cpus());
    let folder = tempfile::tempdir().unwrap();
    compare_primitives(folder.path());
    connections::compare(&build(folder.path(), "benches/c/connections.c", &[]));
    porting::compare(|step| {
        build(folder.path(), &format!("examples/c/porting/{step}.c"), &["-lhiredis"])
    });
}
