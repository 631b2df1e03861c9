//! What all the pieces on one runtime contend for.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use arachne::delegate::Delegate;
use arachne::stage::Stage;
use arachne::sync::{Mutex, RwLock, Semaphore};

pub const PERMITS: usize = 3;

pub struct Shared {
    pub stage: Option<Stage>,
    pub mutex: Mutex<u64>,
    /// The two are equal between writers.
    pub rwlock: RwLock<(u64, u64)>,
    /// They add up to zero.
    pub accounts: [Mutex<i64>; 4],
    pub semaphore: Semaphore,
    pub permits_held: AtomicUsize,
    pub delegates: [Delegate<u64>; 3],
    /// What the counts in the mutex, the rwlock and the delegates should add up to.
    pub increments: AtomicU64,
}

impl Shared {
    pub fn new(stage: Option<Stage>) -> Shared {
        let delegates =
            [Delegate::designated(1, 0), Delegate::flat(|_| 0), Delegate::elastic(3, |_| 0)];
        Shared {
            stage,
            mutex: Mutex::new(0),
            rwlock: RwLock::new((0, 0)),
            accounts: Default::default(),
            semaphore: Semaphore::new(PERMITS),
            permits_held: AtomicUsize::new(0),
            delegates: delegates.map(Result::unwrap),
            increments: AtomicU64::new(0),
        }
    }

    pub fn check_totals(self) {
        let shards = self.delegates.iter().flat_map(Delegate::shards);
        let delegated: u64 = shards.map(|shard| shard.call(|count| *count)).sum();
        let locked = *self.mutex.try_lock().unwrap() + self.rwlock.try_write().unwrap().0;
        assert_eq!(delegated + locked, self.increments.load(SeqCst));
        assert_eq!(self.accounts.iter().map(|it| *it.try_lock().unwrap()).sum::<i64>(), 0);
        assert_eq!(self.semaphore.available_permits(), PERMITS);
    }
}
