//! Starts the wrapped program, and stands in for it: signals go on to it, and its end is the wrapper's.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, ExitStatus};
use std::thread;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{close, dup2_stdin, dup2_stdout};

use crate::sys;

/// Every signal, blocked so that it can be read instead.
pub(super) struct Signals {
    arrivals: SignalFd,
    first_mask: SigSet,
}

impl Signals {
    pub(super) fn block() -> io::Result<Signals> {
        let first_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Signals {
            arrivals: SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?,
            first_mask,
        })
    }

    /// Passes them on until the program has ended. Only this reaps it, so its id cannot be stale.
    fn forward_to(&self, program: i32) -> ExitStatus {
        loop {
            let Ok(Some(arrival)) = self.arrivals.read_signal() else { continue };
            let signal = arrival.ssi_signo as i32;
            // A terminal signals the whole process group, but tells only a session's leader of a hang-up.
            let has_reached_program = arrival.ssi_code == libc::SI_KERNEL && signal != libc::SIGHUP;
            let is_own = arrival.ssi_pid == process::id();
            if signal != libc::SIGCHLD && !has_reached_program && !is_own {
                sys::send_signal(program, signal);
            }
            for (_, status) in std::iter::from_fn(sys::reap).filter(|&(pid, _)| pid == program) {
                match ExitStatus::from_raw(status).stopped_signal() {
                    None => return ExitStatus::from_raw(status),
                    // Whoever sent this will continue the program, and not the wrapper.
                    Some(libc::SIGSTOP) => {}
                    // A shell waits for the wrapper to stop.
                    Some(_) => sys::send_signal(process::id() as i32, libc::SIGSTOP),
                }
            }
        }
    }
}

/// The descriptors that the wrapper began with, other than the standard streams.
pub(super) struct Inherited(Vec<RawFd>);

impl Inherited {
    /// Call it before anything is opened.
    pub(super) fn list() -> Inherited {
        let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let mut files: Vec<RawFd> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        // One of them was the listing's own.
        files.retain(|&file| file > 2 && fs::read_link(format!("/proc/self/fd/{file}")).is_ok());
        Inherited(files)
    }

    /// The other end of a pipe must see it close when the program closes it. Standard error stays, for warnings.
    fn close(self) {
        self.0.into_iter().for_each(|file| _ = close(file));
        if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
            let _ = (dup2_stdin(&null), dup2_stdout(&null));
        }
    }
}

pub(super) struct Child {
    pid: i32,
    waiter: thread::JoinHandle<ExitStatus>,
}

impl Child {
    /// If the command cannot be run, this exits as a shell would.
    pub(super) fn start(
        words: &[OsString],
        (signals, inherited): (Signals, Inherited),
        on_end: impl FnOnce() + Send + 'static,
    ) -> io::Result<Child> {
        // Orphans then stay among the wrapper's descendants.
        prctl::set_child_subreaper(true)?;
        // If it were ignored, the kernel would discard the program's status.
        sys::restore_default_action(libc::SIGCHLD);
        let mut command = Command::new(&words[0]);
        sys::start_with_signals(command.args(&words[1..]), signals.first_mask);
        let pid = command.spawn().map(|child| child.id() as i32).unwrap_or_else(|error| {
            warn(format_args!("cannot run {:?}: {error}", words[0]));
            process::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        });
        inherited.close();
        let waiter = thread::Builder::new().spawn(move || (signals.forward_to(pid), on_end()).0)?;
        Ok(Child { pid, waiter })
    }

    pub(super) fn pid(&self) -> i32 {
        self.pid
    }

    /// Waits for the program, and ends with its exit code, or by the signal that ended it.
    pub(super) fn exit_alike(self) -> ! {
        let status = self.waiter.join().expect("it does not panic");
        let Some(signal) = status.signal() else { process::exit(status.code().unwrap_or(1)) };
        // The program's core file must not be overwritten.
        let _ = prctl::set_dumpable(false);
        sys::restore_default_action(signal);
        sys::send_signal(process::id() as i32, signal);
        let _ = SigSet::empty().thread_set_mask();
        // The first process of a PID namespace cannot signal itself.
        process::exit(128 + signal)
    }
}

/// Unlike `eprintln`, it does not panic if the stream is closed.
pub(super) fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "arachne-arbiter: {message}");
}
