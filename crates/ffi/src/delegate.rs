//! Values that one core owns.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::ptr;
use std::sync::Arc;

use arachne::Error;
use arachne::delegate::Delegate;
use arachne::sync::channel::{self, Receiver, Sender};

use crate::boundary::{INVALID, Opaque, Result, no_result, or_else, status};
use crate::runtime;

/// Values that one core each owns, and that other threads use by sending it operations.
///
/// A shard's operations run one at a time, exactly once each, in the order in which they were
/// handed over. An operation must not block: any call of this library that may block fails in it
/// with ENOTRECOVERABLE. It may use arachne_delegate_send(). After shutdown the callers run the
/// operations themselves.
pub struct arachne_delegate {
    /// C has one reference, and so has each operation that nobody waits for.
    values: Delegate<Value>,
    /// Nothing is sent on it. It disconnects when the servers have dropped every value.
    closed: Receiver<()>,
}

struct Value {
    pointer: Opaque,
    _open: Sender<()>,
}

/// An operation whose result has yet to be collected.
pub struct arachne_pending(Pin<Box<dyn Future<Output = Opaque> + Send>>);

/// What is done to a shard's value.
pub type arachne_operation =
    Option<unsafe extern "C" fn(value: *mut c_void, argument: *mut c_void) -> *mut c_void>;

type Started = std::result::Result<Delegate<Value>, Error>;

/// `start` is given the function that wraps each value.
fn create(
    start: impl FnOnce(&dyn Fn(*mut c_void) -> Value) -> Result<Started>,
) -> *mut arachne_delegate {
    or_else(ptr::null_mut(), || {
        let (open, closed) = channel::unbounded();
        let wrap = |pointer| Value { pointer: Opaque(pointer), _open: open.clone() };
        let values = runtime::handle()?.enter(|| start(&wrap))??;
        Ok(Arc::into_raw(Arc::new(arachne_delegate { values, closed })).cast_mut())
    })
}

/// An operation may bring about the delegate's destruction before its sender has returned.
///
/// # Safety
/// F4.
unsafe fn share(delegate: *const arachne_delegate) -> Result<Arc<arachne_delegate>> {
    // SAFETY: F4; it came from `create`, and C's reference or an operation's is alive.
    let shared = || unsafe {
        Arc::increment_strong_count(delegate);
        Arc::from_raw(delegate)
    };
    (!delegate.is_null()).then(shared).ok_or(INVALID)
}

/// Gives `value` a core of its own. Errors: EAGAIN if none can be had.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_dedicated(value: *mut c_void) -> *mut arachne_delegate {
    create(|wrap| Ok(Delegate::dedicated(wrap(value))))
}

/// Serves `value` from one of the open cores, counted from 0 and round, which runs other threads
/// too. Calls from that core cost about as much as a lock.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_designated(
    core: usize,
    value: *mut c_void,
) -> *mut arachne_delegate {
    create(|wrap| Ok(Delegate::designated(core, wrap(value))))
}

/// Makes a shard for each core that the program may hold. `make` gives each one's value before this
/// returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_flat(
    make: Option<unsafe extern "C" fn(shard: usize, argument: *mut c_void) -> *mut c_void>,
    argument: *mut c_void,
) -> *mut arachne_delegate {
    create(|wrap| {
        // SAFETY: F1.
        make.map(|make| Delegate::flat(|shard| wrap(unsafe { make(shard, argument) })))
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
    create(|wrap| {
        // SAFETY: F1.
        make.map(|make| Delegate::elastic(shards, |shard| wrap(unsafe { make(shard, argument) })))
            .ok_or(INVALID)
    })
}

/// Returns the number of shards, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_shards(delegate: Option<&arachne_delegate>) -> usize {
    delegate.map_or(0, |delegate| delegate.values.shards().len())
}

/// Waits until all that was handed over has run, with all that that hands over in turn, and frees
/// the delegate. The values are then the caller's again, and any core of its own has gone back.
/// NULL is allowed.
///
/// Every arachne_delegate_call() on it must have returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_destroy(delegate: *mut arachne_delegate) {
    no_result(|| {
        // SAFETY: F1.
        let Some(closing) = (unsafe { delegate.as_ref() }) else { return };
        // The operations of blocked callers hold no reference, and may yet hand over others.
        closing.values.shards().for_each(|shard| shard.call(|_| ()));
        let closed = closing.closed.clone();
        // SAFETY: F4; it came from `create`, and C gives up its reference.
        drop(unsafe { Arc::from_raw(delegate) });
        let _ = closed.recv();
    });
}

fn to_closure(
    operation: arachne_operation,
    argument: *mut c_void,
) -> Result<impl FnOnce(&mut Value) -> Opaque + Send + use<>> {
    let (operation, argument) = (operation.ok_or(INVALID)?, Opaque(argument));
    // SAFETY: F1.
    Ok(move |value: &mut Value| Opaque(unsafe { operation(value.pointer.get(), argument.get()) }))
}

/// The operation may hand over others, even while the delegate is being destroyed.
fn keeping_open<F: FnOnce(&mut Value) -> Opaque + Send>(
    delegate: &Arc<arachne_delegate>,
    operation: F,
) -> impl FnOnce(&mut Value) -> Opaque + Send + use<F> {
    let delegate = Arc::clone(delegate);
    move |value| (operation(value), drop(delegate)).0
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
        let value =
            delegate.ok_or(INVALID)?.values.shard(key).call(to_closure(operation, argument)?);
        result.map(|result| result.write(value.get()));
        Ok(())
    })
}

/// As arachne_delegate_call(), but it does not wait. It never blocks, so a sender that is always
/// faster than the server fills memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_send(
    delegate: *const arachne_delegate,
    key: usize,
    operation: arachne_operation,
    argument: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: F1.
        let delegate = unsafe { share(delegate) }?;
        let operation = keeping_open(&delegate, to_closure(operation, argument)?);
        delegate.values.shard(key).send(|value| _ = operation(value));
        Ok(())
    })
}

/// As arachne_delegate_send(), for an operation whose result is wanted later. Pass what it returns
/// to arachne_delegate_finish().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_begin(
    delegate: *const arachne_delegate,
    key: usize,
    operation: arachne_operation,
    argument: *mut c_void,
) -> *mut arachne_pending {
    or_else(ptr::null_mut(), || {
        // SAFETY: F1.
        let delegate = unsafe { share(delegate) }?;
        let operation = keeping_open(&delegate, to_closure(operation, argument)?);
        let future = delegate.values.shard(key).call_async(operation);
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
