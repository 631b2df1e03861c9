//! Capturing the process's log, in a test that has a process to itself.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

pub struct Log(Arc<File>);

pub fn capture() -> Log {
    let file = Arc::new(tempfile::tempfile().unwrap());
    tracing_subscriber::fmt().with_writer(Arc::clone(&file)).init();
    Log(file)
}

impl Log {
    pub fn text(&self) -> String {
        let mut bytes = vec![0; self.0.metadata().unwrap().len() as usize];
        self.0.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8(bytes).unwrap()
    }
}
