//! All the runners of one worker, and passing the worker and single turns between them.
//!
//! One lock guards all of it. The runner that holds the worker takes it only for work that it must not run itself.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, mem};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::thread;
use crate::context::Runnable;
use crate::ops::wake;
use crate::sched::{Phase, Scheduler, WorkerShared};
use crate::sys::affinity::Tid;
use crate::sys::atomics::lock;
use crate::sys::clock::{self, Nanos};
use crate::sys::thread_word::kernel_thread_key;
use crate::sys::{thread_state, threads};
use crate::worker::{Runner, Worker};

/// A spare's thread exits once it has been idle for this long.
const SPARE_KEEP_ALIVE: Duration = Duration::from_millis(500);

/// The crew of each worker of a runtime, in the order of the layout's assignments.
pub(crate) type Crews = Mutex<Vec<Arc<Crew>>>;

pub(crate) struct Crew {
    pub(crate) shared: Arc<WorkerShared>,
    scheduler: Arc<Scheduler>,
    state: Mutex<State>,
    /// The key of the runner on which every light thread starts that is sent to this core by name. So all those share their
    /// thread-locals, and never run at once.
    pub(super) anchor: OnceLock<usize>,
    /// A runner has started or ended.
    changed: Condvar,
}

/// A runner's index in its crew.
pub(super) type Place = usize;

#[derive(Default)]
struct State {
    members: Slab<Member>,
    holder: Place,
    /// The runners that wait, and that nothing is bound to. The last began to wait most recently.
    spares: Vec<Place>,
    /// By the key of their kernel threads.
    homes: FxHashMap<usize, Place>,
    /// The threads that have ended since the runtime stopped.
    ended: Vec<JoinHandle<()>>,
}

struct Member {
    runner: Arc<Runner>,
    thread: JoinHandle<()>,
    /// The turns that it is to give without the worker.
    turns: VecDeque<Runnable>,
    /// How much work is bound to it. It is `None` from when it loses the worker until it next asks for a job, since it
    /// could not use the worker meanwhile.
    bound_work: Option<usize>,
    is_waiting: bool,
    /// It serves only the worker's [`PreemptedQueue`](crate::queue::PreemptedQueue), and always counts as waiting.
    is_standby: bool,
}

pub(super) enum Job {
    RunWorker,
    Turn(Runnable),
    StandBy,
    Exit,
}

impl Crew {
    /// Starts a worker that has this number, and its first runner.
    pub(crate) fn start(scheduler: &Arc<Scheduler>, number: usize) -> io::Result<Arc<Crew>> {
        let worker = Worker::new(scheduler, number)?;
        let (shared, scheduler) = (Arc::clone(&worker.shared), Arc::clone(scheduler));
        let crew = Arc::new(Crew {
            shared,
            scheduler,
            state: Mutex::default(),
            anchor: OnceLock::new(),
            changed: Condvar::new(),
        });
        let mut state = lock(&crew.state);
        let first = crew.add_runner(&mut state, Some(number)).inspect_err(|_| {
            crew.shared.mailbox.close(&mut Vec::new());
            crew.shared.mailbox.recycle();
        })?;
        crew.give(&mut state, first, worker);
        drop(state.wait_while(&crew.changed, Duration::MAX, |state| state.homes.is_empty()));
        Ok(crew)
    }

    /// `None` once the runtime has stopped.
    pub(crate) fn holder(&self) -> Option<Arc<Runner>> {
        let state = lock(&self.state);
        state.members.get(state.holder).map(|member| Arc::clone(&member.runner))
    }

    /// Every runner, with the holder.
    pub(crate) fn runners(&self) -> Vec<Arc<Runner>> {
        lock(&self.state).members.iter().map(|(_, member)| Arc::clone(&member.runner)).collect()
    }

    /// Passes the worker to a spare, if it is still in the period that began at `since`. Returns whether it did.
    ///
    /// # Errors
    /// If the kernel refuses a thread.
    pub(crate) fn take_over(
        self: &Arc<Self>,
        since: Nanos,
        is_computing: bool,
    ) -> io::Result<bool> {
        let mut state = lock(&self.state);
        if self.scheduler.is_in(Phase::Stopped) {
            return Ok(false);
        }
        let (spare, holder) = (self.find_spare(&mut state)?, state.holder);
        let stuck = Arc::clone(&state.members[holder].runner);
        let is_asleep = || thread_state::is_runnable(stuck.running_thread()) == Some(false);
        let is_stuck = || self.shared.status.is_in_period(since);
        let Some(mut worker) = is_stuck().then(|| stuck.worker.take(is_asleep)).flatten() else {
            return Ok(false);
        };
        if !is_stuck() {
            self.give(&mut state, holder, worker);
            return Ok(false);
        }
        state.members[holder].bound_work = None;
        stuck.set_computing(is_computing);
        stuck.taken_over_since.store(since, Relaxed);
        self.shared.debug_info.pass_turn_to(stuck.debug_info);
        worker.leave_turn(clock::now());
        // It is counted first, so that whoever sees the spare's work also sees the count.
        self.scheduler.takeover.count.fetch_add(1, Relaxed);
        self.give(&mut state, spare, worker);
        Ok(true)
    }

    /// Has a spare give `thread` its next turn. Fails if the kernel refuses one.
    pub(super) fn run_on_spare(
        self: &Arc<Self>,
        thread: Runnable,
        computes: bool,
    ) -> Result<(), Runnable> {
        let mut state = lock(&self.state);
        let is_stopped = self.scheduler.is_in(Phase::Stopped);
        let Some(Ok(spare)) = (!is_stopped).then(|| self.find_spare(&mut state)) else {
            return Err(thread);
        };
        state.members[spare].runner.set_computing(computes);
        state.members[spare].turns.push_back(thread);
        state.wake(spare);
        Ok(())
    }

    /// Passes work to the runner that it is bound to, whose key is `home`. If more is bound to that runner than to the caller, or
    /// the work is a new thread, it gets the worker too. Fails if it has ended, at shutdown.
    pub(super) fn send_home(
        &self,
        runnable: Runnable,
        home: usize,
        (caller, callers_work): (Place, usize),
    ) -> Result<(), Runnable> {
        let mut state = lock(&self.state);
        let Some(&home) = state.homes.get(&home) else { return Err(runnable) };
        let needs_worker = |bound_work| bound_work > callers_work || runnable.is_unstarted_thread();
        // Turns that are waiting there would use the worker one after another, with no upkeep to end each.
        if state.holder == caller
            && state.members[home].turns.is_empty()
            && state.members[home].bound_work.is_some_and(needs_worker)
            && !self.scheduler.is_in(Phase::Stopped)
            && let Some(mut worker) = state.members[caller].runner.worker.take_own()
        {
            state.members[caller].bound_work = None;
            worker.leave_turn(clock::now());
            self.give(&mut state, home, worker);
        }
        if state.holder == home {
            return self.shared.mailbox.post(runnable);
        }
        state.members[home].turns.push_back(runnable);
        state.wake(home);
        Ok(())
    }

    /// Starts the standbys that preempted threads may soon need, as far as the kernel allows.
    pub(crate) fn add_standbys(self: &Arc<Self>) {
        while self.shared.preempted.needs_standby() {
            let mut state = lock(&self.state);
            let is_stopped = self.scheduler.is_in(Phase::Stopped);
            let Some(Ok(place)) = (!is_stopped).then(|| self.add_runner(&mut state, None)) else {
                return;
            };
            state.remove_spare(place);
            state.members[place].is_standby = true;
            self.shared.preempted.count_standby();
        }
    }

    /// Returns a runner that has nothing to do. If it is not given anything, it remains a spare.
    fn find_spare(self: &Arc<Self>, state: &mut State) -> io::Result<Place> {
        state.spares.last().copied().map_or_else(|| self.add_runner(state, None), Ok)
    }

    fn add_runner(self: &Arc<Self>, state: &mut State, number: Option<usize>) -> io::Result<Place> {
        let (runner, thread) =
            thread::spawn(self, &self.scheduler, state.members.vacant_key(), number)?;
        let member = Member {
            runner,
            thread,
            turns: VecDeque::new(),
            bound_work: None,
            is_waiting: true,
            is_standby: false,
        };
        let place = state.members.insert(member);
        state.spares.push(place);
        Ok(place)
    }

    fn give(&self, state: &mut State, to: Place, worker: Box<Worker>) {
        let runner = &state.members[to].runner;
        runner.worker.put(worker, self.scheduler.takeover.barrier);
        state.holder = to;
        self.publish_thread(runner);
        state.wake(to);
    }

    /// A pin, a grant and a boost follow the worker to the thread that holds it.
    fn publish_thread(&self, holder: &Runner) {
        self.shared.debug_info.set_tid(holder.debug_info.tid());
        if self.scheduler.may_pin() {
            self.scheduler.review_cores_soon();
        }
    }

    /// Whether no turn is running or waiting, other than on the worker.
    pub(crate) fn is_quiet(&self) -> bool {
        let state = lock(&self.state);
        state.members.iter().all(|(place, member)| member.is_waiting || place == state.holder)
            && self.shared.preempted.is_quiet()
    }

    /// Wakes every runner, once the runtime has stopped.
    pub(crate) fn stop(&self) {
        lock(&self.state).wake_all();
        self.shared.preempted.close();
        self.shared.mailbox.wake();
    }

    /// Takes the turns that are waiting for runners which are stuck.
    pub(crate) fn take_waiting_turns(&self, taken: &mut Vec<Runnable>) {
        for (_, member) in &mut lock(&self.state).members {
            taken.extend(member.turns.drain(..));
        }
    }

    /// Whether a runner is idle that has bound work, which the worker may be holding.
    pub(crate) fn has_idle_home(&self) -> bool {
        let is_idle_home = |member: &Member| member.is_waiting && member.bound_work > Some(0);
        lock(&self.state).members.iter().any(|(_, member)| is_idle_home(member))
    }

    /// Waits for the runners of a stopped runtime to end. Returns false if any is still in a turn after `timeout`,
    /// and will end by itself.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        let mut state =
            lock(&self.state).wait_while(&self.changed, timeout, |it| !it.members.is_empty());
        let (ended, have_all_ended) = (mem::take(&mut state.ended), state.members.is_empty());
        drop(state);
        ended.into_iter().for_each(|thread| _ = thread.join());
        have_all_ended
    }
}

/// What a runner's own thread calls.
impl Crew {
    pub(super) fn enter(&self, place: Place) {
        let mut state = lock(&self.state);
        state.members[place].runner.debug_info.set_tid(Tid::current());
        state.homes.insert(kernel_thread_key(), place);
        if state.holder == place {
            self.publish_thread(&state.members[place].runner);
        }
        self.changed.notify_all();
    }

    /// Ends any turn that the caller has had without the worker, and waits for what it must do next.
    pub(super) fn next_job(&self, place: Place, bound_work: usize) -> Job {
        let mut state = lock(&self.state);
        if state.members[place].is_standby {
            return Job::StandBy;
        }
        let runner = Arc::clone(&state.members[place].runner);
        runner.debug_info.clear();
        runner.taken_over_since.store(0, Relaxed);
        state.members[place].bound_work = Some(bound_work);
        let mut keep_alive = if bound_work == 0 { SPARE_KEEP_ALIVE } else { Duration::MAX };
        loop {
            let is_holder = state.holder == place;
            // A holder that is stopping may yet send local tasks here, to be dropped.
            let may_get_work = bound_work > 0 && state.members.contains(state.holder);
            let member = &mut state.members[place];
            if let Some(runnable) = member.turns.pop_front() {
                return Job::Turn(runnable);
            }
            runner.set_computing(false);
            if is_holder {
                return Job::RunWorker;
            } else if self.scheduler.is_in(Phase::Stopped) && !may_get_work {
                return state.withdraw(place);
            } else if !mem::replace(&mut member.is_waiting, true) && bound_work == 0 {
                state.spares.push(place);
            }
            let has_timed_out;
            (state, has_timed_out) = state.wait(&runner.woken, keep_alive);
            if has_timed_out && state.members[place].is_waiting {
                // A child may have asked to be killed when the thread that started it exits.
                if !threads::has_children() {
                    return state.withdraw(place);
                }
                keep_alive = Duration::MAX;
            }
        }
    }

    /// Call it last. A thread that `will_exit` is joined at shutdown.
    pub(super) fn leave(&self, place: Place, will_exit: bool) {
        let mut state = lock(&self.state);
        state.homes.remove(&kernel_thread_key());
        let Member { runner, thread, turns, .. } = state.members.remove(place);
        if state.holder == place {
            self.shared.debug_info.set_tid(Tid(0));
            state.wake_all();
        }
        if will_exit && self.scheduler.is_in(Phase::Stopped) {
            state.ended.push(thread);
        }
        let worker = runner.worker.take_own();
        self.changed.notify_all();
        drop((state, worker));
        turns.into_iter().for_each(|left| wake::cancel_for(self.shared.mailbox, left));
    }
}

impl State {
    fn wake_all(&self) {
        self.members.iter().for_each(|(_, member)| member.runner.woken.notify_one());
    }

    fn wake(&mut self, place: Place) {
        let member = &mut self.members[place];
        if mem::take(&mut member.is_waiting) {
            member.runner.woken.notify_one();
            self.remove_spare(place);
        }
    }

    fn remove_spare(&mut self, place: Place) {
        if let Some(at) = self.spares.iter().rposition(|&spare| spare == place) {
            self.spares.remove(at);
        }
    }

    /// Makes sure that the runner is given nothing more.
    fn withdraw(&mut self, place: Place) -> Job {
        self.remove_spare(place);
        self.homes.remove(&kernel_thread_key());
        Job::Exit
    }
}
