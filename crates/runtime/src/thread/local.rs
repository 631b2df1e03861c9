//! Storage that belongs to one thread or task.

use std::ptr;
use std::sync::atomic::AtomicBool;

use crate::context::current;

/// Declares storage that is separate for each thread or task, and starts afresh in each. A
/// `thread_local!` value does not: tasks and light threads share their worker's, and an independent thread may
/// find what an earlier one left.
///
/// A value lasts as long as its thread or task, which may serve many requests. For a value that belongs
/// to one request, use [`task_local!`](crate::task_local).
///
/// ```
/// use std::cell::Cell;
///
/// arachne::local! {
///     static CALLS: Cell<u64> = Cell::new(0);
/// }
///
/// arachne::run(|| {
///     CALLS.with(|calls| calls.set(7));
///     assert_eq!(arachne::spawn(|| CALLS.with(Cell::get)).join().unwrap(), 0);
///     assert_eq!(CALLS.with(Cell::get), 7);
/// });
/// ```
#[macro_export]
macro_rules! local {
    ($($(#[$attribute:meta])* $visibility:vis static $name:ident: $type:ty = $init:expr);* $(;)?) => {
        $(
            $(#[$attribute])*
            $visibility static $name: $crate::LocalKey<$type> = $crate::LocalKey::new(|| $init);
        )*
    };
}

/// The key to a value that is separate for each thread or task. [`local!`] declares one.
///
/// A value is made on first use, and dropped when its thread or task ends, before a join returns.
/// It must be `Send`, because tasks move between workers.
pub struct LocalKey<T> {
    init: fn() -> T,
    /// A key is identified by its address. Interior mutability keeps the compiler and linker from
    /// merging two statics that are otherwise identical.
    _unique: AtomicBool,
}

impl<T: Send + 'static> LocalKey<T> {
    /// Creates a key whose values are made by `init`. Keep it in a `static`.
    pub const fn new(init: fn() -> T) -> LocalKey<T> {
        LocalKey { init, _unique: AtomicBool::new(false) }
    }

    /// Calls `f` with the calling thread's or task's value. `f` may block.
    pub fn with<R>(&'static self, f: impl FnOnce(&T) -> R) -> R {
        current::get().with_local(ptr::from_ref(self).addr(), self.init, f)
    }
}

debug_as!([T] LocalKey<T>);
