//! The default paths of the daemon's socket.

use std::env;
use std::path::PathBuf;

use nix::unistd::geteuid;

use crate::settings;

pub(crate) const SYSTEM_DIRECTORY: &str = "/run/arachne";
const FILE: &str = "arbiter.sock";

fn variable(name: &str) -> Option<PathBuf> {
    Some(settings::path(&env::var_os(name)?)).filter(|path| !path.as_os_str().is_empty())
}

/// The last resort of a user who has no runtime directory.
fn directory_in_tmp() -> PathBuf {
    format!("/tmp/arachne-{}", geteuid()).into()
}

/// The sockets that a client tries, in order. A daemon listens on the last.
pub(crate) fn default_sockets() -> Vec<PathBuf> {
    if let Some(socket) = variable("ARACHNE_SOCKET") {
        return vec![socket];
    }
    let mut directories = vec![PathBuf::from(SYSTEM_DIRECTORY)];
    if !geteuid().is_root() {
        let private = variable("XDG_RUNTIME_DIR").map(|directory| directory.join("arachne"));
        directories.push(private.unwrap_or_else(directory_in_tmp));
    }
    directories.into_iter().map(|directory| directory.join(FILE)).collect()
}
