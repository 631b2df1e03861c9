//! Donors with no kernel thread, which do not count against the limit on processes.
//!
//! Such a donor's kernel thread makes the raw `exit` call, so glibc frees nothing, and keeps the pthread
//! in its list. To retire the donor, a new kernel thread carries on from that call. glibc then runs the
//! destructors as usual.
//!
//! The kernel will reuse the donor's id, by which recursive mutexes and rwlocks know their owners. So the
//! donor takes one that no kernel thread can have (T6). All this leans on how glibc behaves, so it is tried
//! once before it is used.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use super::{Donor, Job, LEAVING, LENDING, OWN_STACK, RELEASED, Role, Shared, THREADLESS, setxid};
use crate::sys::affinity::Tid;
use crate::sys::arch::{self, thread_pointer};
use crate::sys::hooks;
use crate::sys::memory::Mapping;
use crate::sys::thread_word::ThreadWord;

/// The kernel's ids are below the first, and a mutex has room for those below the second.
const FAKE_IDS: std::ops::Range<usize> = 1 << 22..1 << 30;
/// Every glibc's `struct pthread` is larger than this, and has its id in this much.
const SEARCHED_BYTES: usize = 1024;
const TRIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// The flags with which glibc starts a thread, but for those about its id.
pub(super) const NEW_THREAD: c_int = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SETTLS;

unsafe extern "C" {
    /// ThreadSanitizer takes a call of `clone` by its usual name for a fork.
    #[cfg_attr(target_env = "gnu", link_name = "__clone")]
    pub(super) fn clone(
        entry: unsafe extern "C" fn(*mut c_void) -> c_int,
        stack: *mut c_void,
        flags: c_int,
        argument: *mut c_void,
        ...
    ) -> c_int;
}

static PLAN: OnceLock<Option<Plan>> = OnceLock::new();

/// Where two fields lie in glibc's `struct pthread`.
pub(crate) struct Plan {
    id: usize,
    /// What the kernel clears when the thread exits, and `pthread_join` waits for.
    exit_word: usize,
}

/// `Ok(None)` if donors must all stay live. An error means that the kernel refused a thread for the trial.
///
/// # Safety
/// Lending has no [obstacle](super::Support::obstacle), and the caller has every signal blocked.
pub(crate) unsafe fn plan() -> io::Result<Option<&'static Plan>> {
    if let Some(plan) = PLAN.get() {
        return Ok(plan.as_ref());
    }
    // A sanitizer knows each pthread by its kernel thread, and would confuse two that had had one id.
    let found = if hooks::installed().is_some() { None } else { Plan::find()? };
    let works = match &found {
        // SAFETY: by the caller's promise.
        Some(plan) => unsafe { Box::leak(Box::new(Plan { ..*plan })).passes_trial() }?,
        None => false,
    };
    Ok(PLAN.get_or_init(|| found.filter(|_| works)).as_ref())
}

impl Plan {
    /// Another word may hold the same number as one thread's id, but hardly as two threads' ids.
    fn find() -> io::Result<Option<Plan>> {
        let holds_id = |&offset: &usize| own_field(offset).load(Relaxed) == Tid::current().0;
        let search = move || (0..SEARCHED_BYTES).step_by(4).filter(holds_id).collect::<Vec<_>>();
        let elsewhere = thread::Builder::new().spawn(search)?.join().unwrap_or_default();
        let Some(id) = elsewhere.into_iter().find(holds_id) else { return Ok(None) };
        let mut address = own_field(id).as_ptr();
        // SAFETY: K1. A kernel that does not say leaves the id's address, which the trial then checks.
        unsafe { libc::prctl(libc::PR_GET_TID_ADDRESS, &raw mut address) };
        let exit_word = address.addr().wrapping_sub(own_field(0).as_ptr().addr());
        Ok((exit_word < 2 * SEARCHED_BYTES).then_some(Plan { id, exit_word }))
    }

    /// Takes one donor through its whole life.
    ///
    /// # Safety
    /// As for [`plan`].
    unsafe fn passes_trial(&'static self) -> io::Result<bool> {
        struct SetOnDrop(Arc<AtomicBool>);
        impl Drop for SetOnDrop {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        thread_local!(static AT_EXIT: OnceLock<SetOnDrop> = const { OnceLock::new() });

        let stack = Mapping::for_stacks(super::support().headroom + OWN_STACK)?;
        let has_exited = Arc::new(AtomicBool::new(false));
        let at_exit = SetOnDrop(Arc::clone(&has_exited));
        let prepare = Box::new(|| _ = AT_EXIT.with(|it| it.set(at_exit)));
        // SAFETY: by the caller's promise. The stack is leaked unless the donor is joined, and the borrower
        // is one call that has returned before the release.
        unsafe {
            let role = Role::Threadless(self);
            let mut donor = Donor::start(stack.addresses(), Job { prepare, role })?;
            let stack = mem::ManuallyDrop::new(stack);
            self.end_threads([&donor]);
            let owner = donor.lend(owner_of_new_mutex);
            let has_lent = FAKE_IDS.contains(&owner) && !has_exited.load(SeqCst);
            // The kernel may still be counting the thread that has just ended against the limit.
            let mut tries = 0..100;
            while let Err(error) = self.revive(&mut donor) {
                tries.next().ok_or(error)?;
                thread::sleep(Duration::from_millis(1));
            }
            if donor.join(TRIAL_TIMEOUT).is_err() {
                return Ok(false);
            }
            drop(mem::ManuallyDrop::into_inner(stack));
            Ok(has_lent && has_exited.load(SeqCst))
        }
    }

    /// Waits for `donors`, which were started with this plan, and ends their kernel threads.
    pub(crate) fn end_threads<'a>(&self, donors: impl IntoIterator<Item = &'a Donor> + Clone) {
        for donor in donors.clone() {
            donor.await_stack_top();
        }
        setxid::await_call_in_progress();
        for donor in donors.clone() {
            super::set_and_wake(&donor.shared().state, LEAVING);
        }
        for donor in donors {
            super::sleep_while(&donor.shared().state, LEAVING);
            donor.shared().tid.store(0, Relaxed);
        }
    }

    /// The donor's own part. It returns on another kernel thread, once the donor has been released.
    pub(super) fn lend_without_thread(&self, shared: &Shared) {
        // Donors' stacks are 256 KiB or more, so no two addresses give the same id.
        let fake = FAKE_IDS.start + (thread_pointer() >> 18) % FAKE_IDS.len();
        own_field(self.id).store(fake as i32, SeqCst);
        super::set_and_wake(&shared.state, LENDING);
        super::sleep_while(&shared.state, LENDING);
        setxid::set_blocked(true);
        // SAFETY: K1; the record outlives the kernel thread, since `end_threads` waits for this word.
        // K5: `revive` resumes this call once, and no borrower touches the stack above `frames`.
        unsafe {
            arch::system_call(libc::SYS_set_robust_list, [0, 3 * size_of::<usize>()]);
            arch::system_call(libc::SYS_set_tid_address, [shared.state.as_ptr().addr()]);
            arch::exit_resumably(shared.frames.as_ptr());
        }
        ThreadWord::clear_all();
        setxid::set_blocked(false);
    }

    /// # Safety
    /// As for [`Donor::release`], and the donor is threadless.
    unsafe fn revive(&self, donor: &mut Donor) -> io::Result<()> {
        let (shared, pthread) = (donor.shared(), donor.pthread);
        let frames = ptr::with_exposed_provenance_mut::<c_void>(shared.frames.load(Relaxed));
        let flags = NEW_THREAD | libc::CLONE_PARENT_SETTID | libc::CLONE_CHILD_CLEARTID;
        let [id, exit_word] = [self.id, self.exit_word].map(|offset| pthread as usize + offset);
        // The new thread inherits this, and so takes no signal while its words still say that it is lent.
        setxid::set_blocked(true);
        // SAFETY: K1, T2 and T6, by the caller's promise. The stack below `frames` is unused.
        let tid = unsafe {
            let (stack, pointer) = (frames.map_addr(|it| it & !15), shared.pointer.load(Relaxed));
            clone(arch::resume_after_exit, stack, flags, frames, id, pointer, exit_word)
        };
        let outcome = if tid < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
        setxid::set_blocked(false);
        shared.state.store(if tid < 0 { THREADLESS } else { RELEASED }, Relaxed);
        outcome
    }
}

/// # Safety
/// As for [`Donor::release`], and the donor is threadless.
pub(super) unsafe fn revive(donor: &mut Donor) -> io::Result<()> {
    let plan = PLAN.get().and_then(Option::as_ref).expect("a threadless donor had a plan");
    // SAFETY: by the caller's promise.
    unsafe { plan.revive(donor) }
}

/// A word of the caller's `struct pthread`. It is never inlined, since `pthread_self` is declared constant.
#[inline(never)]
fn own_field(offset: usize) -> &'static AtomicI32 {
    debug_assert!(offset < SEARCHED_BYTES && offset.is_multiple_of(4));
    // SAFETY: K1; glibc's `pthread_t` is the address of that struct, and `offset` is inside it. It outlives
    // the calling thread, and no caller passes the reference to another.
    unsafe {
        AtomicI32::from_ptr(ptr::with_exposed_provenance_mut(
            libc::pthread_self() as usize + offset,
        ))
    }
}

/// The id that glibc records when the caller locks a mutex. It is never inlined, for T3.
#[inline(never)]
fn owner_of_new_mutex() -> usize {
    let mut mutex = libc::PTHREAD_MUTEX_INITIALIZER;
    // SAFETY: K1. glibc's header gives a mutex's first three fields: its state, its count and its owner.
    unsafe {
        libc::pthread_mutex_lock(&raw mut mutex);
        let owner = (&raw const mutex).cast::<c_int>().add(2).read();
        libc::pthread_mutex_unlock(&raw mut mutex);
        owner as usize
    }
}
