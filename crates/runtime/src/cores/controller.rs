//! Makes the runtime match the policy's plan, as far as the source of cores allows.
//!
//! [`Controller`] has a method for each event that can change which cores the runtime holds. Each
//! takes the one lock, tells the policy of the event, and ends in [`State::reconcile`].

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use arachne_arbiter::Priority;
use arachne_arbiter::internal::Session;
use arachne_policy::{Class, Load, Planner, Sample, Tenant};

use super::pool::{WorkerEntry, WorkerKind};
use super::source::{ArbiterCores, Embedded};
use super::state::State;
use crate::Error;
use crate::context::WorkerId;
use crate::ops::ambient;
use crate::runner::Crews;
use crate::sched::{Activity, Assignment, CoreControl, STUCK, Scheduler};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::atomics::{Locked, lock};
use crate::sys::clock::{self, MILLISECOND, Nanos};

/// How long to wait for the arbiter's answer. On a busy machine, that is enough for it to take a
/// core from another program by force.
const ARBITER_TIMEOUT: Nanos = 500 * MILLISECOND;
/// A worker has other work to run, so it stops waiting for an arbiter that has not even acknowledged
/// a request in this time.
const ARBITER_HUNG_AFTER: Nanos = 20 * MILLISECOND;

pub(crate) struct Controller {
    scheduler: Arc<Scheduler>,
    state: Mutex<State>,
    /// The rest are outside that lock, which a slow policy may hold.
    pub(crate) crews: Arc<Crews>,
    pub(super) sampler: OnceLock<Thread>,
    /// How often the runtime has gone idle or stopped being so. It is odd while it is idle.
    pub(super) idle_changes: AtomicU64,
    needs_review: AtomicBool,
    /// A worker is waiting for the lock, to report a backlog.
    has_reporter: AtomicBool,
}

impl Controller {
    pub(crate) fn new(
        scheduler: &Arc<Scheduler>,
        planner: Planner,
        embedded: Embedded,
    ) -> Arc<Controller> {
        let crews = Arc::<Crews>::default();
        let controller = Arc::new(Controller {
            scheduler: Arc::clone(scheduler),
            state: Mutex::new(State::new(planner, embedded, Arc::clone(&crews))),
            crews,
            sampler: OnceLock::new(),
            idle_changes: 0.into(),
            needs_review: false.into(),
            has_reporter: AtomicBool::new(false),
        });
        scheduler.control.get_or_init(|| Arc::<Controller>::downgrade(&controller) as _);
        controller
    }

    /// Starts the workers and takes the first cores.
    pub(crate) fn start(&self) -> Result<(), Error> {
        let mut state = lock(&self.state);
        state.start_workers(&self.scheduler)?;
        state.reconcile(&self.scheduler, None);
        Ok(())
    }

    /// Makes the arbiter the source of cores. If that fails, the embedded source stays.
    pub(crate) fn join_arbiter(
        &self,
        session: Arc<Session>,
        priority: Priority,
    ) -> Result<(), arachne_arbiter::Error> {
        let Some(mut state) = self.running() else { return Ok(()) };
        self.scheduler.settings.may_pin.store(true, Relaxed);
        state.set_cpus(CpuMask::of(session.allowed().iter()), &self.scheduler);
        let mut arbiter = ArbiterCores::new(session, priority);
        let enrolled =
            arbiter.enroll(&state.pool).and_then(|()| arbiter.enroll_helpers(&state.helpers));
        state.change_source(enrolled.is_ok().then_some(arbiter), &self.scheduler);
        enrolled.inspect(|()| tracing::info!("using the arbiter's cores"))
    }

    pub(super) fn leave_arbiter(&self) {
        if let Some(mut state) = self.running() {
            let cpus = self.scheduler.settings.threads.cpus();
            if let Some(arbiter) = &state.arbiter {
                arbiter.undo_pins(&cpus);
            }
            self.scheduler.settings.threads.widen_threads();
            state.pool.unpin_all(&cpus);
            state.change_source(None, &self.scheduler);
        }
    }

    /// Locks the state, unless the controller has stopped.
    fn running(&self) -> Option<Locked<'_, State>> {
        Some(lock(&self.state)).filter(|state| !state.is_stopped)
    }

    /// Records that the caller is one of the runtime's own threads, which a boosted worker must not starve.
    pub(crate) fn add_helper_thread(&self) {
        lock(&self.state).helpers.push(Tid::current());
    }

    /// For the monitor alone.
    pub(crate) fn set_idle(&self, is_idle: bool) {
        if self.idle_changes.load(Relaxed) % 2 != u64::from(is_idle) {
            self.idle_changes.fetch_add(1, Relaxed);
            self.wake_sampler();
        }
    }

    fn wake_sampler(&self) {
        if let Some(sampler) = self.sampler.get() {
            sampler.unpark();
        }
    }

    /// Does what [`review_soon`](CoreControl::review_soon) has asked for. Returns whether it must be called again soon, because
    /// the arbiter has yet to answer.
    pub(super) fn review(&self) -> bool {
        if !self.needs_review.swap(false, Relaxed) {
            return false;
        }
        let Some(mut state) = self.running() else { return false };
        state.replace_stuck_fallback_worker(&self.scheduler);
        state.reconcile(&self.scheduler, None);
        let awaits_arbiter = state.arbiter.as_ref().is_some_and(|arbiter| {
            arbiter.is_changing_threads() && !seems_hung(arbiter, clock::now())
        });
        self.needs_review.fetch_or(awaits_arbiter, Relaxed);
        awaits_arbiter
    }

    /// Gives the policy the load of each worker, oldest first, of tokio's together, and of each class.
    /// Returns the time until it wants the next sample.
    pub(super) fn sample(
        &self,
        now: Nanos,
        loads: &[Load],
        of_tokio: Load,
        classes: Vec<(Class, f64)>,
    ) -> Duration {
        let Some(mut guard) = self.running() else { return Duration::MAX };
        let state = &mut *guard;
        let mut sample = Sample::new(Duration::from_nanos(now), Vec::new(), of_tokio);
        sample.classes = classes;
        for (entry, &load) in state.pool.entries.iter_mut().zip(loads) {
            entry.utilization = load.utilization;
            match (entry.core(), entry.kind) {
                (Some(core), _) => sample.cores.push((core, load)),
                (None, WorkerKind::General) => sample.coreless = sample.coreless + load,
                // Each exclusive thread counts as one core, so ignore its measured load.
                (None, WorkerKind::Dedicated(_)) => {}
            }
        }
        state.forget_refusals();
        state.embedded.refresh(now);
        state.planner.sample(&sample);
        state.pool.rebalance(state.planner.plan(), now);
        state.reconcile(&self.scheduler, None);
        state.planner.interval()
    }

    pub(super) fn sample_interval(&self) -> Duration {
        lock(&self.state).planner.interval()
    }

    /// Tells the policy that nothing has run for a while.
    pub(super) fn report_idle(&self) {
        let Some(mut state) = self.running() else { return };
        // A worker may have woken, and been given a core, since the monitor saw them all idle.
        if state.pool.entries.iter().any(WorkerEntry::is_busy) {
            return;
        }
        state.pool.entries.iter_mut().for_each(|entry| entry.utilization = 0.0);
        state.forget_refusals();
        state.planner.idle();
        state.reconcile(&self.scheduler, None);
    }

    /// Gives `tenant` a worker, and returns its index.
    fn find_worker<'a>(
        &'a self,
        mut state: Locked<'a, State>,
        tenant: Tenant,
    ) -> Result<usize, Error> {
        let mut tried = Vec::new();
        while let Some(loan) = state.lend_worker(tenant, &tried, &self.scheduler) {
            drop(state);
            if loan.is_accepted(&self.scheduler) {
                return Ok(loan.index);
            }
            tried.push(loan.index);
            state = self.running().ok_or(Error::ShutDown)?;
            state.free_worker_of(tenant);
        }
        state.dedicate_worker(tenant, &self.scheduler)
    }

    /// Gives back every core. Call it before the runners exit, since the controller pins them by their kernel ids, which the
    /// kernel reuses.
    pub(crate) fn stop(&self) {
        let Some(mut state) = self.running() else { return };
        state.is_stopped = true;
        if !state.pool.entries.is_empty() {
            state.reconcile(&self.scheduler, None);
        }
    }
}

impl CoreControl for Controller {
    fn report_backlog(&self, reporter: Option<WorkerId>) {
        // One waiting worker reports for all. Behind a slow policy, each would be taken over, and its spare would wait next.
        if reporter.is_some() && self.has_reporter.swap(true, AcqRel) {
            return;
        }
        let Some(mut state) = self.running() else { return };
        if reporter.is_some() {
            self.has_reporter.swap(false, AcqRel);
        }
        // The report may be out of date: a burst of short jobs is often over before it arrives.
        if has_unserved_backlog(&self.scheduler) {
            state.request_core(&self.scheduler, reporter);
        }
    }

    fn admit_tenant(&self, class: Class) -> Result<(Tenant, WorkerId), Error> {
        let mut state = self.running().ok_or(Error::ShutDown)?;
        let plan = state.planner.plan();
        if plan.tenants().len() >= plan.max_cores() {
            return Err(Error::NoCoreAvailable(class));
        }
        let tenant = state.planner.tenant_arrived(class);
        let index = self.find_worker(state, tenant).inspect_err(|_| self.remove_tenant(tenant))?;
        // While the arbiter hangs or withholds a core, the tenant runs without one.
        self.await_arbiter();
        let mut state = self.running().ok_or(Error::ShutDown)?;
        if state.arbiter.is_none() && state.pool.entries[index].core().is_none() {
            state.remove_tenant(tenant, &self.scheduler);
            return Err(Error::NoCoreAvailable(class));
        }
        Ok((tenant, state.pool.entries[index].worker().id()))
    }

    fn remove_tenant(&self, tenant: Tenant) {
        if let Some(mut state) = self.running() {
            state.remove_tenant(tenant, &self.scheduler);
        }
    }

    fn poll_arbiter(&self) {
        if let Some(mut state) = self.running() {
            state.reconcile(&self.scheduler, None);
        }
    }

    fn await_arbiter(&self) -> bool {
        let deadline = clock::now() + ARBITER_TIMEOUT;
        while let Some(mut state) = self.running().filter(|state| state.arbiter.is_some()) {
            state.reconcile(&self.scheduler, None);
            let Some(arbiter) = state.arbiter.as_ref().filter(|it| !it.is_settled()) else { break };
            let now = clock::now();
            let seems_hung = seems_hung(arbiter, now);
            drop(state);
            if seems_hung && ambient::runner_number().is_some() {
                return false;
            } else if now >= deadline {
                break;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        true
    }

    fn add_worker(&self) -> Option<WorkerId> {
        let mut state = self.running()?;
        let index = state.add_general_worker(&self.scheduler)?;
        state.reconcile(&self.scheduler, None);
        Some(state.pool.entries[index].worker().id())
    }

    fn review_soon(&self) {
        self.needs_review.store(true, Relaxed);
        self.wake_sampler();
    }

    fn forget_thread(&self, thread: Tid) {
        let Some(mut state) = self.running() else { return };
        state.pool.forget_pin_of(thread);
        if let Some(arbiter) = &mut state.arbiter {
            arbiter.withdraw(thread);
        }
    }
}

fn seems_hung(arbiter: &ArbiterCores, now: Nanos) -> bool {
    arbiter.unanswered_since().is_some_and(|at| now >= at + ARBITER_HUNG_AFTER)
}

/// Whether another core would help: work is waiting, and no open core that could take it is free.
fn has_unserved_backlog(scheduler: &Scheduler) -> bool {
    let (layout, now) = (scheduler.layout(), clock::now());
    let open = || layout.cores.iter().flatten().filter_map(|&id| layout.assignment(id));
    let is_stuck = |it: &Assignment| {
        it.worker.status.activity() == Activity::Busy && it.worker.status.is_busy_for(STUCK, now)
    };
    let has_queue = |it: &Assignment| {
        it.worker.waiting() > 0
            || it.worker.needs_help()
            || it.worker.mailbox.forks.has_any()
            || (is_stuck(it) && (!scheduler.queue.is_empty() || it.worker.driver.has_events(now)))
    };
    let free: Vec<_> = open().filter(|it| !is_stuck(it) && !has_queue(it)).collect();
    let has_helper = |it: &Assignment| free.iter().any(|peer| peer.serves.covers(it.serves));
    open().next().is_none() || open().any(|it| has_queue(it) && !has_helper(it))
}
