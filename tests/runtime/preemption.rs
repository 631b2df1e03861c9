//! Preemption lets work past a long turn, and the preempted thread notices nothing.

use std::cell::Cell;
use std::collections::HashMap;
use std::hint::{black_box, spin_loop};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{panic, ptr};

use arachne::policy::InvalidSetting;
use arachne::{Builder, Error, JoinHandle, Priority, Runtime, RuntimeBuilder, current_core};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use support::child::isolated;
use support::process::{self, kernel_thread};
use support::{PATIENCE, compute_for, cores, hold_until, tools};

const SHORTEST: Duration = Duration::from_micros(50);

fn preempting(count: usize) -> RuntimeBuilder {
    cores(count, count).independent_threads(true).preempt_after(SHORTEST)
}

/// Threads that compute until this is dropped.
struct Hogs {
    stop: Arc<AtomicBool>,
    rounds: Arc<[AtomicUsize]>,
}

impl Hogs {
    fn start(runtime: &Runtime, count: usize, builder: impl Fn() -> Builder) -> Hogs {
        let hogs = Hogs { stop: Arc::default(), rounds: (0..count).map(|_| 0.into()).collect() };
        for index in 0..count {
            let (stop, rounds) = (Arc::clone(&hogs.stop), Arc::clone(&hogs.rounds));
            let hog = move || {
                while !stop.load(SeqCst) {
                    rounds[index].fetch_add(1, SeqCst);
                }
            };
            builder().spawn_on(&runtime.handle(), hog).unwrap();
        }
        hogs
    }

    fn await_progress_of_each(&self) {
        for rounds in &*self.rounds {
            let before = rounds.load(SeqCst);
            hold_until("it has run", || rounds.load(SeqCst) > before);
        }
    }
}

impl Drop for Hogs {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
    }
}

/// Calls `step` over and over in long turns, on more threads than cores, until they have been preempted often.
fn stress(runtime: &Runtime, step: impl Fn(usize) + Sync) {
    let (handle, began) = (runtime.handle(), Instant::now());
    let enough = handle.metrics().preemptions() + 300;
    while handle.metrics().preemptions() < enough {
        assert!(began.elapsed() < PATIENCE, "{:?}", handle.metrics());
        let work = |number| {
            let began = Instant::now();
            while began.elapsed() < Duration::from_millis(10) {
                step(number);
            }
        };
        runtime.run(|| arachne::scope(|all| (0..6).for_each(|it| _ = all.spawn(move || work(it)))));
    }
}

/// A busy machine can strand a thread, which then leaves the worker, so this tries until `attempt` has had no such luck.
fn eventually(mut attempt: impl FnMut(&Runtime) -> bool) {
    hold_until("an attempt has succeeded", || attempt(&preempting(1).build().unwrap()));
}

#[test]
fn bad_settings_are_refused() {
    let refusal = |builder: RuntimeBuilder| match builder.build() {
        Err(Error::InvalidSetting(refusal @ InvalidSetting { .. })) => refusal.to_string(),
        other => panic!("{other:?}"),
    };
    for slice in [Duration::ZERO, SHORTEST - Duration::from_nanos(1)] {
        let text = refusal(preempting(1).preempt_after(slice));
        assert!(text.contains("preempt_after") && text.contains("at least 50 µs"), "{text}");
    }
    assert!(refusal(preempting(1).takeover_after(None)).contains("needs takeover"));
    for slice in [Duration::MAX, Duration::from_secs(1 << 33)] {
        let runtime = preempting(1).preempt_after(slice).build().unwrap();
        Hogs::start(&runtime, 2, Builder::new).await_progress_of_each();
    }
}

#[test]
fn new_work_a_timer_and_a_socket_get_past_a_long_turn_on_its_own_kernel_thread() {
    for priority in [Priority::Low, Priority::Normal, Priority::High] {
        eventually(|runtime| {
            let worker = runtime.run(kernel_thread);
            let (mut ours, mut theirs) = arachne::net::UnixStream::pair().unwrap();
            let reader = runtime.spawn(move || {
                std::io::Read::read_exact(&mut ours, &mut [0]).unwrap();
                arachne::sleep(Duration::from_millis(1));
                kernel_thread()
            });
            let hogs = Hogs::start(runtime, 1, || Builder::new().priority(priority));
            hogs.await_progress_of_each();
            std::io::Write::write_all(&mut theirs, b"!").unwrap();
            let threads = [reader.join().unwrap(), runtime.run(kernel_thread)];
            hogs.await_progress_of_each();
            threads == [worker; 2] && runtime.metrics().preemptions() >= 3
        });
    }
}

#[test]
fn preempted_threads_finish_oldest_first() {
    hold_until("an attempt has succeeded", || {
        let runtime = preempting(1).preempt_after(4 * SHORTEST).build().unwrap();
        let order = Mutex::new(Vec::new());
        stress(&runtime, |_| ());
        let before = runtime.metrics().preemptions();
        let job = |number| {
            compute_for(Duration::from_millis(3) - number * Duration::from_micros(500));
            order.lock().unwrap().push(number);
        };
        runtime.run(|| arachne::scope(|all| (0..4).for_each(|it| _ = all.spawn(move || job(it)))));
        order.into_inner().unwrap() == [0, 1, 2, 3] && runtime.metrics().preemptions() >= before + 4
    });
}

#[test]
fn preempted_threads_of_any_priority_keep_a_share_beside_endless_fresh_work() {
    for priority in [Priority::Low, Priority::Normal] {
        eventually(|runtime| {
            let stop = Arc::new(AtomicBool::new(false));
            let is_stopped = Arc::clone(&stop);
            let flood = move || {
                (0..)
                    .take_while(|_| !is_stopped.load(SeqCst))
                    .for_each(|_: u64| arachne::yield_now())
            };
            Builder::new().priority(Priority::High).spawn_on(&runtime.handle(), flood).unwrap();
            let long =
                || (kernel_thread(), compute_for(Duration::from_millis(10)), kernel_thread());
            let long = Builder::new().priority(priority).spawn_on(&runtime.handle(), long);
            let (first, (), last) = long.unwrap().join().unwrap();
            stop.store(true, SeqCst);
            first == last && runtime.metrics().preemptions() > 10
        });
    }
}

#[test]
fn more_endless_threads_than_may_be_preempted_all_run() {
    let runtime = preempting(1).build().unwrap();
    let hogs = Hogs::start(&runtime, 40, Builder::new);
    hogs.await_progress_of_each();
    hogs.await_progress_of_each();
    assert!(runtime.metrics().workers().iter().all(|worker| worker.waiting <= 32));
    assert!(runtime.metrics().takeovers() > 0 && runtime.run(|| true));
}

#[test]
fn long_threads_get_another_core() {
    let runtime = preempting(1).max_cores(2).build().unwrap();
    let _hogs = Hogs::start(&runtime, 3, Builder::new);
    hold_until("there are two", || runtime.metrics().cores() == 2);
}

#[test]
fn a_thread_moves_with_its_thread_locals_errno_and_registers() {
    thread_local!(static OWN: Cell<usize> = const { Cell::new(0) });
    let sums = |seed: usize| {
        let mut lanes = [seed as f64; 32];
        (0..2000)
            .for_each(|it| lanes.iter_mut().for_each(|lane| *lane = *lane * 0.99 + f64::from(it)));
        lanes
    };
    let (expected, has_moved) = (Vec::from_iter((0..6).map(sums)), AtomicBool::new(false));
    let runtime = preempting(2).build().unwrap();
    hold_until("a thread has moved", || {
        stress(&runtime, |number| {
            let core = current_core();
            OWN.set(number);
            nix::errno::Errno::set_raw(number as i32);
            assert_eq!(sums(black_box(number)), expected[number]);
            assert_eq!((OWN.get(), nix::errno::Errno::last_raw()), (number, number as i32));
            has_moved.fetch_or(current_core() != core, SeqCst);
        });
        has_moved.load(SeqCst)
    });
}

#[test]
fn a_thread_that_was_sent_to_a_core_stays_there() {
    let runtime = preempting(2).build().unwrap();
    let core = Builder::new()
        .on_core(0)
        .spawn_on(&runtime.handle(), current_core)
        .unwrap()
        .join()
        .unwrap()
        .unwrap();
    hold_until("they have been preempted", || {
        let stay = move || (0..200_000).all(|_| current_core() == Some(core));
        let spawn = |_| Builder::new().on_core(0).spawn_on(&runtime.handle(), stay).unwrap();
        let threads: Vec<JoinHandle<_>> = (0..4).map(spawn).collect();
        assert!(threads.into_iter().all(|thread| thread.join().unwrap()));
        runtime.metrics().preemptions() > 100
    });
}

#[test]
fn threads_allocate_under_each_allocator() {
    if std::env::var_os("ARACHNE_TEST_RUNNER").is_some() {
        return eprintln!("skipped: the allocators are not installed for the emulated machine");
    }
    ["jemalloc", "mimalloc"].into_iter().for_each(tools::require);
    for preload in ["", "libjemalloc.so.2", "libmimalloc.so.2"] {
        // With one arena and no cache, every thread and worker needs the same lock.
        let tunables = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0";
        let shared = [("GLIBC_TUNABLES", tunables), ("MALLOC_CONF", "narenas:1,tcache:false")];
        isolated(&[("LD_PRELOAD", preload), shared[0], shared[1]], || {
            for count in [1, 2] {
                let runtime = preempting(count).build().unwrap();
                // A trace makes the workers allocate too.
                let _trace = runtime.handle().trace();
                stress(&runtime, |number| {
                    let blocks = [24, 700, 9000].map(|size| black_box(vec![number as u8; size]));
                    assert!(blocks.iter().all(|block| block[block.len() - 1] == number as u8));
                });
            }
        });
    }
}

#[test]
fn threads_hold_and_spin_on_locks() {
    let (of_std, of_ours) = (Mutex::new(0), arachne::sync::Mutex::new(0));
    let (spinning, flag) = (arachne::sync::SpinLock::new(0), AtomicBool::new(false));
    let (steps, under_flag) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let slowly = |count: usize| (compute_for(Duration::from_micros(5)), count + 1).1;
    let add = |count: &mut usize| *count = slowly(*count);
    for count in [1, 2] {
        stress(&preempting(count).build().unwrap(), |_| {
            add(&mut of_std.lock().unwrap());
            add(&mut of_ours.lock());
            add(&mut spinning.lock());
            while flag.swap(true, SeqCst) {
                spin_loop();
            }
            under_flag.store(slowly(under_flag.load(SeqCst)), SeqCst);
            flag.store(false, SeqCst);
            steps.fetch_add(1, SeqCst);
        });
    }
    let counts =
        [*of_std.lock().unwrap(), *of_ours.lock(), *spinning.lock(), under_flag.into_inner()];
    assert_eq!(counts, [steps.into_inner(); 4]);
}

#[test]
fn threads_call_the_runtime() {
    let ((sender, receiver), runtime) =
        (arachne::sync::channel::bounded(64), preempting(2).build().unwrap());
    let delegate = runtime.run(|| arachne::delegate::Delegate::designated(0, 0).unwrap());
    let steps = AtomicUsize::new(0);
    stress(&runtime, |number| {
        drop(arachne::spawn(|| ()));
        drop(arachne::task::spawn(arachne::time::sleep(Duration::from_micros(10))));
        sender.try_send(number).unwrap();
        delegate.send(|count| *count += 1);
        let half = || (compute_for(Duration::from_micros(30)), number).1;
        assert_eq!(arachne::join(half, half), (number, number));
        assert!(receiver.try_recv().unwrap() < 6);
        steps.fetch_add(1, SeqCst);
    });
    assert_eq!(delegate.call(|count| *count), steps.into_inner());
}

#[test]
fn threads_print_and_panic() {
    let run = || {
        panic::set_hook(Box::new(|_| assert!(std::thread::panicking())));
        stress(&preempting(2).build().unwrap(), |number| {
            println!("<{number} {number}>");
            let caught = panic::catch_unwind(|| panic::panic_any(number)).unwrap_err();
            assert!(caught.downcast_ref() == Some(&number) && !std::thread::panicking());
        });
    };
    let Some(output) = support::child::output(&[], run) else { return };
    let text = String::from_utf8(output.stdout).unwrap();
    let mut lines = text.lines().filter(|line| line.starts_with('<'));
    assert!(output.status.success() && lines.all(|it| it.len() == 5 && it[1..2] == it[3..4]));
}

#[test]
fn threads_fork() {
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};
    isolated(&[], || {
        stress(&preempting(2).build().unwrap(), |number| {
            (0..2000).for_each(|size| drop(black_box(vec![0u8; size])));
            // SAFETY: the child only allocates, which glibc allows, and exits.
            match unsafe { fork() }.unwrap() {
                // SAFETY: as above.
                ForkResult::Child => unsafe { libc::_exit(black_box(vec![number; 999])[0] as i32) },
                ForkResult::Parent { child } => {
                    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, number as i32)));
                }
            }
        });
    });
}

#[test]
fn a_thread_may_compute_at_the_very_end_of_its_stack() {
    /// Spins without a call, for which there may be no room.
    #[inline(never)]
    fn descend(lowest: usize, rounds: u32) -> u32 {
        let mut count = 0;
        if ptr::from_ref(&count).addr() > lowest {
            return black_box(descend(black_box(lowest), rounds));
        }
        while count < rounds {
            count = black_box(count + 1);
        }
        count
    }
    let end_of_stack = || {
        let (here, maps) = (0, std::fs::read_to_string("/proc/self/maps").unwrap());
        let starts =
            maps.lines().map(|it| usize::from_str_radix(it.split('-').next().unwrap(), 16));
        let mapped = starts.flatten().filter(|&at| at < ptr::from_ref(&here).addr()).max().unwrap();
        // A guard may lie within the mapping, and only the kernel can try it safely.
        let is_readable = |at: usize| {
            // SAFETY: the kernel checks the address, and a mask of no signals is not applied.
            unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1, at, 0, 8) };
            nix::errno::Errno::last() != nix::errno::Errno::EFAULT
        };
        let pages = (mapped..ptr::from_ref(&here).addr()).step_by(4096).rev();
        pages.take_while(|&page| is_readable(page)).last().unwrap()
    };
    let runtime = preempting(1).stack_size(64 << 10).build().unwrap();
    stress(&runtime, |number| {
        let room = [512, 2 << 10, 8 << 10, 20 << 10, 24 << 10, 40 << 10][number];
        assert_eq!(descend(end_of_stack() + room, 300_000), 300_000);
    });
}

#[test]
fn a_preempted_holder_of_a_lock_runs_while_the_worker_waits_for_it() {
    static LOCK: Mutex<()> = Mutex::new(());
    // No takeover can help: the threshold is out of reach.
    let runtime = preempting(1).takeover_after(Some(Duration::from_secs(3600))).build().unwrap();
    let (handle, is_held) = (runtime.handle(), Arc::new(AtomicBool::new(false)));
    let has_locked = Arc::clone(&is_held);
    let holder = runtime.spawn(move || {
        let (_guard, worker) = (LOCK.lock(), kernel_thread());
        has_locked.store(true, SeqCst);
        while kernel_thread() == worker {}
        handle.metrics().preemptions()
    });
    hold_until("it is held", || is_held.load(SeqCst));
    arachne::wait(runtime.spawn_task(async { drop(LOCK.lock()) })).unwrap();
    assert!(holder.join().unwrap() > 0);
}

#[test]
fn a_preempted_thread_is_neither_cancelled_nor_abandoned() {
    let (runtime, lock) = (preempting(1).build().unwrap(), Arc::new(Mutex::new(())));
    let (started, stop) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let spawn = |number| {
        let (lock, started, stop) = (Arc::clone(&lock), Arc::clone(&started), Arc::clone(&stop));
        runtime.spawn(move || {
            let _guard = (number == 0).then(|| lock.lock());
            started.fetch_add(1, SeqCst);
            while !stop.load(SeqCst) {}
            number
        })
    };
    let threads: Vec<_> = (0..4).map(spawn).collect();
    hold_until("all have started", || started.load(SeqCst) == 4);
    threads.iter().for_each(JoinHandle::cancel);
    runtime.shutdown_timeout(Duration::from_millis(10));
    stop.store(true, SeqCst);
    assert_eq!(Vec::from_iter(threads.into_iter().map(|it| it.join().unwrap())), [0, 1, 2, 3]);
    assert!(lock.try_lock().is_ok());
}

static HEARD: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

fn handle(signal: Signal, handler: extern "C" fn(libc::c_int)) -> SigAction {
    let action = SigAction::new(SigHandler::Handler(handler), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: each handler here is async-signal-safe.
    unsafe { sigaction(signal, &action) }.unwrap()
}

extern "C" fn count<const AT: usize>(_: libc::c_int) {
    HEARD[AT].fetch_add(1, SeqCst);
}

#[test]
fn the_programs_handler_gets_its_own_signals_and_no_others_whenever_it_is_installed() {
    isolated(&[], || {
        let runtime = preempting(1).build().unwrap();
        let mut replaced = Vec::new();
        for (at, handler) in [count::<0> as extern "C" fn(_), count::<1>].into_iter().enumerate() {
            replaced.push(handle(Signal::SIGURG, handler));
            stress(&runtime, |_| ());
            (0..10).for_each(|_| nix::sys::signal::raise(Signal::SIGURG).unwrap());
            assert_eq!(HEARD[at].swap(0, SeqCst), 10);
            assert!(HEARD.iter().all(|count| count.load(SeqCst) == 0));
        }
        // SAFETY: it puts back the action that was there when the second handler came.
        unsafe { sigaction(Signal::SIGURG, &replaced[1]) }.unwrap();
        stress(&runtime, |_| ());
        nix::sys::signal::raise(Signal::SIGURG).unwrap();
        assert_eq!(HEARD.each_ref().map(|count| count.load(SeqCst)), [1, 0]);
    });
}

#[test]
fn a_thread_is_not_preempted_in_a_handler_or_with_a_mask_of_its_own() {
    extern "C" fn linger(_: libc::c_int) {
        let before = kernel_thread();
        compute_for(Duration::from_micros(300));
        HEARD[0].fetch_add(usize::from(kernel_thread() != before), SeqCst);
    }
    isolated(&[], || {
        handle(Signal::SIGUSR1, linger);
        // This blocks our signal too, as programs do that wait for theirs on one thread.
        let mut blocked = SigSet::all();
        [Signal::SIGUSR1, Signal::SIGUSR2].into_iter().for_each(|it| blocked.remove(it));
        blocked.thread_block().unwrap();
        stress(&preempting(2).build().unwrap(), |_| {
            let own = SigSet::from(Signal::SIGUSR2);
            assert!(
                !own.thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK)
                    .unwrap()
                    .contains(Signal::SIGUSR2)
            );
            compute_for(Duration::from_micros(100));
            // SAFETY: the signal goes to the calling kernel thread.
            unsafe {
                libc::syscall(libc::SYS_tgkill, libc::getpid(), kernel_thread(), libc::SIGUSR1)
            };
            assert!(SigSet::thread_get_mask().unwrap().contains(Signal::SIGUSR2));
            own.thread_unblock().unwrap();
            compute_for(Duration::from_micros(300));
        });
        assert_eq!(HEARD[0].load(SeqCst), 0);
    });
}

#[test]
fn tasks_light_threads_and_sleepers_get_no_signal_and_an_idle_runtime_never_wakes() {
    isolated(&[], || {
        let runtime = preempting(1).preempt_after(Duration::from_millis(50)).build().unwrap();
        let long = || compute_for(Duration::from_millis(120));
        let light = support::light_thread().spawn_on(&runtime.handle(), long).unwrap();
        let task = runtime.spawn_task(async move { long() });
        let sleeper = runtime.spawn(|| nix::poll::poll(&mut [], 120u8));
        runtime.run(|| (0..20_000).for_each(|_| arachne::spawn(|| ()).join().unwrap()));
        assert!(light.join().is_ok() && arachne::wait(task).is_ok());
        assert_eq!(sleeper.join().unwrap(), Ok(0));
        // The handler is installed with the first signal.
        assert!(matches!(handle(Signal::SIGURG, count::<0>).handler(), SigHandler::SigDfl));
        drop(runtime);

        let runtime = preempting(1).build().unwrap();
        stress(&runtime, |_| ());
        hold_until("nothing wakes", || {
            let before = process::arachne_sleeps();
            std::thread::sleep(Duration::from_millis(300));
            process::arachne_sleeps() == before
        });
        drop(runtime);
        hold_until("its threads have ended", || process::arachne_threads().is_empty());
    });
}

#[test]
fn each_kernel_thread_keeps_its_alternate_stack_when_a_handler_with_no_mask_moves() {
    extern "C" fn linger(_: libc::c_int) {
        let before = kernel_thread();
        compute_for(Duration::from_micros(300));
        HEARD[0].fetch_add(usize::from(kernel_thread() != before), SeqCst);
    }
    isolated(&[], || {
        let action =
            SigAction::new(SigHandler::Handler(linger), SaFlags::SA_NODEFER, SigSet::empty());
        // SAFETY: the handler is async-signal-safe.
        unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
        let (runtime, stacks) = (preempting(2).build().unwrap(), Mutex::new(HashMap::new()));
        hold_until("handlers have moved", || {
            stress(&runtime, |_| {
                let (urgent, mut stack) = (SigSet::from(Signal::SIGURG), MaybeUninit::uninit());
                // SAFETY: the signal goes to a runner, and the second call fills `stack`.
                let (thread, stack) = unsafe {
                    libc::syscall(libc::SYS_tgkill, libc::getpid(), kernel_thread(), libc::SIGUSR1);
                    urgent.thread_block().unwrap();
                    libc::sigaltstack(ptr::null(), stack.as_mut_ptr());
                    (kernel_thread(), stack.assume_init().ss_sp.addr())
                };
                urgent.thread_unblock().unwrap();
                assert_eq!(*stacks.lock().unwrap().entry(thread).or_insert(stack), stack);
            });
            HEARD[0].load(SeqCst) >= 10
        });
    });
}

#[test]
fn setgid_in_a_long_turn_reaches_every_kernel_thread() {
    if !nix::unistd::Uid::effective().is_root() || std::env::var_os("ARACHNE_TEST_RUNNER").is_some()
    {
        return eprintln!("skipped: it needs root, and a real kernel");
    }
    isolated(&[], || {
        let (runtime, last_group) = (preempting(2).build().unwrap(), Mutex::new(1000));
        stress(&runtime, |number| {
            compute_for(Duration::from_micros(200));
            let Some(mut group) = last_group.try_lock().ok().filter(|_| number == 0) else {
                return;
            };
            *group += 1;
            nix::unistd::setegid(nix::unistd::Gid::from_raw(*group)).unwrap();
            for thread in process::kernel_threads() {
                let status = std::fs::read_to_string(format!("/proc/self/task/{thread}/status"));
                let is_right = |it: &str| {
                    it.contains(&format!("Gid:\t0\t{group}\t")) || !it.contains("sleeping")
                };
                assert!(status.as_deref().map_or(true, is_right), "{group}: {status:?}");
            }
        });
    });
}
