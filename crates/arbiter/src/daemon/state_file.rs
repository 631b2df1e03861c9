//! The files in which the daemon records what it has changed, and the locks that keep two daemons from
//! sharing one.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{Flock, FlockArg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Failure, failed};

/// The name of the journal of this `kind` for a cgroup or a socket. The hash is FNV-1a, because the name
/// must be the same in every release.
pub(super) fn journal_name(kind: &str, subject: &Path) -> String {
    let bytes = subject.as_os_str().as_encoded_bytes().iter();
    let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{kind}-{hash:016x}.json")
}

/// The kernel's boot id. The cgroups and processes of an earlier boot no longer exist, so its journal has
/// nothing to undo.
pub(super) fn this_boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// Reads a JSON object whose `version` must be the `known` one. `None` if there is no file.
pub(super) fn load<T: DeserializeOwned>(path: &Path, known: u32) -> Result<Option<T>, Failure> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(failed("read", path))?,
    };
    let Versioned { version } =
        serde_json::from_slice(&text).map_err(failed("read the journal", path))?;
    if version != known {
        let path = path.display();
        return Err(format!(
            "the journal {path} has version {version}, which needs a newer arachne-arbiter"
        ));
    }
    serde_json::from_slice(&text).map_err(failed("read the journal", path))
}

/// Replaces the file atomically, so a killed daemon leaves either the old journal or the new. There is no
/// `fsync`, because nothing that it records survives a power cut either.
pub(super) fn save(journal: &impl Serialize, path: &Path) -> Result<(), Failure> {
    let text = serde_json::to_vec_pretty(journal).map_err(failed("write", path))?;
    let draft = path.with_extension("draft");
    fs::write(&draft, text).and_then(|()| fs::rename(&draft, path)).map_err(failed("write", path))
}

/// An exclusive `flock` on a file, which is removed on drop. If the process is killed, the file
/// stays but the kernel releases the lock.
pub(super) struct LockFile {
    path: PathBuf,
    _lock: Flock<File>,
}

impl LockFile {
    /// Locks a file named as `guarded` with `.lock` added. `None` if another process holds it.
    pub(super) fn beside(guarded: &Path) -> Result<Option<LockFile>, Failure> {
        let mut path = guarded.to_owned();
        path.as_mut_os_string().push(".lock");
        loop {
            let mut options = File::options();
            let file = options
                .create(true)
                .append(true)
                .mode(0o600)
                .custom_flags(libc::O_NOFOLLOW)
                .open(&path);
            let Ok(lock) = Flock::lock(
                file.map_err(failed("create", &path))?,
                FlockArg::LockExclusiveNonblock,
            ) else {
                return Ok(None);
            };
            // The last holder may have removed the file between the open and the lock. A lock on a
            // removed file excludes nobody, so try again.
            if lock.metadata().map_err(failed("examine", &path))?.nlink() > 0 {
                return Ok(Some(LockFile { path, _lock: lock }));
            }
        }
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
