//! What must hold whatever a client sends. The fuzzer and a seeded test both check it.

use std::io::{BufRead, Read};

use crate::answer::answer;
use crate::cache::Cache;
use crate::duplex::Duplex;

/// Gives its bytes a few at a time.
struct Trickle<'a>(&'a [u8], u64);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        (&mut self.0).take(self.1).read(buffer)
    }
}

fn converse(cache: &Cache, requests: impl Read) -> Vec<u8> {
    let mut replies = Vec::new();
    let mut peer = Duplex::new(requests, &mut replies);
    while !peer.fill_buf().unwrap().is_empty()
        && answer(&mut peer, cache).is_ok_and(|flow| flow.is_continue())
    {}
    drop(peer);
    replies
}

pub fn check(requests: &[u8]) {
    let cache = Cache::new(2 << 20);
    let replies = converse(&cache, Trickle(requests, 1 + requests.len() as u64 % 7));
    assert!(replies.is_empty() || replies.ends_with(b"\r\n"));
    let afterwards = converse(&cache, &b"flush_all\r\nstats\r\nset k 1 0 1\r\nv\r\nget k\r\n"[..]);
    let afterwards = String::from_utf8(afterwards).unwrap();
    assert!(afterwards.contains("STAT bytes 0\r\n"), "{afterwards}");
    assert!(afterwards.ends_with("STORED\r\nVALUE k 1 1\r\nv\r\nEND\r\n"), "{afterwards}");
}
