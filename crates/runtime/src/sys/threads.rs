//! Starting kernel threads that inherit nothing from the thread that happens to start them.
//!
//! A runtime starts threads on demand, from a pinned worker or from any thread of the program. Each
//! gets the runtime's CPUs, signal mask and credentials instead of its creator's.

use std::cell::Cell;
use std::ffi::c_void;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::{io, ptr, thread};

use arachne_arbiter::internal::Quota;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use rustc_hash::FxHashSet;

use super::affinity::{CpuMask, Tid};
use super::atomics::lock;
use super::carrier::Carrier;
use super::memory::Mapping;
use super::{hooks, pin_mark};

const NO_THREAD: i32 = 0;

thread_local!(static HAS_OWN_CREDENTIALS: Cell<bool> = const { Cell::new(false) });

/// Whether the caller may have changed its credentials or namespaces. It is never inlined, since the caller may
/// be a movable thread.
#[inline(never)]
pub(crate) fn has_own_credentials() -> bool {
    HAS_OWN_CREDENTIALS.get()
}

pub(crate) fn note_own_credentials() {
    HAS_OWN_CREDENTIALS.set(true);
}

pub(crate) struct ThreadFactory {
    /// The CPUs that the runtime may use.
    cpus: Mutex<CpuMask>,
    /// A thread that is never pinned, whose affinity new threads copy. An operator changes it along
    /// with the rest of the process, and an arbiter that isolates or boosts keeps it off the granted cores.
    reference_thread: AtomicI32,
    /// The living threads that were started on only some of `cpus`.
    narrowed: Arc<Mutex<FxHashSet<Tid>>>,
    signal_mask: SigSet,
    on_start: OnceLock<Arc<dyn Fn() + Send + Sync>>,
    /// Starts threads for callers that have credentials of their own.
    proxy: Mutex<Option<Carrier>>,
}

impl ThreadFactory {
    /// Its threads get these CPUs, and the caller's signal mask.
    pub(crate) fn new(cpus: CpuMask) -> ThreadFactory {
        ThreadFactory {
            cpus: Mutex::new(cpus),
            reference_thread: AtomicI32::new(NO_THREAD),
            narrowed: Arc::default(),
            signal_mask: pin_mark::without(SigSet::thread_get_mask().expect("the call is valid")),
            on_start: OnceLock::new(),
            proxy: Mutex::new(None),
        }
    }

    /// Has each thread call `hook` first. Only the first hook counts.
    #[cfg(feature = "tokio")]
    pub(crate) fn on_start(&self, hook: impl Fn() + Send + Sync + 'static) {
        self.on_start.get_or_init(|| Arc::new(hook));
    }

    /// Gives the runtime's CPUs and signal mask to a thread that this has not started.
    pub(crate) fn adopt_caller(&self) {
        let _ = self.signal_mask.thread_set_mask();
        let _ = self.current_cpus().apply_to(Tid::current());
    }

    /// What each thread must run first.
    pub(crate) fn start_hooks(&self) -> Box<dyn FnOnce() + Send> {
        let on_start = self.on_start.get().cloned();
        Box::new(move || {
            hooks::on_kernel_thread();
            if let Some(hook) = on_start {
                hook();
            }
        })
    }

    pub(crate) fn signal_mask(&self) -> SigSet {
        self.signal_mask
    }

    /// Where a new thread may run.
    pub(crate) fn current_cpus(&self) -> CpuMask {
        self.reference_cpus().unwrap_or_else(|| self.cpus())
    }

    pub(crate) fn cpus(&self) -> CpuMask {
        *lock(&self.cpus)
    }

    pub(crate) fn set_cpus(&self, cpus: CpuMask) {
        *lock(&self.cpus) = cpus;
    }

    /// Runs `body` with the caller as the reference thread.
    pub(crate) fn serve_as_reference(&self, body: impl FnOnce()) {
        self.reference_thread.store(Tid::current().0, Relaxed);
        body();
        self.reference_thread.store(NO_THREAD, Relaxed);
    }

    fn reference_thread(&self) -> Option<Tid> {
        Some(self.reference_thread.load(Relaxed)).filter(|&tid| tid != NO_THREAD).map(Tid)
    }

    /// The reference thread's affinity now. It is async-signal-safe.
    pub(crate) fn reference_cpus(&self) -> Option<CpuMask> {
        CpuMask::of_thread(self.reference_thread()?).ok()
    }

    /// Has later threads get the caller's present credentials, even from a caller that then
    /// [has its own](note_own_credentials). Only the first call has an effect.
    pub(crate) fn keep_credentials(&self) -> io::Result<()> {
        let mut proxy = lock(&self.proxy);
        if proxy.is_none() {
            let (carrier, serve) = Carrier::new();
            self.spawn_from_caller(thread::Builder::new().name("arachne-proxy".to_owned()), serve)?;
            *proxy = Some(carrier);
        }
        Ok(())
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        builder: thread::Builder,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<thread::JoinHandle<T>> {
        if has_own_credentials()
            && let Some(proxy) = &mut *lock(&self.proxy)
        {
            // SAFETY: K6; the closure could be sent to any thread, and its only panic would be std's, over a name.
            return unsafe { proxy.run(|| self.spawn_from_caller(builder, main)) };
        }
        self.spawn_from_caller(builder, main)
    }

    /// As [`spawn`](Self::spawn), but the thread has the caller's credentials and namespaces.
    pub(crate) fn spawn_from_caller<T: Send + 'static>(
        &self,
        builder: thread::Builder,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<thread::JoinHandle<T>> {
        check_address_space()?;
        // The parent sets the child's CPUs, because the child starts on the parent's busy CPU and
        // might wait long before it could set its own. The child waits for that, so that it cannot
        // exit before the call that names it.
        let (placed, wait_until_placed) = mpsc::sync_channel(1);
        let (signal_mask, start_hooks) = (self.signal_mask, self.start_hooks());
        // Until it has its own mask, the child must not take a signal that is meant for others.
        let callers_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let spawned = builder.spawn(move || {
            start_hooks();
            let _ = signal_mask.thread_set_mask();
            let _listing = wait_until_placed.recv().map(Listing::of_caller);
            main()
        });
        let inherited = CpuMask::of_thread(Tid::current());
        callers_mask.thread_set_mask()?;
        let (handle, cpus) = (spawned?, self.current_cpus());
        if inherited.is_ok_and(|inherited| inherited != cpus) {
            cpus.apply_to_pthread(handle.as_pthread_t() as _);
        }
        if cpus != self.cpus() {
            let _ = placed.send(Arc::clone(&self.narrowed));
        }
        Ok(handle)
    }

    /// Gives all the runtime's CPUs to the threads that were started while an arbiter had granted some.
    pub(crate) fn widen_threads(&self) {
        let cpus = self.cpus();
        lock(&self.narrowed).iter().for_each(|&thread| _ = cpus.apply_to(thread));
    }

    /// For a thread that nobody will join, which would otherwise keep its stack once it had ended.
    pub(crate) fn spawn_detached(
        &self,
        builder: thread::Builder,
        main: impl FnOnce() + Send + 'static,
    ) -> io::Result<Detached> {
        let alive = Arc::new(());
        let detached = Detached(Arc::downgrade(&alive));
        self.spawn(builder, move || (main(), drop(alive))).map(|_| detached)
    }
}

/// Keeps a thread in a set for as long as it lives.
struct Listing(Arc<Mutex<FxHashSet<Tid>>>, Tid);

impl Listing {
    fn of_caller(set: Arc<Mutex<FxHashSet<Tid>>>) -> Listing {
        lock(&set).insert(Tid::current());
        Listing(set, Tid::current())
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        // In a forked child, the lock's holder may not exist.
        if self.1 == Tid::current() {
            lock(&self.0).remove(&self.1);
        }
    }
}

pub(crate) struct Detached(Weak<()>);

impl Detached {
    pub(crate) fn is_finished(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// The most kernel threads that this process could have, if it had its user and its cgroup to itself.
pub(crate) fn process_limit() -> usize {
    let of_user = getrlimit(Resource::RLIMIT_NPROC).map_or(usize::MAX, |(soft, _)| soft as usize);
    Quota::most_threads().unwrap_or(usize::MAX).min(of_user)
}

/// std aborts the process if a new thread gets its stack, and then no signal stack can be mapped.
/// This fails if that may happen, whether the stack is a new one or one that libc has kept.
fn check_address_space() -> io::Result<()> {
    const STD_STACK: usize = 2 << 20;
    const SPARE: usize = 256 << 10;
    let _stack = Mapping::for_stacks(STD_STACK);
    Mapping::for_stacks(SPARE).map(drop)
}

/// Has `last` called when the calling thread exits, after the destructors of its thread-locals.
/// Every caller must pass the same function.
pub(crate) fn call_after_thread_locals(last: extern "C" fn(*mut c_void)) {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let create = || {
        let mut key = 0;
        // SAFETY: K1.
        (unsafe { libc::pthread_key_create(&mut key, Some(last)) } == 0).then_some(key)
    };
    if let Some(key) = *KEY.get_or_init(create) {
        // SAFETY: K1; the value only has to differ from null, and is never read.
        unsafe { libc::pthread_setspecific(key, ptr::dangling()) };
    }
}

/// Whether any child process that the calling thread started has yet to be reaped.
pub(crate) fn has_children() -> bool {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    waitid(Id::All, flags | WaitPidFlag::__WNOTHREAD) != Err(Errno::ECHILD)
}

/// Blocks until one such child has ended, which may be at once. It is not reaped.
pub(crate) fn await_a_child() {
    let _ = waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::__WNOTHREAD);
}
