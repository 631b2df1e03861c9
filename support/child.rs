//! Running one test in a process of its own.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Output};

const MARKER: &str = "ARACHNE_TEST_CHILD";

/// Runs the calling test again in a new process, where this calls `body` and returns `None`.
/// It is for tests that crash, or that change or count something process-wide.
pub fn output(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if env::var_os(MARKER).is_some() {
        body();
        return None;
    }
    Some(command().envs(variables.iter().copied()).output().unwrap())
}

/// The command that [`output`] runs.
pub fn command() -> Command {
    let thread = std::thread::current();
    let test = thread.name().expect("the harness names each thread after its test");
    // A program for another architecture needs its emulator again.
    let runner = env::var("ARACHNE_TEST_RUNNER").unwrap_or_default();
    let mut words = runner.split_whitespace().map(PathBuf::from).chain(env::current_exe());
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command.args([test, "--exact", "--nocapture"]).env(MARKER, "1");
    command
}

/// As [`output`], for a body that should pass.
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(Output { status, stdout, stderr }) = output(variables, body) {
        let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
        assert!(status.success() && stdout.contains("1 passed"), "{status}\n{stdout}\n{stderr}");
    }
}
