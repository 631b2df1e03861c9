//! The daemon's part in a wrapped program: it boosts the program's threads, and frees them if the wrapper
//! dies. That takes many reads of `/proc`, so a separate thread does it.
//!
//! It touches only the program and its descendants, and of those, the ones whose real, effective and saved user are the wrapper's.
//! Root's wrapper can confine a program that has become another user, so such a one is freed too.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use super::{
    Booster, CHECK_PERIOD, Journal, Limits, Rest, boost_thread, is_fit, unboost_process,
    unboost_thread,
};
use crate::daemon::ledger::ClientId;
use crate::daemon::process;
use crate::sys::scheduling;
use crate::{CpuList, sys};

/// New processes, and changes of user, are looked for this often. While none turns up, the period doubles.
const SEARCH_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_SEARCH_PERIOD: Duration = Duration::from_millis(800);
/// Each process takes a descriptor.
const MOST_BOOSTED: usize = 256;

/// The event loop's handle to that thread. Dropping it frees every program, and waits for that.
pub(crate) struct Programs {
    inbox: Arc<(Mutex<Inbox>, Condvar)>,
    thread: Option<thread::JoinHandle<()>>,
}

#[derive(Default)]
struct Inbox {
    added: Vec<(ClientId, Program)>,
    /// The latest cores of each, or `None` if its wrapper has gone.
    changed: BTreeMap<ClientId, Option<CpuList>>,
    is_closed: bool,
}

pub(crate) struct Program {
    wrapper: i32,
    uid: u32,
    allowed: CpuList,
    first: Process,
    /// `None` if it may not be boosted.
    boost: Option<(Arc<Journal>, Limits)>,
    cpus: CpuList,
    /// The processes that are in the journal, parents first.
    boosted: Vec<Process>,
    /// Their threads, each with its process.
    threads: Vec<(i32, i32)>,
    next_search: Instant,
    search_period: Duration,
    rest: Rest,
    has_been_refused: bool,
}

struct Process {
    pid: i32,
    pidfd: OwnedFd,
}

impl Programs {
    pub(crate) fn start(is_boosting: bool) -> std::io::Result<Programs> {
        let inbox = Arc::<(Mutex<Inbox>, Condvar)>::default();
        let its_inbox = Arc::clone(&inbox);
        let thread = thread::Builder::new().spawn(move || {
            let _ = is_boosting.then(scheduling::run_above_boosted);
            serve(&its_inbox);
        })?;
        Ok(Programs { inbox, thread: Some(thread) })
    }

    pub(crate) fn add(&self, id: ClientId, program: Program) {
        self.post(|inbox| inbox.added.push((id, program)));
    }

    pub(crate) fn set_cpus(&self, id: ClientId, cpus: CpuList) {
        self.post(|inbox| _ = inbox.changed.insert(id, Some(cpus)));
    }

    pub(crate) fn remove(&self, id: ClientId) {
        self.post(|inbox| _ = inbox.changed.insert(id, None));
    }

    /// How many programs are waiting to be added. Each holds a descriptor.
    pub(crate) fn backlog(&self) -> usize {
        self.inbox.0.lock().unwrap_or_else(PoisonError::into_inner).added.len()
    }

    fn post(&self, edit: impl FnOnce(&mut Inbox)) {
        edit(&mut self.inbox.0.lock().unwrap_or_else(PoisonError::into_inner));
        self.inbox.1.notify_one();
    }
}

impl Drop for Programs {
    fn drop(&mut self) {
        self.post(|inbox| inbox.is_closed = true);
        self.thread.take().map(thread::JoinHandle::join);
    }
}

fn serve((inbox, posted): &(Mutex<Inbox>, Condvar)) {
    let (mut programs, mut timeout) = (BTreeMap::<_, Program>::new(), Duration::MAX);
    let mut rests_until = Instant::now();
    loop {
        let is_empty =
            |it: &mut Inbox| it.added.is_empty() && it.changed.is_empty() && !it.is_closed;
        let locked = inbox.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = posted.wait_timeout_while(locked, timeout, is_empty);
        let Inbox { added, changed, is_closed } =
            std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0);
        // It runs in a real-time class, and must leave most of its CPU to others.
        thread::sleep(rests_until.saturating_duration_since(Instant::now()));
        let began = Instant::now();
        programs.extend(added);
        for (id, cpus) in changed {
            match cpus {
                Some(cpus) => {
                    if let Some(program) = programs.get_mut(&id) {
                        program.cpus = cpus;
                    }
                }
                None => {
                    if let Some(program) = programs.remove(&id) {
                        program.free();
                    }
                }
            }
        }
        if is_closed {
            return programs.into_values().for_each(Program::free);
        }
        programs.values_mut().for_each(|program| program.check(began));
        rests_until = began + 4 * began.elapsed();
        let is_boosting = programs.values().any(Program::is_boosted);
        timeout =
            if is_boosting { CHECK_PERIOD.saturating_sub(began.elapsed()) } else { Duration::MAX };
    }
}

impl Program {
    /// `None` unless the process is the user's, or the user is root. `booster` has admitted the `wrapper`, if it may be boosted.
    pub(crate) fn new(
        pid: i32,
        (id, wrapper, uid): (ClientId, i32, u32),
        allowed: CpuList,
        booster: Option<&Booster>,
    ) -> Option<Program> {
        let (first, now) = (Process::hold(pid)?, Instant::now());
        (pid != wrapper && (uid == 0 || first.belongs_to(uid))).then_some(())?;
        let boost = booster.and_then(|booster| {
            let most_asked = booster.clients.get(&id)?.limits.most_asked();
            Some((Arc::clone(&booster.journal), Limits::of(pid, uid, most_asked, now)))
        });
        Some(Program {
            wrapper,
            uid,
            allowed,
            first,
            boost,
            cpus: CpuList::EMPTY,
            boosted: Vec::new(),
            threads: Vec::new(),
            next_search: now,
            search_period: SEARCH_PERIOD,
            rest: Rest::new(now, false),
            has_been_refused: false,
        })
    }

    fn is_boosted(&self) -> bool {
        self.boost.is_some() && !self.cpus.is_empty()
    }

    /// Gives the boost to the threads that may have it now, and takes it from the rest. It preempts other
    /// work a hundred times a second, so it reads `/proc` only for a search, or when something has changed.
    fn check(&mut self, now: Instant) {
        let is_search = now >= self.next_search || !self.is_boosted();
        if is_search {
            let pids = |it: &Program| it.boosted.iter().map(|it| it.pid).collect::<Vec<_>>();
            let before = pids(self);
            self.search();
            let is_steady = self.is_boosted() && pids(self) == before;
            self.search_period = if is_steady {
                LONGEST_SEARCH_PERIOD.min(2 * self.search_period)
            } else {
                SEARCH_PERIOD
            };
            self.next_search = if self.is_boosted() { now + self.search_period } else { now };
        }
        let count = || self.boosted.iter().map(|it| process::thread_count(it.pid)).sum::<usize>();
        if is_search || count() != self.threads.len() {
            let threads_of =
                |&Process { pid, .. }: &Process| process::threads(pid).map(move |it| (pid, it));
            self.threads = self.boosted.iter().flat_map(threads_of).collect();
        }
        let Some((_, limits)) = self.boost.as_mut().filter(|_| !self.cpus.is_empty()) else {
            return;
        };
        limits.refresh(now);
        let must_rest = self.rest.is_due(now, self.cpus.len(), self.threads.iter().copied())
            || !limits.allow(self.cpus.len());
        for &(pid, thread) in &self.threads {
            if must_rest || !is_fit(thread, self.cpus) {
                unboost_thread(pid, thread);
            } else if scheduling::is_ordinary(thread)
                && process::belongs_to(pid, thread, self.uid)
                && self.boosted.iter().any(|it| it.pid == pid && it.may_be_boosted(self.uid))
            {
                boost_thread(pid, thread, &mut self.has_been_refused);
            }
        }
    }

    /// Brings `boosted` up to date.
    fn search(&mut self) {
        for process in std::mem::take(&mut self.boosted) {
            if self.is_boosted() && process.may_be_boosted(self.uid) {
                self.boosted.push(process);
            } else {
                self.forget(&process);
            }
        }
        if !self.is_boosted() {
            return;
        }
        for (pid, _) in self.trees() {
            if self.boosted.len() < MOST_BOOSTED
                && self.boosted.iter().all(|known| known.pid != pid)
                && let Some(process) = Process::hold(pid).filter(|it| self.includes(it))
                && self.boost.as_ref().is_some_and(|(journal, _)| journal.add(pid))
            {
                self.boosted.push(process);
            }
        }
    }

    /// The processes that are known, even if they are orphans now, and their descendants.
    fn trees(&self) -> impl Iterator<Item = (i32, Vec<i32>)> + use<> {
        let roots = [&self.first].into_iter().chain(&self.boosted).filter(|it| it.is_alive());
        let wrapper = self.wrapper;
        process::trees(roots.map(|it| it.pid)).into_iter().filter(move |(pid, _)| *pid != wrapper)
    }

    /// Whether `process` may be boosted, and is the first, or a child of that or of a boosted one.
    fn includes(&self, process: &Process) -> bool {
        let is_known = |pid| {
            [&self.first].into_iter().chain(&self.boosted).any(|it| it.pid == pid && it.is_alive())
        };
        (is_known(process.pid) || process::stat(process.pid).is_some_and(|it| is_known(it.ppid)))
            && process.may_be_boosted(self.uid)
    }

    fn forget(&self, process: &Process) {
        if process.is_alive() {
            unboost_process(process.pid);
        }
        if let Some((journal, _)) = &self.boost {
            journal.remove(process.pid);
        }
    }

    /// Lets the program carry on with no boost, on all of its CPUs.
    fn free(self) {
        self.boosted.iter().for_each(|process| self.forget(process));
        for (pid, threads) in self.trees() {
            let is_users = |&thread: &i32| process::belongs_to(pid, thread, self.uid);
            let may_move = threads.into_iter().filter(|thread| self.uid == 0 || is_users(thread));
            may_move.for_each(|thread| _ = process::move_thread(pid, thread, &self.allowed));
        }
    }
}

impl Process {
    fn hold(pid: i32) -> Option<Process> {
        Some(Process { pid, pidfd: sys::pidfd(pid).ok()? })
    }

    fn is_alive(&self) -> bool {
        poll(&mut [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(0)
    }

    /// It is false once the process has ended, when `/proc` may describe another.
    fn belongs_to(&self, uid: u32) -> bool {
        process::belongs_to(self.pid, self.pid, uid) && self.is_alive()
    }

    fn may_be_boosted(&self, uid: u32) -> bool {
        !process::has_real_time_limit(self.pid) && self.belongs_to(uid)
    }
}
