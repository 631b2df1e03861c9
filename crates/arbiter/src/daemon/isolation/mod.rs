//! Keeping everything else off the granted cores.
//!
//! ```text
//!  root ─┬─ arachne.slice     clients; its cpuset stays whole
//!        ├─ arachne.shared    the processes that were in the root itself   ┐ narrowed to the
//!        └─ every other group                                              ┘ shared CPUs
//! ```
//!
//! A client's threads that are not enrolled are kept off by affinity. Each change is written to the
//! journal before it is made. Cgroup writes can take milliseconds, so a thread of its own makes them.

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
pub(super) use root::Site;

use super::ledger::ClientId;
use super::{Failure, failed};
use crate::CpuList;
use enforcer::Enforcer;
use threads::Enrolled;

enum Command {
    Admit { id: ClientId, pid: i32, claimed: CpuList },
    Dismiss(ClientId),
    SetPool(CpuList),
    Recheck,
    Stop,
}

/// The CPUs that a client may use, or why it cannot be one.
type Admission = (ClientId, Result<CpuList, String>);

/// The event loop's end of the isolating thread. Nothing here waits for it, except `stop`.
pub(super) struct Isolator {
    commands: mpsc::Sender<Command>,
    admissions: mpsc::Receiver<Admission>,
    /// One is rung for commands, and the other for admissions.
    bells: Arc<[EventFd; 2]>,
    enrolled: Enrolled,
    thread: Option<thread::JoinHandle<Result<(), Failure>>>,
}

impl Isolator {
    pub(super) fn start(site: Site, managed: CpuList) -> Result<Isolator, Failure> {
        let root = site.root().to_owned();
        let bell = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(failed("isolate", &root));
        let (bells, enrolled) = (Arc::new([bell()?, bell()?]), Enrolled::default());
        let new_groups = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .map_err(failed("watch", &root))?;
        new_groups.add_watch(&root, AddWatchFlags::IN_CREATE).map_err(failed("watch", &root))?;
        let enforcer = Enforcer::begin(site, managed, enrolled.clone())?;
        let ((commands, orders), (report, admissions), its_bells) =
            (mpsc::channel(), mpsc::channel(), Arc::clone(&bells));
        let thread =
            thread::spawn(move || serve(enforcer, &orders, &report, &its_bells, &new_groups));
        Ok(Isolator { commands, admissions, bells, enrolled, thread: Some(thread) })
    }

    fn tell(&self, command: Command) {
        let _ = self.commands.send(command);
        let _ = self.bells[0].write(1);
    }

    pub(super) fn admit(&self, id: ClientId, pid: i32, claimed: CpuList) {
        self.tell(Command::Admit { id, pid, claimed });
    }

    pub(super) fn next_admission(&self) -> Option<Admission> {
        self.admissions.try_recv().ok()
    }

    pub(super) fn dismiss(&self, id: ClientId, enrolled_threads: Vec<i32>) {
        enrolled_threads.into_iter().for_each(|thread| self.enrolled.set(thread, false));
        self.tell(Command::Dismiss(id));
    }

    pub(super) fn set_pool(&self, pool: CpuList) {
        self.tell(Command::SetPool(pool));
    }

    /// Says whether the event loop is in charge of a thread's affinity.
    pub(super) fn leave_alone(&self, thread: i32, is_enrolled: bool) {
        self.enrolled.set(thread, is_enrolled);
        // A client that enrolls threads has often just started others.
        self.tell(Command::Recheck);
    }

    /// Undoes everything.
    pub(super) fn stop(mut self) -> Result<(), Failure> {
        self.finish()
    }

    fn finish(&mut self) -> Result<(), Failure> {
        self.tell(Command::Stop);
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
        self.bells[1].as_fd()
    }
}

fn serve(
    mut enforcer: Enforcer,
    commands: &mpsc::Receiver<Command>,
    admissions: &mpsc::Sender<Admission>,
    [for_commands, for_admissions]: &[EventFd; 2],
    new_groups: &Inotify,
) -> Result<(), Failure> {
    let mut pool = CpuList::EMPTY;
    loop {
        let files = &mut [for_commands.as_fd(), new_groups.as_fd()]
            .map(|file| PollFd::new(file, PollFlags::POLLIN));
        let _ = poll(files, PollTimeout::NONE);
        if files[0].any() == Some(true) {
            let _ = for_commands.read();
        }
        let _ = new_groups.read_events();
        // Only the latest pool matters, however many changes came while the last was applied.
        for command in commands.try_iter() {
            match command {
                Command::Admit { id, pid, claimed } => {
                    let _ = admissions.send((id, enforcer.admit(id, pid, claimed)));
                    let _ = for_admissions.write(1);
                }
                Command::Dismiss(id) => enforcer.dismiss(id),
                Command::SetPool(latest) => pool = latest,
                Command::Recheck => {}
                Command::Stop => return enforcer.end(),
            }
        }
        if let Err(failure) = enforcer.keep_clear(pool) {
            tracing::error!(failure, "isolation is incomplete");
        }
    }
}
