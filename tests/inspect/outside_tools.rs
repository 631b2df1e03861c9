//! gdb, perf and panic backtraces.

use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use support::c::{ROOT, run};
use support::{child, cores, fixed, spin_for, tools};

const DEADLOCK: &str = env!("CARGO_BIN_EXE_deadlock");

fn gdb(target: &[&str], commands: &[&str]) -> String {
    let mut gdb = Command::new("gdb");
    gdb.args([
        "-batch",
        "-nx",
        "-iex",
        "set debuginfod enabled off",
        "-iex",
        "set auto-load no",
        "-x",
    ]);
    gdb.arg(Path::new(ROOT).join("crates/runtime/gdb/arachne.py")).args(target);
    run(gdb.args(commands.iter().flat_map(|&command| ["-ex", command])))
}

#[test]
fn gdb_shows_both_stacks_of_a_deadlock_live_and_from_a_core_file() {
    tools::require("gdb");
    let mut program =
        Command::new(DEADLOCK).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(program.stdout.take().unwrap()).lines().map(Result::unwrap);
    let own_dump: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    assert_eq!(own_dump.len(), 6, "{own_dump:#?}");

    let folder = tempfile::tempdir().unwrap();
    let core = folder.path().join("core").display().to_string();
    let commands = ["arachne threads", "arachne bt all", &format!("gcore {core}")];
    let live = gdb(&["-p", &program.id().to_string()], &commands);
    assert!(program.wait().unwrap().success(), "the debugger has left it unharmed");
    let dead = gdb(&[DEADLOCK, &core], &commands[..2]);

    for output in [&live, &dead] {
        own_dump.iter().for_each(|line| assert!(output.contains(line), "{line}\n{output}"));
        let stack_of = |name| output.split("\n\n").filter(|it| it.contains(name)).last().unwrap();
        for (name, function) in [
            ("\"forwards\"", "lock_forwards"),
            ("\"backwards\"", "lock_backwards"),
            ("\"polite\"", "be_polite"),
            ("\"hog\"", "hog_the_core"),
        ] {
            assert!(stack_of(name).contains(function), "{name}\n{output}");
        }
        assert_eq!(output.matches("no stack of its own").count(), 2, "{output}");
    }
    let one = gdb(&[DEADLOCK, &core], &["arachne bt backwards"]);
    assert!(one.contains("lock_backwards") && !one.contains("lock_forwards"), "{one}");
}

#[test]
fn gdb_shows_threads_on_both_kinds_of_donor_in_the_middle_of_a_takeover() {
    tools::require("gdb");
    let mut program = Command::new(DEADLOCK);
    let mut program =
        program.arg("--independent").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(program.stdout.take().unwrap()).lines();
    let own_dump: Vec<_> = lines.map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(own_dump.iter().any(|line| line.contains("\"backwards\" blocked")));
    let folder = tempfile::tempdir().unwrap();
    let core = folder.path().join("core").display().to_string();
    let commands = ["arachne bt deadlock.rs", &format!("gcore {core}")];
    let live = gdb(&["-p", &program.id().to_string()], &commands);
    assert!(program.wait().unwrap().success(), "the debugger has left it unharmed");
    for output in [live, gdb(&[DEADLOCK, &core], &commands[..1])] {
        for function in ["lock_forwards", "lock_backwards", "hog_the_core"] {
            assert!(output.contains(function), "{function}\n{output}");
        }
    }
}

#[test]
fn gdb_unwinds_preempted_threads() {
    tools::require("gdb");
    let mut program = Command::new(DEADLOCK);
    let program = program.arg("--preempting").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut program = program.spawn().unwrap();
    let mut lines = BufReader::new(program.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.find(String::is_empty).unwrap();
    let output = gdb(&["-p", &program.id().to_string()], &["arachne bt runnable"]);
    assert!(program.wait().unwrap().success(), "the debugger has left it unharmed");
    let is_whole = |stack: &&str| stack.contains(" runnable") && stack.contains("hog_the_core");
    assert!(output.split("\n\n").any(|it| is_whole(&it)), "{output}");
}

#[inline(never)]
fn outer_user_frame(innermost: fn()) {
    arachne::yield_now();
    black_box(innermost)();
    black_box(());
}

#[test]
fn a_panics_backtrace_has_the_threads_frames() {
    let crash = || fixed(1).run(|| outer_user_frame(|| panic!("on purpose")));
    let Some(output) = child::output(&[("RUST_BACKTRACE", "1")], crash) else { return };
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(report.contains("outer_user_frame"), "{report}");
}

#[test]
fn perfs_call_graphs_have_the_threads_frames() {
    const MARKER: &str = "ARACHNE_TEST_PROFILED";
    if let Some(ending) = std::env::var_os(MARKER) {
        // The profiled thread is independent, and is taken over or preempted.
        let runtime = cores(1, 1).independent_threads(true);
        let runtime = if ending == "preemption" {
            runtime.preempt_after(Duration::from_micros(100))
        } else {
            runtime
        };
        let runtime = runtime.build().unwrap();
        let profiled = runtime.spawn(|| outer_user_frame(|| spin_for(Duration::from_millis(300))));
        while !profiled.is_finished() {
            runtime.run(|| arachne::sleep(Duration::from_millis(1)));
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let perf = |command: &str| {
        let mut perf = tools::command("perf");
        perf.args(command.split(' ')).current_dir(&folder).env("HOME", folder.path());
        perf
    };
    let record = "record -N -o perf.data -e cpu-clock:u -F 200 --call-graph dwarf";
    if !perf(record).arg("true").output().is_ok_and(|output| output.status.success()) {
        return eprintln!("skipped: perf may not record here");
    }
    let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    for ending in ["takeover", "preemption"] {
        run(perf(record)
            .arg(&program)
            .args([thread.name().unwrap(), "--exact"])
            .env(MARKER, ending));
        let stacks = run(&mut perf("script -i perf.data -F ip,sym --no-inline"));
        let is_whole =
            |stack: &str| stack.contains("spin_for") && stack.contains("outer_user_frame");
        assert!(stacks.split("\n\n").any(is_whole), "{stacks}");
    }
}
