//! Thread-specific values, like those of `pthread_key_create`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Mutex;

use crate::boundary::{Errno, Opaque, Required, error_number, invalid, lock, or_else};

/// The key of a thread-specific value, as pthread_key_t is.
pub type arachne_key_t = u32;

type Destructor = Option<unsafe extern "C" fn(*mut c_void)>;

/// As `PTHREAD_DESTRUCTOR_ITERATIONS`.
const DESTRUCTOR_ROUNDS: usize = 4;

/// The keys in use. No number is reused, so values left under a deleted key never show up under a
/// new one.
struct Keys {
    last: arachne_key_t,
    live: BTreeMap<arachne_key_t, Destructor>,
}

static KEYS: Mutex<Keys> = Mutex::new(Keys { last: 0, live: BTreeMap::new() });

#[derive(Default)]
struct Values(RefCell<Vec<(arachne_key_t, Opaque)>>);

arachne::local!(static VALUES: Values = Values::default());

impl Values {
    fn destroy(&self) {
        for _ in 0..DESTRUCTOR_ROUNDS {
            let count = self.0.borrow().len();
            for at in 0..count {
                let taken = |(key, value): &mut (_, Opaque)| {
                    (*key, std::mem::replace(&mut value.0, ptr::null_mut()))
                };
                let (key, value) = taken(&mut self.0.borrow_mut()[at]);
                let destructor = (!value.is_null()).then(|| lock(&KEYS).live.get(&key).copied());
                if let Some(Some(Some(destructor))) = destructor {
                    // SAFETY: F1.
                    unsafe { destructor(value) };
                }
            }
        }
        self.0.take();
    }
}

/// A plain pthread never calls [`run_destructors`], so its destructors run here, as it exits.
impl Drop for Values {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// Runs the calling thread's key destructors. An Arachne thread calls this before its locals are
/// dropped, so that a destructor can still read the thread's other keys.
#[inline(always)]
pub(super) fn run_destructors() {
    if arachne::internal::may_have_locals() {
        arachne::shield(|| VALUES.with(Values::destroy));
    }
}

/// As pthread_key_create. The destructor, which may be NULL, runs before the thread's joiners
/// return, and may block. Each Arachne thread has its own value for a key, whereas threads on one
/// core share their __thread variables and pthread keys.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_key_create(
    key: Option<&mut MaybeUninit<arachne_key_t>>,
    destructor: Option<unsafe extern "C" fn(*mut c_void)>,
) -> c_int {
    error_number(|| {
        let (key, mut keys) = (key.required("the place for the new key")?, lock(&KEYS));
        keys.last = keys.last.checked_add(1).ok_or(Errno(libc::EAGAIN))?;
        let key = *key.write(keys.last);
        keys.live.insert(key, destructor);
        Ok(())
    })
}

/// As pthread_key_delete.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_key_delete(key: arachne_key_t) -> c_int {
    error_number(|| lock(&KEYS).live.remove(&key).map(drop).ok_or_else(|| unknown(key)))
}

/// As pthread_getspecific.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_getspecific(key: arachne_key_t) -> *mut c_void {
    let find = |values: &Values| {
        values.0.borrow().iter().find(|(it, _)| *it == key).map(|(_, value)| value.0)
    };
    or_else(None, || Ok(VALUES.with(find))).unwrap_or(ptr::null_mut())
}

/// As pthread_setspecific.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_setspecific(key: arachne_key_t, value: *const c_void) -> c_int {
    let (value, is_live) = (Opaque(value.cast_mut()), || lock(&KEYS).live.contains_key(&key));
    error_number(|| {
        VALUES.with(|values| {
            let mut values = values.0.borrow_mut();
            match values.iter_mut().find(|(it, _)| *it == key) {
                Some((_, old)) => *old = value,
                None if is_live() => values.push((key, value)),
                None => return Err(unknown(key)),
            }
            Ok(())
        })
    })
}

fn unknown(key: arachne_key_t) -> Errno {
    invalid(format_args!("key {key} has been deleted, or was never created"))
}

pub(crate) fn lock_for_fork() -> impl Sized {
    lock(&KEYS)
}
