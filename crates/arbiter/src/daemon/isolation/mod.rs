//! Keeps other processes and threads off the granted cores.
//!
//! ```text
//!  root ─┬─ arachne.slice     clients; its cpuset stays whole
//!        ├─ arachne.shared    the processes that were in the root itself   ┐ narrowed to the
//!        └─ every other group                                              ┘ shared CPUs
//! ```
//!
//! A client's threads that are not enrolled are kept off by their affinity masks. Each change is
//! written to the journal before it is made. Cgroup writes can take milliseconds, so a separate
//! thread makes them, and the event loop sends it commands.

mod cgroup;
mod enforcer;
mod journal;
mod root;
mod threads;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::thread;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
pub(super) use root::IsolationRoot;

use super::ledger::ClientId;
use super::{Failure, failed};
use crate::CpuList;
use enforcer::Enforcer;
use threads::Enrolled;

enum Command {
    Admit {
        id: ClientId,
        pid: i32,
        claimed: CpuList,
    },
    AdmitProgram(ClientId, i32, u32),
    Dismiss(ClientId),
    SetUnshared(CpuList),
    /// Changes nothing, but wakes the thread, which applies isolation again after every command.
    Recheck,
    Stop,
}

/// The answer to [`Command::Admit`]: the CPUs that the client may use, or why it is refused.
type Admission = (ClientId, Result<CpuList, String>);

/// The event loop's handle to the isolation thread. Only stopping or dropping it waits for that
/// thread.
pub(super) struct Isolator {
    commands: mpsc::Sender<Command>,
    admissions: mpsc::Receiver<Admission>,
    /// The first wakes the isolation thread for a command. The second wakes the event loop for an
    /// admission.
    eventfds: Arc<[EventFd; 2]>,
    enrolled: Enrolled,
    thread: Option<thread::JoinHandle<Result<(), Failure>>>,
}

impl Isolator {
    pub(super) fn start(root: IsolationRoot, managed: CpuList) -> Result<Isolator, Failure> {
        let path = root.path().to_owned();
        let eventfd =
            || EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(failed("isolate", &path));
        let (eventfds, enrolled) = (Arc::new([eventfd()?, eventfd()?]), Enrolled::default());
        let new_groups = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .map_err(failed("watch", &path))?;
        new_groups.add_watch(&path, AddWatchFlags::IN_CREATE).map_err(failed("watch", &path))?;
        let enforcer = Enforcer::begin(root, managed, enrolled.clone())?;
        let ((commands, received), (report, admissions), its_eventfds) =
            (mpsc::channel(), mpsc::channel(), Arc::clone(&eventfds));
        let thread =
            thread::spawn(move || serve(enforcer, &received, &report, &its_eventfds, &new_groups));
        Ok(Isolator { commands, admissions, eventfds, enrolled, thread: Some(thread) })
    }

    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        let _ = self.eventfds[0].write(1);
    }

    pub(super) fn admit(&self, id: ClientId, pid: i32, claimed: CpuList) {
        self.send(Command::Admit { id, pid, claimed });
    }

    pub(super) fn admit_program(&self, wrapper: ClientId, pid: i32, uid: u32) {
        self.send(Command::AdmitProgram(wrapper, pid, uid));
    }

    pub(super) fn next_admission(&self) -> Option<Admission> {
        self.admissions.try_recv().ok()
    }

    pub(super) fn dismiss(&self, id: ClientId, enrolled_threads: Vec<i32>) {
        enrolled_threads.into_iter().for_each(|thread| self.enrolled.set(thread, false));
        self.send(Command::Dismiss(id));
    }

    pub(super) fn set_unshared(&self, unshared: CpuList) {
        self.send(Command::SetUnshared(unshared));
    }

    /// Records whether a thread is enrolled. The event loop sets an enrolled thread's affinity, so
    /// isolation must leave it alone.
    pub(super) fn set_enrolled(&self, thread: i32, is_enrolled: bool) {
        self.enrolled.set(thread, is_enrolled);
        // A client that enrolls a thread has often just started others, which need confining.
        self.send(Command::Recheck);
    }

    /// Undoes all isolation, and waits for the thread to end.
    pub(super) fn stop(mut self) -> Result<(), Failure> {
        self.finish()
    }

    fn finish(&mut self) -> Result<(), Failure> {
        self.send(Command::Stop);
        let result = self.thread.take().map_or(Ok(Ok(())), thread::JoinHandle::join);
        result.unwrap_or_else(|_| Err("isolation failed; run `arachne-arbiter restore`".to_owned()))
    }
}

impl Drop for Isolator {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl AsFd for Isolator {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfds[1].as_fd()
    }
}

fn serve(
    mut enforcer: Enforcer,
    commands: &mpsc::Receiver<Command>,
    admissions: &mpsc::Sender<Admission>,
    [for_commands, for_admissions]: &[EventFd; 2],
    new_groups: &Inotify,
) -> Result<(), Failure> {
    let mut unshared = CpuList::EMPTY;
    loop {
        let files = &mut [for_commands.as_fd(), new_groups.as_fd()]
            .map(|file| PollFd::new(file, PollFlags::POLLIN));
        let _ = poll(files, PollTimeout::NONE);
        if files[0].any() == Some(true) {
            let _ = for_commands.read();
        }
        let _ = new_groups.read_events();
        // Drain the queue before applying anything, since only the latest set of unshared CPUs
        // matters.
        for command in commands.try_iter() {
            match command {
                Command::Admit { id, pid, claimed } => {
                    let _ = admissions.send((id, enforcer.admit(id, pid, claimed)));
                    let _ = for_admissions.write(1);
                }
                Command::AdmitProgram(id, pid, uid) => enforcer.admit_program(id, pid, uid),
                Command::Dismiss(id) => enforcer.dismiss(id),
                Command::SetUnshared(latest) => unshared = latest,
                Command::Recheck => {}
                Command::Stop => return enforcer.end(),
            }
        }
        if let Err(failure) = enforcer.keep_clear(unshared) {
            tracing::error!(failure, "isolation is incomplete");
        }
    }
}
