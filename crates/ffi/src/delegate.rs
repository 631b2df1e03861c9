//! Delegation: values that one core owns, and that other threads use by sending it operations.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::ptr;
use std::sync::Arc;

use arachne::Error;
use arachne::delegate::Delegate;
use arachne::sync::channel::{self, Receiver, Sender};

use crate::boundary::{Opaque, Required, Result, no_result, or_else, status, to_the_end};
use crate::{runtime, sanitizers};

/// For ThreadSanitizer, one key orders all operations. A delegate may be freed before its last is seen.
fn order() -> usize {
    static KEY: u64 = 0;
    ptr::from_ref(&KEY).addr()
}

/// One or more values, called shards. One core, the shard's server, owns each, and other threads
/// use it by sending operations to that core.
///
/// A shard's operations run one at a time, exactly once each, in the order in which they were
/// submitted. An operation must not block: inside one, any call of this library that may block
/// fails with ENOTRECOVERABLE. It may use arachne_delegate_send(). After shutdown, callers run
/// their operations themselves.
pub struct arachne_delegate {
    /// This struct lives in an `Arc`. C holds one reference, and each operation whose submitter did
    /// not block holds another, so the shards stay open until those have run.
    values: Delegate<Value>,
    /// Never receives a message. Each value holds a sender, so this disconnects when the servers
    /// have dropped them all.
    closed: Receiver<()>,
}

struct Value {
    pointer: Opaque,
    _open: Sender<()>,
}

/// An operation whose result has yet to be collected.
pub struct arachne_pending(Pin<Box<dyn Future<Output = Opaque> + Send>>);

/// A function that a shard's server runs on the shard's value.
pub type arachne_operation =
    Option<unsafe extern "C" fn(value: *mut c_void, argument: *mut c_void) -> *mut c_void>;

type Started = std::result::Result<Delegate<Value>, Error>;

/// Creates a delegate by calling `start` inside the runtime. Its argument turns each of C's
/// pointers into a [`Value`].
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

/// Takes a new reference to `delegate`. A sender needs one of its own, because its operation may
/// run, and lead to the delegate's destruction, before the send has returned.
///
/// # Safety
/// F4.
unsafe fn share(delegate: *const arachne_delegate) -> Result<Arc<arachne_delegate>> {
    // SAFETY: F4; `delegate` came from `create`, and C or a running operation holds a reference.
    let shared = || unsafe {
        Arc::increment_strong_count(delegate);
        Arc::from_raw(delegate)
    };
    (!delegate.is_null()).then(shared).required("the delegate")
}

/// Creates a delegate that serves `value` from a core of its own. Errors: EAGAIN if no core can be
/// had.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_dedicated(value: *mut c_void) -> *mut arachne_delegate {
    create(|wrap| Ok(Delegate::dedicated(wrap(value))))
}

/// Creates a delegate that serves `value` from a core which runs other threads too. `core` is an
/// index among the open cores, from 0, and wraps around if there are fewer. Calls from that core
/// cost about as much as a lock.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_designated(
    core: usize,
    value: *mut c_void,
) -> *mut arachne_delegate {
    create(|wrap| Ok(Delegate::designated(core, wrap(value))))
}

/// Creates a delegate with a shard for each core that the program may hold. Before it returns, it
/// calls `make` for each shard's value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_flat(
    make: Option<unsafe extern "C" fn(shard: usize, argument: *mut c_void) -> *mut c_void>,
    argument: *mut c_void,
) -> *mut arachne_delegate {
    create(|wrap| {
        let make = to_maker(make, argument)?;
        Ok(Delegate::flat(|shard| wrap(make(shard))))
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
        let make = to_maker(make, argument)?;
        Ok(Delegate::elastic(shards, |shard| wrap(make(shard))))
    })
}

fn to_maker(
    make: Option<unsafe extern "C" fn(usize, *mut c_void) -> *mut c_void>,
    argument: *mut c_void,
) -> Result<impl Fn(usize) -> *mut c_void> {
    let make = make.required("the function that makes the shards")?;
    // SAFETY: F1.
    Ok(move |shard| sanitizers::serve(order(), || unsafe { make(shard, argument) }))
}

/// Returns the number of shards, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_delegate_shards(delegate: Option<&arachne_delegate>) -> usize {
    delegate.map_or(0, |delegate| delegate.values.shards().len())
}

/// Waits until every submitted operation has run, including any that those submit, and frees the
/// delegate. The values then belong to the caller again, and a dedicated core has been given back.
/// NULL is allowed.
///
/// Every arachne_delegate_call() on it must have returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_destroy(delegate: *mut arachne_delegate) {
    no_result(|| {
        // SAFETY: F1.
        let Some(closing) = (unsafe { delegate.as_ref() }) else { return };
        // Flush every shard first. An operation from `arachne_delegate_call` holds no reference,
        // and may still submit others.
        arachne::shield(|| closing.values.shards().for_each(|shard| shard.call(|_| ())));
        let closed = closing.closed.clone();
        // SAFETY: F4; `delegate` came from `create`, and this call consumes C's reference.
        drop(unsafe { Arc::from_raw(delegate) });
        let _ = arachne::shield(|| closed.recv());
        sanitizers::acquire(order());
    });
}

fn to_closure(
    operation: arachne_operation,
    argument: *mut c_void,
) -> Result<impl FnOnce(&mut Value) -> Opaque + Send + use<>> {
    let (operation, argument) = (operation.required("the operation")?, Opaque(argument));
    sanitizers::release(order());
    Ok(move |value: &mut Value| {
        // SAFETY: F1.
        Opaque(sanitizers::serve(order(), || unsafe {
            operation(value.pointer.get(), argument.get())
        }))
    })
}

/// Makes `operation` hold a reference to the delegate, so that it can submit further operations
/// even while the delegate is being destroyed.
fn keeping_open<F: FnOnce(&mut Value) -> Opaque + Send>(
    delegate: &Arc<arachne_delegate>,
    operation: F,
) -> impl FnOnce(&mut Value) -> Opaque + Send + use<F> {
    let delegate = Arc::clone(delegate);
    move |value| (operation(value), drop(delegate)).0
}

/// Runs `operation(value, argument)` on shard number `key` modulo the number of shards, and blocks
/// this thread until it has finished. Its return value is stored in `*result`, unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_delegate_call(
    delegate: Option<&arachne_delegate>,
    key: usize,
    operation: arachne_operation,
    argument: *mut c_void,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    status(|| {
        let value = delegate
            .required("the delegate")?
            .values
            .shard(key)
            .call(to_closure(operation, argument)?);
        sanitizers::acquire(order());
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
        let mut operation = pending.required("the pending operation")?.0;
        let value = to_the_end(|| arachne::wait(operation.as_mut()));
        sanitizers::acquire(order());
        result.map(|result| result.write(value.get()));
        Ok(())
    })
}
