//! Writes the manual pages and shell completions of `arachne-arbiter` to the folder that it is given.

use std::path::PathBuf;
use std::{env, io};

use clap_complete::Shell;

fn main() -> io::Result<()> {
    let folder: PathBuf = env::args_os().nth(1).ok_or(io::Error::other("name a folder"))?.into();
    let mut command = arachne_arbiter::daemon::command();
    clap_mangen::generate_to(command.clone(), &folder)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut command, "arachne-arbiter", &folder)?;
    }
    Ok(())
}
