//! The Go peer, which is the program in `benches/go`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::{on_cpus, scaled};

pub const GO: &str = "Go";

pub fn is_available() -> bool {
    Command::new("go").arg("version").output().is_ok()
}

/// Builds the program in this folder of `benches/go`, and returns its path.
pub fn build(folder: &str) -> PathBuf {
    let program = std::env::current_exe().unwrap().with_file_name(format!("go-peer-{folder}"));
    let mut build = Command::new("go");
    build.current_dir(format!("{}/benches/go/{folder}", env!("CARGO_MANIFEST_DIR")));
    let built = build.args(["build", "-buildvcs=false", "-o"]).arg(&program).status();
    assert!(built.expect("this needs Go (`apt install golang-go`)").success());
    program
}

/// It has a processor for each CPU that it starts on. Memory is traded for fewer collections.
pub fn command(mode: &str) -> Command {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| build(""));
    let mut command = Command::new(&*PROGRAM);
    command.arg(mode).env("GOGC", "400");
    command
}

fn numbers(mode: &str, arguments: &[f64]) -> Vec<f64> {
    let output = command(mode).args(arguments.iter().map(f64::to_string)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    text.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

/// Call it on a thread of its own, whose timer slack it changes.
pub fn figures<const N: usize>(mode: &str, arguments: &[f64]) -> [f64; N] {
    remove_timer_slack();
    numbers(mode, arguments).try_into().unwrap()
}

/// In nanoseconds.
pub fn samples(mode: &str, cpus: &[usize], count: usize) -> Vec<f64> {
    on_cpus(cpus, || {
        remove_timer_slack();
        numbers(mode, &[scaled(count) as f64])
    })
}

/// Go sleeps for 3 µs before it steals a goroutine that has just started, and the kernel would add 50.
fn remove_timer_slack() {
    nix::sys::prctl::set_timerslack(1).unwrap();
}
