//! The record of what isolation has changed: one JSON object, replaced whole at each change.
//!
//! This is a stored format. Every later release must be able to undo version 1.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::daemon::Failure;
use crate::daemon::state_file::{self, this_boot};

const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Journal {
    version: u32,
    boot: String,
    /// Whether the daemon turned the cpuset controller on for the root's children.
    pub(super) enabled_controller: bool,
    /// The names of the groups made under the root.
    pub(super) created: Vec<String>,
    /// The original CPU list of each narrowed group. Parents sort before their children, which is
    /// the order in which to widen them.
    pub(super) narrowed: BTreeMap<PathBuf, String>,
    /// On cgroup v1, `narrowed` also has each group that was below one of those at the time, so any
    /// other is newer. Some journals of version 1 lack this field.
    #[serde(default)]
    pub(super) lists_every_child: bool,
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

impl Journal {
    pub(super) fn new() -> Journal {
        let (created, narrowed, confined) = Default::default();
        Journal {
            version: VERSION,
            boot: this_boot(),
            enabled_controller: false,
            created,
            narrowed,
            lists_every_child: true,
            confined,
        }
    }

    pub(super) fn is_of_this_boot(&self) -> bool {
        self.boot == this_boot()
    }

    pub(super) fn load(path: &Path) -> Result<Option<Journal>, Failure> {
        state_file::load(path, VERSION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Option<Journal>, Failure> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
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
