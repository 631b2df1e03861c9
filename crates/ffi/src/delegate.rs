//! Values that one core owns.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use arachne::Error;
use arachne::delegate::Delegate;

use crate::boundary::{INVALID, Opaque, Result, or_else, quietly, status};
use crate::lifecycle;

/// Values that one core each owns, and that other threads use by sending it operations.
///
/// A shard's operations run one at a time, exactly once each, in the order in which they were
/// handed over. An operation must not block: any call of this library that may block fails in it
/// with ENOTRECOVERABLE. It may use arachne_delegate_send(). After shutdown the callers run the
/// operations themselves.
pub struct arachne_delegate {
    values: Delegate<Opaque>,
    is_closing: AtomicBool,
    /// An operation has handed over another since the closing began.
    has_more: AtomicBool,
}

impl arachne_delegate {
    /// Either this sees that it is closing, or the closer's next round finds what was handed over.
    fn note_handed_over(&self) {
        fence(SeqCst);
        if self.is_closing.load(Relaxed) {
            self.has_more.store(true, Relaxed);
        }
    }
}

/// An operation whose result has yet to be collected.
pub struct arachne_pending(Pin<Box<dyn Future<Output = Opaque> + Send>>);

/// What is done to a shard's value.
pub type arachne_operation =
    Option<unsafe extern "C" fn(value: *mut c_void, argument: *mut c_void) -> *mut c_void>;

fn create(
    start: impl FnOnce() -> Result<std::result::Result<Delegate<Opaque>, Error>>,
) -> *mut arachne_delegate {
    or_else(ptr::null_mut(), || {
        let values = lifecycle::handle()?.enter(start)??;
        Ok(Box::into_raw(Box::new(arachne_delegate {
            values,
            is_closing: false.into(),
            has_more: false.into(),
        })))
    })
}

/// Gives `value` a core of its own. Errors: EAGAIN if none can be had.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_dedicated(value: *mut c_void) -> *mut arachne_delegate {
    create(|| Ok(Delegate::dedicated(Opaque(value))))
}

/// Serves `value` from one of the open cores, counted from 0 and round, which runs other threads
/// too. Calls from that core cost about as much as a lock.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_designated(
    core: usize,
    value: *mut c_void,
) -> *mut arachne_delegate {
    create(|| Ok(Delegate::designated(core, Opaque(value))))
}

/// Makes a shard for each core that the program may hold. `make` gives each one's value before this
/// returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_flat(
    make: Option<unsafe extern "C" fn(shard: usize, argument: *mut c_void) -> *mut c_void>,
    argument: *mut c_void,
) -> *mut arachne_delegate {
    create(|| {
        // SAFETY: F1.
        make.map(|make| Delegate::flat(|shard| Opaque(unsafe { make(shard, argument) })))
            .ok_or(INVALID)
    })
}

/// As arachne_delegate_flat(), with this many shards, served from as many cores as their load
/// needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_elastic(
    shards: usize,
    make: Option<unsafe extern "C" fn(shard: usize, argument: *mut c_void) -> *mut c_void>,
    argument: *mut c_void,
) -> *mut arachne_delegate {
    create(|| {
        // SAFETY: F1.
        make.map(|make| Delegate::elastic(shards, |shard| Opaque(unsafe { make(shard, argument) })))
            .ok_or(INVALID)
    })
}

/// Returns the number of shards, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_shards(delegate: Option<&arachne_delegate>) -> usize {
    delegate.map_or(0, |delegate| delegate.values.shards().len())
}

/// Waits until all that was handed over has run, with all that that hands over in turn, and frees
/// the delegate. The values are then the caller's again. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_destroy(delegate: *mut arachne_delegate) {
    quietly(|| {
        // SAFETY: F1.
        let Some(closing) = (unsafe { delegate.as_ref() }) else { return };
        closing.is_closing.store(true, Relaxed);
        closing.has_more.store(true, Relaxed);
        fence(SeqCst);
        while closing.has_more.swap(false, Relaxed) {
            closing.values.shards().for_each(|shard| shard.call(|_| ()));
        }
        // SAFETY: F3; it came from `create`, and no operation is left to use it.
        drop(unsafe { Box::from_raw(delegate) });
    });
}

fn bind(
    operation: arachne_operation,
    argument: *mut c_void,
) -> Result<impl FnOnce(&mut Opaque) -> Opaque + Send + use<>> {
    let (operation, argument) = (operation.ok_or(INVALID)?, Opaque(argument));
    // SAFETY: F1.
    Ok(move |value: &mut Opaque| Opaque(unsafe { operation(value.get(), argument.get()) }))
}

/// Runs `operation(value, argument)` on the shard at `key` modulo their number, and blocks this
/// thread until it has. `result` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_call(
    delegate: Option<&arachne_delegate>,
    key: usize,
    operation: arachne_operation,
    argument: *mut c_void,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    status(|| {
        let value = delegate.ok_or(INVALID)?.values.shard(key).call(bind(operation, argument)?);
        result.map(|result| result.write(value.get()));
        Ok(())
    })
}

/// As arachne_delegate_call(), but it does not wait. It never blocks, so a sender that is always
/// faster than the server fills memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_send(
    delegate: Option<&arachne_delegate>,
    key: usize,
    operation: arachne_operation,
    argument: *mut c_void,
) -> c_int {
    status(|| {
        let (delegate, operation) = (delegate.ok_or(INVALID)?, bind(operation, argument)?);
        delegate.values.shard(key).send(|value| _ = operation(value));
        delegate.note_handed_over();
        Ok(())
    })
}

/// As arachne_delegate_send(), for an operation whose result is wanted later. Pass what it returns
/// to arachne_delegate_finish().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_begin(
    delegate: Option<&arachne_delegate>,
    key: usize,
    operation: arachne_operation,
    argument: *mut c_void,
) -> *mut arachne_pending {
    or_else(ptr::null_mut(), || {
        let delegate = delegate.ok_or(INVALID)?;
        let future = delegate.values.shard(key).call_async(bind(operation, argument)?);
        delegate.note_handed_over();
        Ok(Box::into_raw(Box::new(arachne_pending(Box::pin(future)))))
    })
}

/// Blocks until the operation has run, and frees `pending`. `result` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_finish(
    pending: Option<Box<arachne_pending>>,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    status(|| {
        let value = arachne::wait(pending.ok_or(INVALID)?.0);
        result.map(|result| result.write(value.get()));
        Ok(())
    })
}
