//! Building C programs against the libraries that cargo has just built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The folder of the running test or benchmark, which has its dependencies too.
pub fn libraries() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().to_owned()
}

/// A compiler that finds the header, and takes warnings as errors.
pub fn compiler(name: &str) -> Command {
    let mut command = crate::tools::command(name);
    command
        .args(["-Wall", "-Wextra", "-Werror", "-I"])
        .arg(Path::new(ROOT).join("crates/ffi/include"));
    command
}

/// These follow the sources.
pub fn static_link_flags() -> [PathBuf; 5] {
    let archive = libraries().join("libarachne_ffi.a");
    [
        archive,
        "-Wl,--gc-sections,--strip-debug".into(),
        "-lpthread".into(),
        "-ldl".into(),
        "-lm".into(),
    ]
}

/// Returns what the command printed.
///
/// # Panics
/// Unless it succeeds.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("could not run {command:?}: {error}"));
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{out}{errors}", output.status);
    out.into_owned()
}
