//! A spare takes over from a job that computes or blocks, and nothing else changes.

use std::hint::black_box;
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::sleep;
use std::time::Duration;

use arachne::delegate::Delegate;
use arachne::net::UnixStream;
use arachne::{Builder, Class, Runtime, RuntimeBuilder, task, time};
use nix::sys::resource::Resource::RLIMIT_NPROC;
use nix::sys::signal::{SigHandler, SigSet, Signal, raise, signal};
use support::child::isolated;
use support::process::{self, kernel_thread, with_limit};
use support::stall::{STALLS, Stall, Stalls};
use support::{compute_for, cores, fixed, hold_until, seccomp, serial};

const MAX_SPARES: usize = 256;
/// Many times the longest threshold. A test that waits this long for nothing to happen cannot fail by
/// being slow.
const A_WHILE: Duration = Duration::from_millis(30);

fn full_form(count: usize) -> RuntimeBuilder {
    cores(count, count).takeover_after(Some(Duration::from_micros(100)))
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
    for settings in [cores(2, 2), cores(0, 2), full_form(1), full_form(2).pin(true)] {
        let runtime = settings.build().unwrap();
        STALLS.into_iter().for_each(|how| get_past(&runtime, how));
    }
}

#[test]
fn it_needs_no_privileges_and_no_second_cpu() {
    isolated(&[], || {
        process::confine_process_to(&process::allowed_cpus()[..1]);
        with_limit(RLIMIT_NPROC, 10_000, || {
            for runtime in [Runtime::new().unwrap(), full_form(1).build().unwrap()] {
                STALLS.into_iter().for_each(|how| get_past(&runtime, how));
            }
        });
    });
}

#[test]
fn the_default_form_sends_no_signal_and_sets_no_scheduling_attribute() {
    isolated(&[], || {
        use libc::{SYS_rt_tgsigqueueinfo, SYS_tgkill};
        use libc::{SYS_sched_setattr, SYS_sched_setscheduler, SYS_setpriority};
        let signals = [SYS_rt_tgsigqueueinfo, SYS_tgkill];
        for call in
            [&signals[..], &[SYS_sched_setattr, SYS_sched_setscheduler, SYS_setpriority]].concat()
        {
            seccomp::forbid(call, None, libc::SECCOMP_RET_KILL_PROCESS);
        }
        let runtime = fixed(2);
        STALLS.into_iter().for_each(|how| get_past(&runtime, how));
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
fn work_for_a_core_and_started_threads_stay_with_their_worker() {
    for runtime in [fixed(2), full_form(2).build().unwrap()] {
        let on_core = |core| Builder::new().on_core(core);
        let (handle, stalls) = (runtime.handle(), Stalls::default());
        let started =
            on_core(0).spawn_on(&handle, || (arachne::block(), kernel_thread()).1).unwrap();
        let worker = on_core(0).spawn_on(&handle, kernel_thread).unwrap().join().unwrap();
        (0..2).for_each(|core| drop(on_core(core).spawn_on(&handle, stalls.job(Stall::Blocked))));
        stalls.await_started(2);
        assert_ne!(runtime.spawn(kernel_thread).join().unwrap(), worker);
        started.thread().signal();
        let threads = [started, on_core(0).spawn_on(&handle, kernel_thread).unwrap()];
        sleep(A_WHILE);
        assert!(!threads.iter().any(arachne::JoinHandle::is_finished));
        drop(stalls);
        assert_eq!(threads.map(|thread| thread.join().unwrap()), [worker; 2]);
    }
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
        full_form(2).independent_threads(true).build().unwrap().run(|| {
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
        for runtime in [|| fixed(2), || full_form(2).build().unwrap()].into_iter().map(|it| it()) {
            let levels = || (process::threads_but_donors(), process::descriptors());
            let (at_first, workers) = (levels(), runtime.metrics().workers().len());
            for _ in 0..2 {
                let stalls = stall(&runtime, Stall::Blocked, 40);
                stalls.await_started(40);
                drop(stalls);
                hold_until("no spare is listed", || runtime.metrics().workers().len() == workers);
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
    let runtime = full_form(1).build().unwrap();
    let stalls = stall(&runtime, Stall::Blocked, 1);
    let mut command = std::process::Command::new("sleep");
    // SAFETY: `prctl` is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let mut child = runtime.run(|| command.arg("1.5").spawn().unwrap());
    drop(stalls);
    assert!(child.wait().unwrap().success());
}

#[test]
fn at_the_cap_on_spares_work_waits_and_that_is_logged() {
    isolated(&[], || {
        let (log, runtime) = (support::log::capture(), full_form(1).build().unwrap());
        let stalls = stall(&runtime, Stall::Blocked, MAX_SPARES + 50);
        hold_until("the cap is logged", || log.text().contains("limit of 256 spare workers"));
        stalls.await_started(MAX_SPARES + 1);
        sleep(A_WHILE);
        assert_eq!(stalls.started(), MAX_SPARES + 1);
        drop(stalls);
        await_all_work(&runtime);
        assert_eq!(runtime.metrics().finished() as usize, MAX_SPARES + 50);
    });
}

#[test]
fn without_a_kernel_thread_work_waits_and_that_is_logged() {
    isolated(&[], || {
        let (log, runtime) = (support::log::capture(), full_form(1).build().unwrap());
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
    let (runtime, is_over) = (full_form(1).build().unwrap(), Arc::new(AtomicBool::new(false)));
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
fn a_job_that_is_parked_with_a_lock_or_inside_malloc_deadlocks_nothing() {
    isolated(&[("MALLOC_ARENA_MAX", "1")], || {
        static LOCK: Mutex<u32> = Mutex::new(0);
        let allocate =
            |times| (0..times).for_each(|it| drop(black_box(vec![0u8; 4000 + it % 999])));
        let runtime = full_form(1).build().unwrap();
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
fn a_job_that_is_asleep_in_the_kernel_is_not_interrupted() {
    let runtime = full_form(1).build().unwrap();
    // SAFETY: there are no descriptors to write to.
    let sleeper = runtime.spawn(|| unsafe { libc::poll(std::ptr::null_mut(), 0, 200) });
    while !sleeper.is_finished() {
        runtime.run(|| compute_for(A_WHILE / 100));
    }
    assert_eq!(sleeper.join().unwrap(), 0);
}

#[test]
fn the_programs_handler_gets_its_own_signals_and_no_others() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        CALLS.fetch_add(1, SeqCst);
    }
    isolated(&[], || {
        // The first is installed before the runtime's handler, and the second replaces that. A signal that
        // was already on its way would reach the second, so no runtime is running then.
        for calls in 1..=2 {
            // SAFETY: the handler only counts.
            unsafe { signal(Signal::SIGURG, SigHandler::Handler(count)) }.unwrap();
            let runtime = full_form(1).build().unwrap();
            (0..3).for_each(|_| get_past(&runtime, Stall::Computing));
            runtime.run(|| raise(Signal::SIGURG)).unwrap();
            assert_eq!(CALLS.load(SeqCst), calls);
        }
    });
}

#[test]
fn a_job_that_masks_the_signal_is_sent_none() {
    isolated(&[], || {
        SigSet::from(Signal::SIGURG).thread_block().unwrap();
        seccomp::forbid(libc::SYS_rt_tgsigqueueinfo, None, libc::SECCOMP_RET_KILL_PROCESS);
        get_past(&full_form(1).build().unwrap(), Stall::Computing);
    });
}

#[test]
fn shutdown_works_in_the_middle_of_a_takeover() {
    isolated(&[], || {
        for how in STALLS {
            let runtime = full_form(1).build().unwrap();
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
