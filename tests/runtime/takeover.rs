//! A spare takes over from a job that computes or blocks, and nothing else changes.

use std::hint::black_box;
use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::sleep;
use std::time::Duration;

use arachne::delegate::Delegate;
use arachne::net::UnixStream;
use arachne::policy::{DefaultPolicy, InvalidSetting, Plan, Policy, Sample};
use arachne::{Builder, Class, Runtime, RuntimeBuilder, current_core, task, time};
use nix::sys::resource::Resource::RLIMIT_NPROC;
use nix::sys::signal::Signal;
use support::child::isolated;
use support::process::{self, kernel_thread, with_limit};
use support::stall::{STALLS, Stall, Stalls};
use support::{compute_for, cores, fixed, hold_until, seccomp, serial};

/// Many times the longest threshold. A test that waits this long for nothing to happen cannot fail by
/// being slow.
const A_WHILE: Duration = Duration::from_millis(30);

fn eager(count: usize) -> RuntimeBuilder {
    cores(count, count).takeover_after(Some(Duration::from_micros(100)))
}

/// The default for independent threads. Light threads on one core have to ask for it.
fn one_core() -> Runtime {
    cores(1, 1).takeover_after(Some(Duration::from_micros(200))).build().unwrap()
}

/// Stalls `count` jobs, of which every other is a task.
fn stall(runtime: &Runtime, how: Stall, count: usize) -> Stalls {
    let stalls = Stalls::default();
    for (index, job) in (0..count).map(|_| stalls.job(how)).enumerate() {
        match index % 2 {
            0 => drop(runtime.spawn(job)),
            _ => drop(runtime.spawn_task(async { job() })),
        }
    }
    stalls
}

fn await_all_work(runtime: &Runtime) {
    hold_until("all work has ended", || {
        let metrics = runtime.metrics();
        metrics.finished() == metrics.spawned()
    });
}

/// Stalls more jobs than there are cores, and has new work, a timer and a socket get past them.
fn get_past(runtime: &Runtime, how: Stall) {
    let ((reader, mut writer), (fire, fired)) = (UnixStream::pair().unwrap(), mpsc::channel());
    let waiting = runtime.spawn_task(async move {
        fire.send(()).unwrap();
        let length = reader.read_async(&mut [0; 8]).await.unwrap();
        time::sleep(Duration::from_millis(1)).await;
        length
    });
    fired.recv().unwrap();
    let (before, stalls) = (runtime.metrics().takeovers(), stall(runtime, how, 4));
    stalls.await_started(4);
    writer.write_all(b"web").unwrap();
    assert_eq!(runtime.block_on(waiting).unwrap(), 3, "{how:?}");
    assert_eq!(runtime.spawn(|| arachne::spawn(|| 7).join().unwrap()).join().unwrap(), 7);
    assert!(runtime.metrics().takeovers() > before);
    drop(stalls);
    await_all_work(runtime);
}

#[test]
fn work_gets_past_jobs_that_compute_or_block() {
    for settings in [cores(2, 2), cores(0, 2), eager(1), eager(2).pin(true)] {
        let runtime = settings.build().unwrap();
        STALLS.into_iter().for_each(|how| get_past(&runtime, how));
    }
}

#[test]
fn it_needs_no_privileges_and_no_second_cpu() {
    isolated(&[], || {
        process::confine_process_to(&process::allowed_cpus()[..1]);
        with_limit(RLIMIT_NPROC, 10_000, || {
            for runtime in [Runtime::new().unwrap(), eager(1).build().unwrap()] {
                STALLS.into_iter().for_each(|how| get_past(&runtime, how));
            }
        });
    });
}

#[test]
fn it_sends_no_signal_and_survives_a_filter_that_forbids_scheduling_calls() {
    isolated(&[], || {
        use libc::{SYS_rt_tgsigqueueinfo, SYS_sched_setaffinity, SYS_tgkill};
        use libc::{SYS_sched_setattr, SYS_sched_setscheduler, SYS_setpriority};
        let signals = [SYS_rt_tgsigqueueinfo, SYS_tgkill];
        let others =
            [SYS_sched_setattr, SYS_sched_setscheduler, SYS_setpriority, SYS_sched_setaffinity];
        for call in signals.into_iter().chain(others) {
            seccomp::forbid(call, None, libc::SECCOMP_RET_KILL_PROCESS);
        }
        for runtime in [fixed(2), eager(1).build().unwrap()] {
            STALLS.into_iter().for_each(|how| get_past(&runtime, how));
        }
    });
}

#[test]
fn it_works_where_membarrier_is_refused() {
    isolated(&[], || {
        seccomp::forbid(libc::SYS_membarrier, None, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
        STALLS.into_iter().for_each(|how| get_past(&one_core(), how));
    });
}

#[test]
fn it_is_off_with_light_threads_on_one_core_or_when_turned_off() {
    let never = |count| cores(count, count).takeover_after(None);
    for (settings, count) in
        [(support::light(cores(1, 1)), 1), (never(2), 2), (never(1).independent_threads(true), 1)]
    {
        let runtime = settings.build().unwrap();
        let stalls = stall(&runtime, Stall::Blocked, 4);
        stalls.await_started(count);
        sleep(A_WHILE);
        assert_eq!((stalls.started(), runtime.metrics().takeovers()), (count, 0));
    }
}

#[test]
fn work_for_a_core_follows_the_core_and_a_started_light_thread_waits_for_its_kernel_thread() {
    for how in STALLS {
        let (runtime, stalls) = (one_core(), Stalls::default());
        let (handle, place) = (runtime.handle(), || (kernel_thread(), current_core()));
        let (report, reported) = mpsc::channel();
        let job = stalls.job(how);
        let light = support::light_thread()
            .spawn_on(&handle, move || {
                let (for_core, follower) =
                    (Builder::new().on_core(0).independent(), report.clone());
                support::light_thread()
                    .spawn(move || {
                        for_core.spawn(move || follower.send(place())).unwrap();
                        job();
                    })
                    .unwrap();
                report.send(place()).unwrap();
                arachne::block();
                kernel_thread()
            })
            .unwrap();
        let (first, after) = (reported.recv().unwrap(), reported.recv().unwrap());
        assert!(
            after.0 != first.0 && after.1 == first.1 && after.1.is_some(),
            "{first:?} {after:?}"
        );
        light.thread().signal();
        drop(stalls);
        assert_eq!(light.join().unwrap(), first.0);
    }
}

#[test]
fn light_threads_for_one_core_share_one_kernel_thread() {
    let (runtime, stalls) = (one_core(), Stalls::default());
    let on_core = |job: Box<dyn FnOnce() + Send>| {
        let thread = support::light_thread().on_core(0);
        thread.spawn_on(&runtime.handle(), || (job(), kernel_thread()).1).unwrap()
    };
    let first = on_core(Box::new(stalls.job(Stall::Blocked)));
    stalls.await_started(1);
    let second = on_core(Box::new(|| ()));
    let spare = runtime.block_on(runtime.spawn_task(async { kernel_thread() })).unwrap();
    assert!(!second.is_finished());
    drop(stalls);
    let [first, second] = [first, second].map(|thread| thread.join().unwrap());
    assert!(first == second && first != spare);
}

#[test]
fn a_kernel_thread_gets_its_worker_back_for_its_light_threads() {
    let runtime = support::light(eager(1)).build().unwrap();
    runtime.run(|| {
        let own = kernel_thread();
        let spare = task::spawn(async { kernel_thread() });
        hold_until("a spare has run the task", || spare.is_finished());
        assert_ne!(arachne::wait(spare).unwrap(), own);
        while arachne::wait(task::spawn(async { kernel_thread() })).unwrap() != own {}
    });
}

#[test]
fn a_light_thread_does_not_wait_for_a_long_turn_on_another_kernel_thread() {
    let (runtime, first) = (support::light(eager(1)).build().unwrap(), Stalls::default());
    let (job, (report, reported)) = (first.job(Stall::Blocked), mpsc::channel());
    let on_first = runtime.spawn(move || {
        job();
        report.send(()).unwrap();
        arachne::block();
    });
    first.await_started(1);
    let (second, sleeper) = (Stalls::default(), on_first.thread());
    let (job, (go, goes)) = (second.job(Stall::Computing), arachne::sync::channel::oneshot());
    // It starts on the spare, which so has as many light threads as the first runner, and keeps the worker.
    let on_spare = runtime.spawn(move || (goes.recv(), sleeper.signal(), job()).1);
    runtime.run(|| ());
    drop(first);
    reported.recv().unwrap();
    sleep(A_WHILE);
    go.send(()).unwrap();
    hold_until("the woken thread has run", || on_first.is_finished());
    drop(second);
    on_spare.join().unwrap();
}

#[test]
fn work_keeps_its_order() {
    let (runtime, stalls, order) =
        (one_core(), Stalls::default(), Arc::new(Mutex::new(Vec::new())));
    for number in 0..200 {
        let (order, job) = (Arc::clone(&order), stalls.job(Stall::Blocked));
        runtime.spawn_task(async move {
            order.lock().unwrap().push(number);
            if number % 20 == 0 {
                job();
            }
        });
    }
    hold_until("all have started", || order.lock().unwrap().len() == 200);
    assert!(order.lock().unwrap().is_sorted(), "{order:?}");
}

#[test]
fn a_turn_that_has_lost_its_worker_can_make_every_call() {
    let runtime = one_core();
    let without_worker = |call: fn()| {
        runtime.run(|| {
            let other = task::spawn(async {});
            hold_until("a spare has run the task", || other.is_finished());
            call();
        });
    };
    without_worker(|| arachne::sleep(Duration::from_millis(1)));
    without_worker(|| assert_eq!(arachne::spawn(|| 7).join().unwrap(), 7));
    without_worker(|| assert!(current_core().is_some() && arachne::admit().is_ok()));
    without_worker(|| assert_eq!(arachne::wait(task::spawn_local(async { 7 })).unwrap(), 7));
    without_worker(|| {
        let (sender, receiver) = mpsc::channel();
        assert_eq!(arachne::join(move || receiver.recv(), || sender.send(7)).0, Ok(7));
    });
    without_worker(|| {
        let (reader, writer) = UnixStream::pair().unwrap();
        task::spawn(async move { writer.write_async(b"web").await });
        assert_eq!(arachne::wait(reader.read_async(&mut [0; 8])).unwrap(), 3);
    });
    await_all_work(&runtime);
}

#[test]
fn a_thread_whose_turns_keep_being_long_is_left_to_the_kernel_until_they_are_short() {
    let runtime =
        cores(1, 1).independent_threads(true).takeover_after(Some(A_WHILE)).build().unwrap();
    let takeovers = || runtime.metrics().takeovers();
    let wait_for_neighbour = || {
        let neighbour = task::spawn(async { kernel_thread() });
        hold_until("the neighbour has run", || neighbour.is_finished());
        sleep(A_WHILE);
        arachne::yield_now();
    };
    runtime.run(|| {
        (0..5).for_each(|_| wait_for_neighbour());
        assert_eq!(takeovers(), 1);
        (0..100).for_each(|_| arachne::yield_now());
        wait_for_neighbour();
        assert_eq!(takeovers(), 2);
    });
}

#[test]
fn a_pin_follows_the_worker() {
    let (runtime, stalls) = (eager(1).pin(true).build().unwrap(), Stalls::default());
    let is_pinned = |thread| process::cpus_allowed_for(thread).len() == 1;
    let (job, (report, reported)) = (stalls.job(Stall::Computing), mpsc::channel());
    runtime.spawn_task(async move { (report.send(kernel_thread()), job()) });
    let stuck = reported.recv().unwrap();
    let spare = || runtime.block_on(runtime.spawn_task(async { kernel_thread() })).unwrap();
    hold_until("the spare is pinned", || is_pinned(spare()));
    assert!(!is_pinned(stuck) || process::allowed_cpus().len() == 1);
}

#[test]
fn a_runner_that_is_only_descheduled_is_not_taken_over() {
    isolated(&[], || {
        process::confine_process_to(&process::allowed_cpus()[..1]);
        let (runtime, hogs) =
            (cores(1, 1).takeover_after(Some(A_WHILE / 6)).build().unwrap(), Stalls::default());
        let short = || runtime.spawn_task(async { compute_for(Duration::from_micros(20)) });
        let takeovers_after_batch = || {
            let tasks: Vec<_> = (0..2000).map(|_| short()).collect();
            tasks.into_iter().for_each(|task| arachne::wait(task).unwrap());
            runtime.metrics().takeovers()
        };
        // An emulator translates code at its first use, under a lock on which the runner would really sleep.
        let before = takeovers_after_batch();
        (0..8).for_each(|_| drop(std::thread::spawn(hogs.job(Stall::Computing))));
        assert_eq!(takeovers_after_batch(), before);
    });
}

/// Runs the job at its first sample.
struct Slow(Option<Box<dyn FnOnce() + Send>>);
impl Policy for Slow {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        DefaultPolicy::default().start(plan)
    }

    fn sample(&mut self, _: &Sample, _: &mut Plan) {
        if let Some(job) = self.0.take() {
            job();
        }
    }
}

#[test]
fn a_slow_policy_does_not_hold_it_up() {
    let policy = Stalls::default();
    let slow = Slow(Some(Box::new(policy.job(Stall::Blocked))));
    let runtime = cores(1, 1).independent_threads(true).policy(slow).build().unwrap();
    hold_until("the policy is stuck", || runtime.run(|| policy.started() == 1));
    STALLS.into_iter().for_each(|how| get_past(&runtime, how));
    drop(policy);
}

#[test]
fn workers_that_ask_a_slow_policy_for_a_core_do_not_pile_up() {
    isolated(&[], || {
        let (policy, is_done) = (Stalls::default(), AtomicBool::new(false));
        let slow = Slow(Some(Box::new(policy.job(Stall::Blocked))));
        let runtime = cores(1, 2).policy(slow).build().unwrap();
        hold_until("the policy is stuck", || runtime.run(|| policy.started() == 1));
        let threads = runtime.run(|| {
            arachne::scope(|scope| {
                for _ in 0..16 {
                    scope.spawn(|| {
                        while !is_done.load(SeqCst) {
                            arachne::yield_now()
                        }
                    });
                }
                arachne::sleep(A_WHILE * 10);
                is_done.store(true, SeqCst);
                process::threads_but_donors()
            })
        });
        drop(policy);
        assert!(threads < 40, "{threads}");
    });
}

#[test]
fn an_exclusive_thread_is_never_taken_over() {
    // With a threshold this long, no other turn is taken over by bad luck.
    let runtime = cores(1, 2).takeover_after(Some(A_WHILE * 10)).build().unwrap();
    let (stalls, handle) = (Stalls::default(), runtime.handle());
    let job = stalls.job(Stall::Computing);
    let spawn_and_stall = move || (arachne::spawn(|| ()), job()).0;
    let tenant = Builder::new().class(Class::EXCLUSIVE).spawn_on(&handle, spawn_and_stall).unwrap();
    stalls.await_started(1);
    (0..15).for_each(|_| (runtime.run(|| ()), sleep(A_WHILE)).0);
    assert_eq!(runtime.metrics().takeovers(), 0);
    drop(stalls);
    tenant.join().unwrap().join().unwrap();
}

#[test]
fn a_delegate_still_runs_one_call_at_a_time() {
    static IS_INSIDE: AtomicBool = AtomicBool::new(false);
    let slowly = |count: &mut u32| {
        assert!(!IS_INSIDE.swap(true, SeqCst));
        if (*count).is_multiple_of(2) {
            sleep(A_WHILE / 30)
        } else {
            compute_for(A_WHILE / 30)
        }
        *count += 1;
        IS_INSIDE.store(false, SeqCst);
    };
    for build in [|| Delegate::designated(1, 0), || Delegate::flat(|_| 0)] {
        eager(2).independent_threads(true).build().unwrap().run(|| {
            let delegate = build().unwrap();
            let shard = delegate.shard(0);
            arachne::scope(|scope| {
                (0..8).for_each(|_| drop(scope.spawn(|| (0..5).for_each(|_| shard.call(slowly)))));
            });
            assert_eq!(shard.call(|count| *count), 40);
        });
    }
}

#[test]
fn spares_retire_leave_nothing_behind_and_come_back() {
    isolated(&[], || {
        for runtime in [|| fixed(2), || eager(2).build().unwrap()].into_iter().map(|it| it()) {
            let levels = || (process::threads_but_donors(), process::descriptors());
            let (at_first, workers) = (levels(), runtime.metrics().workers().len());
            for _ in 0..2 {
                let stalls = stall(&runtime, Stall::Blocked, 40);
                stalls.await_started(40);
                drop(stalls);
                assert_eq!(runtime.metrics().workers().len(), workers);
                hold_until("they have retired", || {
                    let (threads, descriptors) = levels();
                    threads <= at_first.0 && descriptors <= at_first.1
                });
            }
            hold_until("nothing wakes for 1.2 s", || {
                let before = process::arachne_sleeps();
                sleep(Duration::from_millis(1200));
                process::arachne_sleeps() == before
            });
        }
    });
}

#[test]
fn a_spare_outlives_a_child_that_would_be_killed_when_it_exits() {
    use std::os::unix::process::CommandExt;
    let runtime = eager(1).build().unwrap();
    let stalls = stall(&runtime, Stall::Blocked, 1);
    let mut command = std::process::Command::new("sleep");
    // SAFETY: `prctl` is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let mut child = runtime.run(|| command.arg("1.5").spawn().unwrap());
    drop(stalls);
    assert!(child.wait().unwrap().success());
}

#[test]
fn any_number_of_jobs_may_block_and_then_cost_no_wake_ups() {
    isolated(&[], || {
        let runtime = cores(1, 2).stall_after(Duration::MAX).build().unwrap();
        let stalls = stall(&runtime, Stall::Blocked, 600);
        stalls.await_started(600);
        hold_until("nothing wakes for half a second", || {
            let before = process::arachne_sleeps();
            sleep(Duration::from_millis(500));
            process::arachne_sleeps() == before
        });
        drop(stalls);
        await_all_work(&runtime);
    });
}

#[test]
fn any_number_of_jobs_may_compute() {
    let runtime = fixed(2);
    let stalls = stall(&runtime, Stall::Computing, 12);
    stalls.await_started(12);
    assert_eq!(runtime.run(|| 7), 7);
}

#[test]
fn without_a_kernel_thread_work_waits_and_that_is_logged() {
    isolated(&[], || {
        let (log, runtime) = (support::log::capture(), eager(1).build().unwrap());
        let stalls = with_limit(RLIMIT_NPROC, 1, || {
            let stalls = stall(&runtime, Stall::Blocked, 3);
            hold_until("the limit is logged", || log.text().contains("ulimit -u"));
            assert!(stalls.started() < 3);
            stalls
        });
        stalls.await_started(3);
    });
}

#[test]
fn long_jobs_finish_however_much_short_work_there_is() {
    let (runtime, is_over) = (eager(1).build().unwrap(), Arc::new(AtomicBool::new(false)));
    for is_over in [&is_over; 4].map(Arc::clone) {
        runtime.spawn_task(async move {
            while !is_over.load(SeqCst) {
                task::yield_now().await;
            }
        });
    }
    let jobs: Vec<_> = (0..12).map(|_| runtime.spawn(|| compute_for(A_WHILE / 10))).collect();
    hold_until("they have finished", || jobs.iter().all(arachne::JoinHandle::is_finished));
    is_over.store(true, SeqCst);
    assert!(runtime.metrics().takeovers() > 0);
}

#[test]
fn a_job_that_is_taken_over_with_a_lock_or_inside_malloc_deadlocks_nothing() {
    isolated(&[("MALLOC_ARENA_MAX", "1")], || {
        static LOCK: Mutex<u32> = Mutex::new(0);
        let allocate =
            |times| (0..times).for_each(|it| drop(black_box(vec![0u8; 4000 + it % 999])));
        let runtime = eager(1).build().unwrap();
        for round in 1..=20 {
            let long = runtime.spawn(move || (LOCK.lock(), allocate(20_000)).1);
            let short = move || (allocate(10), *LOCK.lock().unwrap() += 1).1;
            let short: Vec<_> = (0..5).map(|_| runtime.spawn(short)).collect();
            short.into_iter().chain([long]).for_each(|thread| thread.join().unwrap());
            assert_eq!(*LOCK.lock().unwrap(), 5 * round);
        }
        assert!(runtime.metrics().takeovers() > 0);
    });
}

#[test]
fn shutdown_works_in_the_middle_of_a_takeover() {
    isolated(&[], || {
        for how in STALLS {
            let runtime = eager(1).build().unwrap();
            let stalls = stall(&runtime, how, 3);
            stalls.await_started(3);
            let never = runtime.spawn_task(std::future::pending::<()>());
            runtime.shutdown_timeout(A_WHILE);
            assert!(arachne::wait(never).unwrap_err().is_cancelled());
            drop(stalls);
            hold_until("every thread has ended", || process::arachne_threads().is_empty());
        }
    });
}

#[test]
fn work_that_waits_after_its_worker_has_stopped_is_cancelled() {
    let (runtime, stalls) = (eager(1).build().unwrap(), Stalls::default());
    let job = stalls.job(Stall::Blocked);
    let late = runtime.spawn_task(async { (job(), std::future::pending::<()>().await).1 });
    stalls.await_started(1);
    runtime.run(|| ());
    runtime.shutdown_timeout(Duration::ZERO);
    drop(stalls);
    hold_until("it has ended", || late.is_finished());
    assert!(arachne::wait(late).unwrap_err().is_cancelled());
}

#[test]
fn a_local_task_is_dropped_at_shutdown_by_the_runner_that_has_lost_its_worker() {
    let (runtime, stalls) = (support::light(eager(1)).build().unwrap(), Stalls::default());
    let (job, (held, dropped)) = (stalls.job(Stall::Blocked), mpsc::channel::<()>());
    let spawner = runtime.spawn(move || {
        drop(task::spawn_local(async move { (std::future::pending::<()>().await, held).0 }));
        arachne::yield_now();
        job();
    });
    stalls.await_started(1);
    runtime.run(|| ());
    drop(stalls);
    spawner.join().unwrap();
    runtime.shutdown_timeout(Duration::ZERO);
    assert_eq!(dropped.recv_timeout(support::PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn with_takeover_off_it_never_calls_membarrier() {
    isolated(&[], || {
        seccomp::forbid(libc::SYS_membarrier, None, libc::SECCOMP_RET_KILL_PROCESS);
        assert_eq!(cores(2, 2).takeover_after(None).build().unwrap().run(|| 7), 7);
    });
}

#[test]
fn a_checkpoint_lets_a_neighbour_run() {
    serial().run(|| {
        let neighbour = arachne::spawn(|| arachne::sleep(A_WHILE / 30));
        while !neighbour.is_finished() {
            arachne::checkpoint();
        }
        let neighbour = task::spawn(time::sleep(A_WHILE / 30));
        let looping = task::spawn(async move {
            while !neighbour.is_finished() {
                task::checkpoint().await;
            }
            arachne::checkpoint();
        });
        let panic = arachne::wait(looping).unwrap_err().into_panic();
        assert!(support::message(&*panic).contains("task::checkpoint().await"));
    });
    arachne::checkpoint();
}

#[test]
fn a_checkpoint_reads_the_clock_whatever_calls_come_between() {
    serial().run(|| {
        let lock = arachne::sync::Mutex::new(());
        // A slow machine can only make more of the checkpoints yield.
        let yields = (0..200).filter(|_| {
            let neighbour = task::spawn(async {});
            drop(lock.lock());
            support::spin_for(Duration::from_micros(25));
            arachne::checkpoint();
            neighbour.is_finished()
        });
        assert!(yields.count() > 150);
    });
}
