//! The daemon, and the commands that inspect it.

fn main() -> std::process::ExitCode {
    arachne_arbiter::daemon::main(std::env::args_os())
}
