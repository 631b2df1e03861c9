//! The C library, statically linked, beside the Rust interface and pthreads.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use support::bench::clock::{arrive, hand_offs};
use support::bench::runtimes::{FAST, on_first_core, pinned, signals};
use support::bench::{Comparison, Goal, Table, on_cpu, scaled, two_cpus};
use support::c::{ROOT, compiler, run, static_link_flags};
use support::process::confine_to;

/// The C program, which sleeps between requests and exits when its input ends.
struct Sampler(RefCell<Child>);

impl Sampler {
    fn start(program: &Path, cores: usize) -> Sampler {
        let mut command = Command::new(program);
        command.args([format!("--minNumCores={cores}"), format!("--maxNumCores={cores}")]);
        command.args(["--pinWorkers=1", "--enableArbiter=0"]);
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

fn main() {
    confine_to(&two_cpus());
    let folder = tempfile::tempdir().unwrap();
    let (source, program) =
        (Path::new(ROOT).join("benches/c/samples.c"), folder.path().join("samples"));
    run(compiler("cc").arg("-O2").arg(source).args(static_link_flags()).arg("-o").arg(&program));
    let (rust, two_cores) = (pinned(2), Sampler::start(&program, 2));
    // Pthreads are at their best on one CPU too.
    let one_core = on_cpu(two_cpus()[0], || Sampler::start(&program, 1));

    let mut table = Table::new(&["C", "Rust", "pthreads", "floor"]);
    let mut comparison = Comparison::default();
    (comparison.remote("remote create", Goal::Peer("Rust", Some(1.1))))
        .with("C", || two_cores.take("create", FAST))
        .with("Rust", || on_first_core(&rust, || hand_offs(FAST, || arachne::spawn(arrive))));
    (comparison.remote("remote signal", Goal::Peer("Rust", Some(1.1))))
        .with("C", || two_cores.take("signal", FAST))
        .with("Rust", || signals(&rust));
    (comparison.local("create and join", Goal::Peer("pthreads", Some(0.02))))
        .with("C", || one_core.take("join", 100))
        .with("pthreads", || one_core.take("pthreads", 40));
    comparison.run(41, &mut table);
    println!("{table}");
}
