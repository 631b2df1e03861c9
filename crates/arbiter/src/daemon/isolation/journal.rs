//! The record of what isolation has changed: one JSON object, replaced whole at each change.
//!
//! This is a stored format. Every later release must be able to undo version 1.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::daemon::{Failure, failed};

const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Journal {
    version: u32,
    /// The kernel's boot id. The cgroups and processes of an earlier boot no longer exist, so its
    /// journal has nothing to undo.
    boot: String,
    /// Whether the daemon turned the cpuset controller on for the root's children.
    pub(super) enabled_controller: bool,
    /// The names of the groups made under the root.
    pub(super) created: Vec<String>,
    /// The original CPU list of each narrowed group. Parents sort before their children, which is
    /// the order in which to widen them.
    pub(super) narrowed: BTreeMap<PathBuf, String>,
    /// Clients whose threads were confined, by process id.
    pub(super) confined: BTreeMap<i32, Confined>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Confined {
    pub(super) start_time: u64,
    pub(super) cpus: String,
    /// Whether the daemon moved the process into the clients' group.
    pub(super) moved: bool,
}

fn this_boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

impl Journal {
    pub(super) fn new() -> Journal {
        let (created, narrowed, confined) = Default::default();
        Journal {
            version: VERSION,
            boot: this_boot(),
            enabled_controller: false,
            created,
            narrowed,
            confined,
        }
    }

    pub(super) fn is_of_this_boot(&self) -> bool {
        self.boot == this_boot()
    }

    pub(super) fn load(path: &Path) -> Result<Option<Journal>, Failure> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let text = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text.map_err(failed("read", path))?,
        };
        match serde_json::from_slice(&text).map_err(failed("read the journal", path))? {
            Versioned { version: VERSION } => {
                serde_json::from_slice(&text).map_err(failed("read the journal", path))
            }
            Versioned { version } => Err(format!(
                "the journal {} has version {version}, which needs a newer arachne-arbiter",
                path.display()
            )),
        }
    }

    /// Replaces the file atomically, so a killed daemon leaves either the old journal or the new.
    /// There is no `fsync`, because cgroups do not survive a power cut either.
    pub(super) fn save(&self, path: &Path) -> Result<(), Failure> {
        let (draft, text) = (
            path.with_extension("draft"),
            serde_json::to_vec_pretty(self).map_err(failed("write", path))?,
        );
        fs::write(&draft, text)
            .and_then(|()| fs::rename(&draft, path))
            .map_err(failed("write", path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Option<Journal>, Failure> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        Journal::load(file.path())
    }

    #[test]
    fn version_1_opens() {
        let text = r#"{"version": 1, "boot": "b", "enabled_controller": true, "created": ["arachne.shared"],
            "narrowed": {"/c/user.slice": "0-3"}, "confined": {"7": {"start_time": 9, "cpus": "0-7", "moved": true}}}"#;
        let journal = load(text).unwrap().unwrap();
        assert_eq!(journal.narrowed[Path::new("/c/user.slice")], "0-3");
        assert_eq!(
            journal.confined[&7],
            Confined { start_time: 9, cpus: "0-7".into(), moved: true }
        );
        assert!(journal.enabled_controller && !journal.is_of_this_boot());
    }

    #[test]
    fn a_newer_or_damaged_journal_is_refused() {
        assert!(load(r#"{"version": 2}"#).unwrap_err().contains("version 2"));
        assert!(load(r#"{"version": 1, "bo"#).unwrap_err().contains("cannot read the journal"));
    }
}
