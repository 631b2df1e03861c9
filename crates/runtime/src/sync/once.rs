//! A value that is initialised once, by code that may block or await.

use std::convert::Infallible;
use std::sync::OnceLock;

use super::{Mutex, MutexGuard};
use crate::ops::budget;
use crate::ops::wait::BlockingScope;

/// A cell that is filled once. While one initialiser runs, the others wait. If it fails, panics or
/// is dropped, the next one runs.
#[derive(Debug)]
pub struct OnceCell<T> {
    value: OnceLock<T>,
    /// Held by the initialiser that is running.
    turn: Mutex<()>,
}

impl<T> OnceCell<T> {
    const_unless_modelled! {
        /// Creates an empty cell.
        pub fn new() -> OnceCell<T> {
            OnceCell { value: OnceLock::new(), turn: Mutex::new(()) }
        }
    }

    /// The value, if there is one yet.
    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    /// Fills the cell without waiting. If an initialiser is running, the value that it makes will
    /// be dropped.
    ///
    /// # Errors
    /// Returns `value` if the cell is full.
    pub fn set(&self, value: T) -> Result<(), T> {
        self.value.set(value)
    }

    /// Returns the value, after running `init` to make it if the cell is empty.
    #[track_caller]
    pub fn get_or_init(&self, init: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try_init(|| Ok::<T, Infallible>(init()));
        value
    }

    /// As [`get_or_init`](Self::get_or_init), for an initialiser that may fail.
    ///
    /// # Errors
    /// Returns the error of `init`, and leaves the cell empty.
    #[track_caller]
    pub fn get_or_try_init<E>(&self, init: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let blocking = BlockingScope::enter("get_or_init");
        let _turn =
            self.get().is_none().then(|| MutexGuard::uncounted(self.turn.lock_as(blocking)));
        self.get().map_or_else(|| init().map(|value| self.value.get_or_init(|| value)), Ok)
    }

    /// [`get_or_init`](Self::get_or_init) as a future.
    pub async fn get_or_init_async<F: Future<Output = T>>(&self, init: impl FnOnce() -> F) -> &T {
        let Ok(value) =
            self.get_or_try_init_async(|| async { Ok::<T, Infallible>(init().await) }).await;
        value
    }

    /// [`get_or_try_init`](Self::get_or_try_init) as a future.
    ///
    /// # Errors
    /// Returns the error of `init`, and leaves the cell empty.
    pub async fn get_or_try_init_async<E, F>(&self, init: impl FnOnce() -> F) -> Result<&T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        budget::consume().await;
        let _turn = if self.get().is_none() {
            Some(MutexGuard::uncounted(self.turn.lock_async().await))
        } else {
            None
        };
        match self.get() {
            Some(value) => Ok(value),
            None => init().await.map(|value| self.value.get_or_init(|| value)),
        }
    }

    /// Consumes the cell and returns its value, if it has one.
    pub fn into_inner(self) -> Option<T> {
        self.value.into_inner()
    }
}

impl<T> Default for OnceCell<T> {
    fn default() -> OnceCell<T> {
        OnceCell::new()
    }
}
