//! A loom model of first use. The value is one of loom's cells, which trips if it is read by a
//! thread that may not have seen it made.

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
