//! Values that belong to one request, whichever thread or task serves it.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll};
use std::{fmt, ptr};

use crate::ops::scoped::{self, Value};

/// Declares a key whose value is set for the length of a future or a closure, as tokio's macro does.
///
/// Use it, and not [`local!`](crate::local), for whatever belongs to a request: one thread or task may
/// serve many requests in turn, or several at once. The value carries into the
/// [parts of a request](crate#parts-of-a-request) and into [`spawn_blocking`](crate::spawn_blocking), so it must be `Sync`.
///
/// ```
/// arachne::task_local! {
///     static REQUEST_ID: u64;
/// }
///
/// let request = REQUEST_ID.scope(7, async { arachne::spawn_blocking(|| REQUEST_ID.get()).await });
/// assert_eq!(arachne::Runtime::new()?.block_on(request).unwrap(), 7);
/// assert!(REQUEST_ID.try_get().is_err());
/// # Ok::<(), arachne::Error>(())
/// ```
#[macro_export]
macro_rules! task_local {
    ($($(#[$attribute:meta])* $visibility:vis static $name:ident: $type:ty);* $(;)?) => {
        $(
            $(#[$attribute])*
            $visibility static $name: $crate::task::LocalKey<$type> = $crate::task::LocalKey::new();
        )*
    };
}

/// The key that [`task_local!`] declares. It works in threads, tasks and other executors alike.
pub struct LocalKey<T> {
    /// A key is identified by its address, and this keeps two statics from being merged.
    _unique: AtomicBool,
    value: PhantomData<fn(T) -> T>,
}

impl<T: Send + Sync + 'static> LocalKey<T> {
    #[doc(hidden)]
    pub const fn new() -> LocalKey<T> {
        LocalKey { _unique: AtomicBool::new(false), value: PhantomData }
    }

    /// Sets the value whenever `future` is being polled or dropped.
    pub fn scope<F: IntoFuture>(&'static self, value: T, future: F) -> Scoped<F::IntoFuture> {
        Scoped { binding: (self.address(), Arc::new(value)), future: Some(future.into_future()) }
    }

    /// Sets the value during `f`, which may block.
    pub fn sync_scope<R>(&'static self, value: T, f: impl FnOnce() -> R) -> R {
        scoped::bind([(self.address(), Arc::new(value) as Value)], f)
    }

    /// Calls `f` with the value of the innermost scope.
    ///
    /// # Panics
    /// Outside any scope of this key.
    #[track_caller]
    pub fn with<R>(&'static self, f: impl FnOnce(&T) -> R) -> R {
        match self.try_with(f) {
            Ok(result) => result,
            Err(error) => panic!("{error}"),
        }
    }

    /// As [`with`](Self::with).
    ///
    /// # Errors
    /// Outside any scope of this key.
    pub fn try_with<R>(&'static self, f: impl FnOnce(&T) -> R) -> Result<R, AccessError> {
        let value = scoped::get(self.address()).ok_or(AccessError(()))?;
        Ok(f(value.downcast_ref().expect("a key has one type")))
    }

    /// A copy of the value.
    ///
    /// # Panics
    /// Outside any scope of this key.
    #[track_caller]
    pub fn get(&'static self) -> T
    where
        T: Clone,
    {
        self.with(T::clone)
    }

    /// As [`get`](Self::get).
    ///
    /// # Errors
    /// Outside any scope of this key.
    pub fn try_get(&'static self) -> Result<T, AccessError>
    where
        T: Clone,
    {
        self.try_with(T::clone)
    }

    fn address(&'static self) -> usize {
        ptr::from_ref(self).addr()
    }
}

debug_as!([T] LocalKey<T>);

pin_project_lite::pin_project! {
    /// The future of [`LocalKey::scope`].
    #[derive(Debug)]
    #[must_use = "a future does nothing unless it is awaited"]
    pub struct Scoped<F> {
        binding: (usize, Value),
        #[pin]
        future: Option<F>,
    }

    impl<F> PinnedDrop for Scoped<F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            scoped::bind([this.binding.clone()], || this.future.set(None));
        }
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let future = this.future.as_pin_mut().expect("it is there until the drop");
        scoped::bind([this.binding.clone()], || future.poll(cx))
    }
}

/// A [`task_local!`] value was read outside any scope that sets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccessError(());

impl fmt::Display for AccessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("this task-local value is not set here; `scope` or `sync_scope` sets it")
    }
}

impl std::error::Error for AccessError {}
