//! Counts the lines that contain some text, with one scoped thread for each small chunk of a file.
//! Its total is the sum of what `grep -rcaF TEXT DIR` prints.
//!
//! `cargo run --release --example search -- TEXT DIR`

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;
use std::{env, fs, io};

use memchr::memmem::Finder;

const CHUNK_BYTES: usize = 4 << 10;
/// One batch of files is searched while the next is read.
const BATCH_BYTES: usize = 4 << 20;

fn main() -> ExitCode {
    let [text, root] = &env::args_os().skip(1).collect::<Vec<_>>()[..] else {
        eprintln!("usage: search TEXT DIR");
        return ExitCode::from(2);
    };
    // As for grep, each line of the text is an alternative.
    let finders: Vec<_> = text.as_bytes().split(|&byte| byte == b'\n').map(Finder::new).collect();
    let (lines, threads, start) = (AtomicUsize::new(0), AtomicUsize::new(0), Instant::now());

    let walk = arachne::run(|| {
        let read_batch =
            |mut walk: Walk| arachne::spawn_blocking(move || (walk.next_batch(), walk));
        let mut reading = read_batch(Walk { pending: vec![root.into()], files: 0, errors: 0 });
        loop {
            let (files, walk) = reading.join().unwrap();
            if files.is_empty() {
                return walk;
            }
            reading = read_batch(walk);
            arachne::scope(|scope| {
                for chunk in files.iter().flat_map(|file| chunks(file)) {
                    threads.fetch_add(1, Relaxed);
                    scope.spawn(|| lines.fetch_add(matching_lines(chunk, &finders), Relaxed));
                }
            });
        }
    });
    println!("{}", lines.into_inner());
    eprintln!("{} files, {} threads, {:.1?}", walk.files, threads.into_inner(), start.elapsed());
    if walk.errors == 0 { ExitCode::SUCCESS } else { ExitCode::from(2) }
}

/// Cuts only after a newline, so that each line lies in one chunk.
fn chunks(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let overhang = rest.get(CHUNK_BYTES..).and_then(|tail| memchr::memchr(b'\n', tail));
        let length = overhang.map_or(rest.len(), |overhang| CHUNK_BYTES + overhang + 1);
        rest.split_off(..length).filter(|chunk| !chunk.is_empty())
    })
}

fn matching_lines(chunk: &[u8], finders: &[Finder<'_>]) -> usize {
    let matches = |line: &&[u8]| finders.iter().any(|finder| finder.find(line).is_some());
    if matches(&chunk) {
        chunk.split_inclusive(|&byte| byte == b'\n').filter(matches).count()
    } else {
        0
    }
}

/// A walk of a tree that, like grep's, follows no symbolic link but the root.
struct Walk {
    pending: Vec<PathBuf>,
    files: usize,
    errors: usize,
}

impl Walk {
    /// The contents of the next few files; none at the end of the walk.
    fn next_batch(&mut self) -> Vec<Vec<u8>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(path) = self.pending.pop()
        {
            match self.visit(&path) {
                Ok(Some(contents)) => {
                    bytes += contents.len();
                    batch.push(contents);
                }
                Ok(None) => {}
                Err(error) => {
                    eprintln!("search: {}: {error}", path.display());
                    self.errors += 1;
                }
            }
        }
        self.files += batch.len();
        batch
    }

    fn visit(&mut self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        if !path.is_dir() {
            return fs::read(path).map(Some);
        }
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let kind = entry.file_type()?;
            if kind.is_dir() || kind.is_file() {
                self.pending.push(entry.path());
            }
        }
        Ok(None)
    }
}
