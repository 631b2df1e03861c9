//! Spawning and polling the local tasks of an independent thread, or of `main`. `context/hosted.rs` says how
//! they wait.

use std::rc::Rc;

use scopeguard::guard;

use super::{budget, wake};
use crate::context::{self, Host, Polled, Runnable, WakeReasons, WorkerId, current};
use crate::sched::Phase;
use crate::sys::donor;
use crate::worker::current::{count_end, count_spawn, with_runner};

/// The host of a local task that the caller spawns. `None` unless the caller has thread-locals of its own, and
/// will wait in our calls until such a task has ended.
pub(crate) fn host() -> Option<Rc<Host>> {
    Host::current().or_else(|| donor::is_borrower().then(|| Host::begin(poll)))
}

pub(crate) fn add(host: &Host, task: Runnable) {
    count_spawn();
    host.add(task);
}

/// Lets a plain OS thread spawn local tasks during `body`. Those that remain afterwards are dropped.
pub(crate) fn host_during<R>(body: impl FnOnce() -> R) -> R {
    let caller = current::get();
    let is_fit = caller.is_kernel_thread() && !caller.is_task() && Host::current().is_none();
    let end = |host: Rc<Host>| {
        // A destructor may spawn another. In a forked child, they are the parent's.
        while host.has_tasks() && !current::get().is_inherited() {
            host.live().into_iter().for_each(|task| wake::schedule(task.abort()));
            current::yield_fiber();
        }
        host.end();
    };
    let _host = is_fit.then(|| guard(Host::begin(poll), end));
    body()
}

/// The body of the thread that takes over the fiber of one that has ended before its local tasks.
pub(crate) fn serve_remaining_tasks() {
    let host = Host::current().expect("the fiber has tasks");
    host.adopt();
    // The tasks may end, and their destructors then spawn others, which have a new host.
    while Host::current().is_some() {
        current::get().pause(WakeReasons::NOTIFY);
        current::get().take(WakeReasons::NOTIFY);
    }
}

fn poll(task: Runnable) -> Polled {
    let worker = with_runner(|it| (it.shared.mailbox, it.scheduler.is_in(Phase::Running)));
    let ended = if let Some((mailbox, false)) = worker {
        mailbox.given_up.record(&task);
        task.cancel()
    } else {
        let waker = wake::future_waker(task.id());
        match budget::with_extra_budget(|| budget::with_tokios_budget(|| task.poll(&waker))) {
            Ok(ended) => ended,
            Err(task) => {
                let parked_on = worker.map_or(WorkerId(0), |(mailbox, _)| mailbox.worker_id);
                return context::park_hosted(task, parked_on)
                    .map_or(Polled::Parked, Polled::Yielded);
            }
        }
    };
    count_end();
    wake::conclude(ended);
    Polled::Ended
}
