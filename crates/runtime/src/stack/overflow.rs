//! Reports a fault in a fiber's guard pages as a stack overflow, and aborts. Any other fault is
//! passed to the `SIGSEGV` handler that was installed before this one.

use std::io::{self, Write};
use std::ptr;
use std::sync::{Arc, OnceLock};

use libc::{SA_ONSTACK, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGSEGV, c_int, c_void, siginfo_t};

use super::StackSize;
use super::fiber::{self, Header};
use super::slab::{Stack, StackPool};
use crate::sys::signal::{action_of, call_handler, set_action};

static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();
/// Writes where the running thread was spawned. It neither locks nor allocates.
static DESCRIBE_ORIGIN: OnceLock<fn(&mut dyn Write)> = OnceLock::new();

/// While this lives, stack overflows on the kernel thread that created it are reported.
pub(crate) struct OverflowWatch {
    /// The alternate stack for the handler, which cannot run on the stack that overflowed. std
    /// provides one only if the program's `main` is Rust's.
    _signal_stack: Stack,
    previous: libc::stack_t,
}

impl OverflowWatch {
    /// Call it before any watch starts. Only the first call has an effect.
    pub(crate) fn install_handler(describe_origin: fn(&mut dyn Write)) {
        DESCRIBE_ORIGIN.get_or_init(|| {
            let previous = *PREVIOUS.get_or_init(|| action_of(SIGSEGV));
            let (sa_sigaction, sa_flags) =
                (on_fault as *const () as usize, SA_SIGINFO | SA_ONSTACK);
            set_action(SIGSEGV, &libc::sigaction { sa_sigaction, sa_flags, ..previous });
            describe_origin
        });
    }

    pub(crate) fn start(pool: &Arc<StackPool>) -> io::Result<OverflowWatch> {
        OverflowWatch::prepare(pool)?()
    }

    /// Takes the memory for a watch, and returns what starts it on another thread.
    pub(crate) fn prepare(
        pool: &Arc<StackPool>,
    ) -> io::Result<impl FnOnce() -> io::Result<OverflowWatch> + use<>> {
        let stack = pool.take(StackSize::SIGNAL)?;
        Ok(move || OverflowWatch::on(stack))
    }

    pub(super) fn on(stack: Stack) -> io::Result<OverflowWatch> {
        let ss_sp = ptr::with_exposed_provenance_mut(stack.usable().start);
        let ours = libc::stack_t { ss_sp, ss_flags: 0, ss_size: stack.usable().len() };
        let mut previous = ours;
        // SAFETY: S1; the kernel stops using the stack in `drop`, before it is freed.
        match unsafe { libc::sigaltstack(&ours, &mut previous) } {
            0 => Ok(OverflowWatch { _signal_stack: stack, previous }),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for OverflowWatch {
    fn drop(&mut self) {
        // SAFETY: K1; this restores the thread's previous signal stack, whose owner frees it only
        // as the thread ends.
        unsafe { libc::sigaltstack(&self.previous, ptr::null_mut()) };
    }
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and by S4 the running fiber's header is alive.
    let (address, header) = unsafe { ((*info).si_addr().addr(), fiber::running().as_ref()) };
    if let Some(header) = header.filter(|header| header.guard.contains(&address)) {
        report(header);
        std::process::abort();
    }
    let Some(previous) = PREVIOUS.get() else { std::process::abort() };
    // SAFETY: K3.
    unsafe {
        match previous.sa_sigaction {
            SIG_DFL | SIG_IGN => {
                libc::signal(signal, SIG_DFL);
                libc::raise(signal);
            }
            handler => {
                call_handler(handler, previous.sa_flags & SA_SIGINFO != 0, signal, info, context)
            }
        }
    }
}

/// Prints the overflow message without locking or allocating, because the thread may have
/// overflowed while it held a lock or was inside the allocator.
fn report(header: &Header) {
    let mut message = io::Cursor::new([0; 1024]);
    let _ = write!(
        message,
        "\narachne: thread '{:.80}' overflowed its {} KiB stack; raise stack_size on \
         arachne::Builder or Runtime::builder(), or in C, --stackSize",
        header.name.as_deref().map_or("<unnamed>", String::as_str),
        header.size.bytes() >> 10,
    );
    if let Some(describe_origin) = DESCRIBE_ORIGIN.get() {
        describe_origin(&mut message);
    }
    let _ = writeln!(message);
    let written = message.position() as usize;
    // SAFETY: K1.
    unsafe { libc::write(libc::STDERR_FILENO, message.get_ref().as_ptr().cast(), written) };
}
