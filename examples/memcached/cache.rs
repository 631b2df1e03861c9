//! The items, in shards that each evict their oldest that has not been used lately.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arachne::sync::{Mutex, MutexGuard};
use lru::{DefaultHasher, LruCache};

pub const LARGEST_VALUE: usize = 1 << 20;
/// About what an item takes beyond its key and value: a list node, a table slot and headers.
const OVERHEAD: usize = 144;
const MOST_SHARDS: usize = 256;

#[derive(Clone)]
pub struct Item {
    /// Shared, so that it is sent without the lock.
    pub value: Arc<[u8]>,
    pub flags: u32,
    pub expires: Option<Instant>,
    /// It differs after each store, for `cas`.
    pub version: u64,
    /// A read sets this, which misses the cache less than a move in the list would.
    is_used: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub bytes: usize,
    pub stores: u64,
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

pub struct Cache {
    shards: Box<[Mutex<Shard>]>,
    hasher: DefaultHasher,
    started: Instant,
    limit: usize,
}

impl Cache {
    /// `limit` is in bytes. Each shard gets room for the largest value, so it is at least 2 MiB.
    pub fn new(limit: usize) -> Cache {
        let count = (limit / (2 * LARGEST_VALUE)).min(MOST_SHARDS);
        let shard = |_| {
            let (items, counts) = (LruCache::unbounded(), Counts::default());
            Mutex::new(Shard { items, counts, limit: limit / count, flush_at: None })
        };
        let shards = (0..count).map(shard).collect();
        Cache { shards, hasher: DefaultHasher::default(), started: Instant::now(), limit }
    }

    pub fn shard(&self, key: &[u8]) -> MutexGuard<'_, Shard> {
        open(&self.shards[self.hasher.hash_one(key) as usize % self.shards.len()])
    }

    /// Forgets all that is stored before `time`, once it comes. It replaces an earlier such order.
    pub fn flush_at(&self, time: Instant) {
        self.shards.iter().for_each(|shard| open(shard).flush_at = Some(time));
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// For each shard, its number of items and its counts.
    pub fn counts(&self) -> Vec<(usize, Counts)> {
        self.shards.iter().map(open).map(|shard| (shard.items.len(), shard.counts)).collect()
    }
}

fn open(shard: &Mutex<Shard>) -> MutexGuard<'_, Shard> {
    let mut shard = shard.lock();
    if has_come(shard.flush_at) {
        shard.items.clear();
        (shard.counts.bytes, shard.flush_at) = (0, None);
    }
    shard
}

fn has_come(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time <= Instant::now())
}

fn cost(key: &[u8], item: &Item) -> usize {
    key.len() + item.value.len() + OVERHEAD
}

pub struct Shard {
    items: LruCache<Box<[u8]>, Item>,
    counts: Counts,
    limit: usize,
    flush_at: Option<Instant>,
}

impl Shard {
    /// A client's read, which is counted. `expires`, if given, is the item's new end.
    pub fn fetch(&mut self, key: &[u8], expires: Option<Option<Instant>>) -> Option<Item> {
        let item = match expires {
            Some(expires) => self.touch(key, expires),
            None => self.find(key),
        };
        *if item.is_some() { &mut self.counts.hits } else { &mut self.counts.misses } += 1;
        item
    }

    pub fn find(&mut self, key: &[u8]) -> Option<Item> {
        let item = self.items.peek_mut(key)?;
        if has_come(item.expires) {
            self.remove(key);
            return None;
        }
        item.is_used = true;
        Some(item.clone())
    }

    pub fn touch(&mut self, key: &[u8], expires: Option<Instant>) -> Option<Item> {
        let item = self.items.get_mut(key).filter(|item| !has_come(item.expires))?;
        item.expires = expires;
        Some(item.clone())
    }

    pub fn store(&mut self, key: &[u8], value: Arc<[u8]>, flags: u32, expires: Option<Instant>) {
        self.counts.stores += 1;
        let item = Item { value, flags, expires, version: self.counts.stores, is_used: false };
        self.counts.bytes += cost(key, &item);
        self.remove(key);
        while self.counts.bytes > self.limit
            && let Some((key, item)) = self.items.pop_lru()
        {
            if item.is_used && !has_come(item.expires) {
                self.items.put(key, Item { is_used: false, ..item });
                continue;
            }
            self.counts.bytes -= cost(&key, &item);
            self.counts.evictions += u64::from(!has_come(item.expires));
        }
        // It goes in last, so that it is never the one to make room.
        self.items.put(key.into(), item);
    }

    /// Returns whether there was a live item.
    pub fn remove(&mut self, key: &[u8]) -> bool {
        let Some(item) = self.items.pop(key) else { return false };
        self.counts.bytes -= cost(key, &item);
        !has_come(item.expires)
    }
}
