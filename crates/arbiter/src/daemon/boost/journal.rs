//! The record of the processes that may have boosted threads. A process is in it before its first boost.
//!
//! This is a stored format. Every later release must be able to undo version 1.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::daemon::state_file::{self, LockFile, journal_name, this_boot};
use crate::daemon::{Failure, failed, process};

const VERSION: u32 = 1;
const KIND: &str = "boost";

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    boot: String,
    /// The start time of each, by process id.
    processes: BTreeMap<i32, u64>,
}

/// Dropping it removes the file, so every boost must have been undone by then.
pub(super) struct Journal {
    path: PathBuf,
    /// Each process, once for each time that it has been added, with its start time.
    processes: Mutex<Vec<(i32, u64)>>,
    _lock: LockFile,
}

impl Journal {
    pub(super) fn create(socket: &Path, directory: &Path) -> Result<Journal, Failure> {
        let path = directory.join(journal_name(
            KIND,
            &std::path::absolute(socket).map_err(failed("find", socket))?,
        ));
        fs::create_dir_all(directory).map_err(failed("create", directory))?;
        let _lock = LockFile::beside(&path)?.ok_or("another daemon has its journal")?;
        if path.exists() {
            return Err(format!("the journal {} could not be undone", path.display()));
        }
        Ok(Journal { path, processes: Mutex::default(), _lock })
    }

    /// Returns false if the process is not on record, and so must not be boosted.
    pub(super) fn add(&self, pid: i32) -> bool {
        let Some(start_time) = process::start_time(pid) else { return false };
        let mut processes = self.processes.lock().unwrap_or_else(PoisonError::into_inner);
        processes.push((pid, start_time));
        let saved = self.save(&processes).inspect_err(|failure| {
            processes.pop();
            tracing::warn!(pid, failure, "this process goes on without a boost");
        });
        saved.is_ok()
    }

    pub(super) fn remove(&self, pid: i32) {
        let mut processes = self.processes.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(at) = processes.iter().position(|&(other, _)| other == pid) {
            processes.remove(at);
            let _ = self.save(&processes);
        }
    }

    fn save(&self, processes: &[(i32, u64)]) -> Result<(), Failure> {
        let record = Record {
            version: VERSION,
            boot: this_boot(),
            processes: processes.iter().copied().collect(),
        };
        state_file::save(&record, &self.path)
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Undoes the boosts of each killed daemon that kept its journal in `directory`. Returns whether there
/// was such a journal.
pub(crate) fn restore(directory: &Path) -> Result<bool, Failure> {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    let is_journal = |name: &str| name.starts_with(KIND) && name.ends_with(".json");
    let journals = files.filter(|file| file.file_name().to_str().is_some_and(is_journal));
    let results: Vec<_> = journals.map(|file| undo(&file.path())).collect();
    results.into_iter().try_fold(false, |any, undid| Ok(any | undid?))
}

fn undo(path: &Path) -> Result<bool, Failure> {
    let Some(_lock) = LockFile::beside(path)? else { return Ok(false) };
    let Some(record) = state_file::load::<Record>(path, VERSION)? else { return Ok(false) };
    let is_same = |&(pid, start): &(i32, u64)| {
        record.boot == this_boot() && process::start_time(pid) == Some(start)
    };
    record
        .processes
        .clone()
        .into_iter()
        .filter(is_same)
        .for_each(|(pid, _)| super::unboost_process(pid));
    fs::remove_file(path).map_err(failed("remove", path))?;
    tracing::info!("undid the boosts of an earlier daemon");
    Ok(true)
}
