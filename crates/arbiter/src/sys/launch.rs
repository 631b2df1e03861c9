//! Starting a helper and then becoming another program, in a way that the program cannot observe.

use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, execvp};

/// Rust's start-up ignores `SIGPIPE`, and opens any standard stream that is closed. So these are read earlier.
static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

// SAFETY: A1; the C library calls each pointer in this section once, before `main`.
#[unsafe(link_section = ".init_array")]
#[used]
static READ_FIRST_STATE: extern "C" fn() = {
    extern "C" fn read() {
        // SAFETY: A1; zeroes are a valid `sigaction`.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            IGNORED_SIGPIPE.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
            (0..)
                .zip(&WAS_CLOSED)
                .for_each(|(fd, it)| it.store(libc::fcntl(fd, libc::F_GETFD) < 0, Relaxed));
        }
    }
    read
};

/// Becomes the program that `words` name, in the state in which this process began. It returns only if that fails.
pub(crate) fn execute(words: &[OsString]) -> io::Error {
    let word = |it: &OsString| CString::new(it.as_bytes()).expect("it came from a command line");
    let words = Vec::from_iter(words.iter().map(word));
    // SAFETY: A1; no handler is installed, and std's streams allow for being closed.
    unsafe {
        if !IGNORED_SIGPIPE.load(Relaxed) {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        }
        (0..)
            .zip(&WAS_CLOSED)
            .filter(|(_, it)| it.load(Relaxed))
            .for_each(|(fd, _)| _ = libc::close(fd));
    }
    let Err(error) = execvp(&words[0], &words);
    error.into()
}

/// Runs `helper` in a process that has a session of its own, blocks every signal, and that no ordinary wait of the caller's finds.
///
/// # Panics
/// If the caller has more than one thread.
pub(crate) fn detach(helper: impl FnOnce()) -> io::Result<()> {
    assert_eq!(
        std::fs::read_dir("/proc/self/task")?.count(),
        1,
        "a helper is forked from one thread"
    );
    // An orphan would come back to such a process, as an ordinary child.
    let adopts_orphans = std::process::id() == 1 || prctl::get_child_subreaper()?;
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: A3; there is one thread.
    let child = unsafe { super::fork_unseen() };
    if let Ok(0) = child {
        // SAFETY: A3, as above.
        unsafe {
            libc::setsid();
            let grandchild = if adopts_orphans { 0 } else { libc::fork() };
            if grandchild == 0 {
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(helper));
            }
            libc::_exit((grandchild < 0).into());
        }
    }
    mask.thread_set_mask()?;
    let child = Pid::from_raw(child?);
    match adopts_orphans
        || waitpid(child, Some(WaitPidFlag::__WCLONE))? == WaitStatus::Exited(child, 0)
    {
        true => Ok(()),
        false => Err(io::Error::from_raw_os_error(libc::EAGAIN)),
    }
}
