//! An ordered map, and the requests that read it.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};

pub const KEYS: u64 = 1_000_000;

pub struct Store(BTreeMap<u64, u64>);

impl Store {
    /// Each key below [`KEYS`] has its square as its value.
    pub fn filled() -> Store {
        Store((0..KEYS).map(|key| (key, key * key)).collect())
    }

    pub fn answer(&self, request: &str) -> String {
        let mut words = request.split_whitespace();
        let verb = words.next().unwrap_or_default().to_ascii_lowercase();
        let numbers: Result<Vec<u64>, _> = words.map(str::parse).collect();
        match (&*verb, numbers.as_deref()) {
            ("get", Ok([key])) => self.0.get(key).map_or("none\n".into(), |it| format!("{it}\n")),
            ("sum", Ok(&[from, to])) if from <= to => {
                format!("{}\n", self.0.range(from..to).map(|(_, value)| value).sum::<u64>())
            }
            _ => "error: write `get KEY`, or `sum FROM TO` with FROM at most TO\n".into(),
        }
    }

    /// Answers each line until the client leaves.
    pub fn serve(&self, mut stream: impl Read + Write + Copy) -> io::Result<()> {
        BufReader::new(stream)
            .lines()
            .try_for_each(|it| stream.write_all(self.answer(&it?).as_bytes()))
    }
}
