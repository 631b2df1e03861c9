//! The C library, as a C or C++ programmer meets it.

mod examples;
mod install;
mod program;
mod sanitizers;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use install::install;
use program::{Program, in_repository};
use support::c::{compiler, libraries, run, static_link_flags};
use support::daemon::Daemon;
use support::tools;

fn run_cases(program: Program, is_wanted: fn(&str) -> bool) {
    for name in program.cases().iter().filter(|name| is_wanted(name)) {
        let daemon = name
            .starts_with("the_arbiter")
            .then(|| Daemon::start(env!("CARGO_BIN_EXE_player"), &[]));
        // The last two would take the faults that the cases make on purpose.
        let sanitizer = "detect_stack_use_after_return=0:handle_segv=0:use_sigaltstack=0";
        let socket = daemon.as_ref().map(|daemon| ("ARACHNE_SOCKET", daemon.socket()));
        run(program.case(name).envs(socket).env("ASAN_OPTIONS", sanitizer));
    }
}

#[test]
fn the_cases_pass_with_the_static_library_under_lto() {
    run_cases(Program::build("cc", "cases", &["-O2", "-flto"]), |_| true);
    run_cases(
        Program::build("clang++", "cpp", &["-O2", "-std=c++11", "-static-libstdc++"]),
        |_| true,
    );
}

#[test]
fn the_cases_pass_with_the_shared_library() {
    let prefix = install(&[]);
    let folder = prefix.path().join("lib").display().to_string();
    let link = format!("-L{folder}\n-Wl,-rpath,{folder}\n-larachne_ffi\n-lpthread\n-lm");
    for (compiler, cases) in [("cc", "cases"), ("c++", "cpp")] {
        run_cases(
            Program::linked_with(compiler, cases, &["-O2"], link.lines().map(PathBuf::from)),
            |_| true,
        );
    }
}

#[test]
fn independent_threads_work_in_a_static_binary() {
    let is_wanted =
        |case: &str| ["independent", "inherited", "donor"].iter().any(|it| case.contains(it));
    run_cases(Program::build("cc", "cases", &["-O2", "-static"]), is_wanted);
}

#[test]
fn threads_share_nothing_with_an_allocator_that_has_its_own_rseq_area() {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (in_repository("tests/c/own_rseq.c"), folder.path().join("own_rseq"));
    run(compiler("cc").arg(source).args(static_link_flags()).arg("-o").arg(&program));
    let mut program = Command::new(program);
    program.args(["--enableArbiter=0", "--independentThreads"]);
    program.env("GLIBC_TUNABLES", "glibc.pthread.rseq=0");
    for output in [program.output(), program.env("REGISTER_LATE", "1").output()] {
        let output = output.unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && log.contains("rseq area of its own"), "{output:?}");
    }
}

#[test]
fn the_cases_pass_under_address_sanitizer() {
    tools::require("libasan");
    // gcc 12's sanitizer does not lock its allocator for a fork, so a child can hang in `malloc`.
    let is_wanted = |case: &str| !case.contains("fork");
    run_cases(Program::build("cc", "cases", &["-O1", "-g", "-fsanitize=address"]), is_wanted);
}

#[test]
fn the_headers_are_clean_from_c99_to_cpp20() {
    let check = |name: &str, flags: &str, source: &str| {
        let mut command = compiler(name);
        run(command
            .args(["-pedantic", "-fsyntax-only"])
            .args(flags.split(' '))
            .arg(in_repository(source)));
    };
    for [c, cpp] in [["cc", "c++"], ["clang", "clang++"]] {
        check(c, "-std=c99", "tests/c/header.c");
        check(cpp, "-x c++", "tests/c/header.c");
        check(
            cpp,
            "-fno-exceptions -fno-rtti -Wshadow -Wconversion -Wold-style-cast",
            "examples/c/fan_out.cc",
        );
        for standard in ["-std=c++11", "-std=c++14", "-std=c++17", "-std=c++20"] {
            check(cpp, standard, "tests/c/cpp/threads.cc");
            check(cpp, standard, "tests/c/cpp/locks.cc");
        }
    }
}

#[test]
fn the_shared_library_has_a_soname_and_exports_just_its_header_and_its_wrappers() {
    let library = libraries().join("libarachne_ffi.so");
    assert!(
        run(tools::command("readelf").arg("-d").arg(&library)).contains("[libarachne_ffi.so.0]")
    );
    let symbols = run(tools::command("nm")
        .args(["-D", "--defined-only", "--format=just-symbols"])
        .arg(library));
    let header = fs::read_to_string(in_repository("crates/ffi/include/arachne.h")).unwrap();
    assert!(symbols.lines().any(|name| name == "arachne_init"));
    let of_libc =
        "capset prctl pthread_sigmask setfsgid setfsuid setns sigprocmask syscall unshare";
    let (own, others): (Vec<_>, Vec<_>) =
        symbols.lines().partition(|it| it.starts_with("arachne_"));
    assert_eq!(others.join(" "), of_libc);
    for name in own {
        assert!(header.contains(&format!("{name}(")), "{name}");
    }
}

#[test]
fn creating_a_thread_allocates_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("allocations");
    let wraps = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=posix_memalign";
    run(compiler("cc")
        .arg(in_repository("tests/c/allocations.c"))
        .args(static_link_flags())
        .args([wraps, "-o"])
        .arg(&program));
    assert_eq!(run(&mut Command::new(program)), "counted some at first, and then 0\n");
}

#[test]
fn a_small_closure_allocates_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) =
        (in_repository("tests/c/allocations.cc"), folder.path().join("allocations"));
    run(compiler("c++").arg(source).args(static_link_flags()).arg("-o").arg(&program));
    let counts = run(Command::new(program).arg("--enableArbiter=0"));
    assert_eq!(counts, "plain: 0\nmove-only: 0\n100 bytes: 0\n200 bytes: 3000\n");
}
