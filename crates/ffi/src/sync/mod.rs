//! Locks, shaped like those of pthreads.
//!
//! POSIX lets a program destroy an object while the call that released it, or a waiter that a
//! broadcast has woken, is still on its way out. So such calls hold an `Arc`. The mutex needs none:
//! after its release it touches only its queue, whose drop waits for that.

mod lazy_in_place;
mod mutex;
mod rwlock;
mod semaphore;
