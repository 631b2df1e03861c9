//! Locks, shaped like those of pthreads.
//!
//! POSIX lets a program destroy an object while the call that released it has yet to return, or a
//! waiter woken by a broadcast has. So the object lives in an `Arc`, which such calls clone. The
//! mutex needs no `Arc`: after releasing the lock, an unlock touches only the waiter queue, and
//! dropping the queue waits for that.

mod lazy_in_place;
mod mutex;

mod cond;
mod rwlock;
mod semaphore;
