//! A sanitizer finds a program's faults, and no others.

use support::process::allowed_cpus;
use support::tools;

use crate::program::Program;

fn check(sanitizer: &str, [c, cpp]: [&str; 2], runtime: &str) {
    tools::require(runtime);
    let flags = ["-O1", "-g", &format!("-fsanitize={sanitizer}")];
    let (c, cpp) = (Program::build(c, "sanitized", &flags), Program::build(cpp, "cpp", &flags));
    let is_silent = |mut case: std::process::Command| {
        let output = case.env("ASAN_OPTIONS", "detect_stack_use_after_return=1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        let is_silent = report.lines().all(|line| line.starts_with("arachne: "));
        assert!(output.status.success() && is_silent, "{case:?}: {}\n{report}", output.status);
    };
    // ThreadSanitizer runs signal handlers itself, later, so it leaves long turns to takeover.
    let can_run = |name: &&String| sanitizer != "thread" || !name.contains("preempted");
    cpp.cases().iter().filter(can_run).for_each(|name| is_silent(cpp.case(name)));
    for option in ["--independentThreads=0", "--independentThreads=1"] {
        for name in c.cases() {
            let mut case = c.case(&name);
            case.env("OPTION", option);
            match name.split_once("_finds_") {
                None => is_silent(case),
                Some((finder, _)) if finder == sanitizer && allowed_cpus().len() > 1 => {
                    let output = case.output().unwrap();
                    let report = String::from_utf8_lossy(&output.stderr);
                    let is_found = report.contains("Sanitizer: ") && report.contains("culprit");
                    assert!(is_found && !output.status.success(), "{case:?}\n{report}");
                }
                Some(_) => {}
            }
        }
    }
}

#[test]
fn gccs_address_sanitizer() {
    check("address", ["cc", "c++"], "libasan");
}

#[test]
fn gccs_thread_sanitizer() {
    check("thread", ["cc", "c++"], "libtsan");
}

#[test]
fn clangs_address_sanitizer() {
    check("address", ["clang", "clang++"], "clang-rt");
}

#[test]
fn clangs_thread_sanitizer() {
    check("thread", ["clang", "clang++"], "clang-rt");
}
