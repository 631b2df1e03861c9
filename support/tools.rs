//! The outside programs and libraries that tests need, which `tools.txt` lists.

use std::process::Command;

const TOOLS: &str = include_str!("tools.txt");

/// Checks that a program or library is installed.
///
/// # Panics
/// If it is not. The message names the package to install.
#[track_caller]
pub fn require(name: &str) {
    let row = TOOLS.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    let Some((package, probe)) = row.and_then(|row| row.trim_start().split_once(' ')) else {
        panic!("add {name} to support/tools.txt");
    };
    let probed = Command::new("/bin/sh").args(["-c", probe]).output().unwrap();
    assert!(
        probed.status.success(),
        "this test needs {name}: install the package {}, or run the tests with .ci/test",
        package.replace('|', " or ")
    );
}

/// A command that runs an outside program.
///
/// # Panics
/// As [`require`] does.
#[track_caller]
pub fn command(name: &str) -> Command {
    require(name);
    Command::new(name)
}
