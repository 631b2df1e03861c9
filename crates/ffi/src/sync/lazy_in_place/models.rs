//! A loom model of two threads that race to initialise a value. The value is a loom cell, so the
//! model fails if a thread reads it without synchronising with the write.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use super::*;

#[test]
fn two_first_users_share_one_value() {
    loom::model(|| {
        let value = UnsafeCell::new(MaybeUninit::uninit());
        let lazy = Rc::new(LazyInPlace { state: AtomicU64::new(UNINITIALIZED), value });
        let users = [1, 2].map(|user| {
            let lazy = Rc::clone(&lazy);
            thread::spawn(move || lazy.get(|| Cell::new(user)).unwrap().get())
        });
        let [first, second] = users.map(|user| user.join().unwrap());
        assert_eq!(first, second);
    });
}
