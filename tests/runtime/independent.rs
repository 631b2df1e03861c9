//! Code that was written for a pool of OS threads works in independent threads.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arachne::sync::{Barrier, Semaphore};
use arachne::{Builder, Runtime};
use nix::errno::Errno;
use nix::sys::pthread::pthread_self;
use nix::sys::resource::Resource::RLIMIT_NPROC;
use nix::unistd::{Gid, setegid};
use support::child::isolated;
use support::process::{self, kernel_thread, with_limit};
use support::random_policy::RandomPolicy;
use support::stall::{STALLS, Stalls};
use support::{cores, fixed, hold_until};

const BRIEFLY: Duration = Duration::from_micros(50);

fn independent(count: usize) -> Runtime {
    cores(count, count).independent_threads(true).build().unwrap()
}

/// A runtime whose cores keep coming and going.
fn restless() -> Runtime {
    cores(0, 3).policy(RandomPolicy::new(1)).independent_threads(true).build().unwrap()
}

fn move_to_another_worker() {
    let first = kernel_thread();
    while kernel_thread() == first {
        arachne::sleep(BRIEFLY);
    }
}

fn run_many(runtime: &Runtime, count: usize, body: impl Fn(usize) + Sync) {
    let body = &body;
    runtime.run(|| arachne::scope(|it| (0..count).for_each(|n| drop(it.spawn(move || body(n))))));
}

#[test]
fn every_safe_way_to_start_a_thread_gives_an_independent_one() {
    use arachne::stage::Stage;
    // A light thread's identity is its worker's.
    let is_independent = || std::thread::current().name().is_none();
    let mut policy = arachne::policy::StagePolicy::default();
    let stage = Stage::add(&mut policy, "stage").unwrap();
    let runtime = Runtime::builder().independent_threads(false).policy(policy).build().unwrap();
    assert!(runtime.spawn(is_independent).join().unwrap() && arachne::run(is_independent));
    runtime.run(|| {
        assert!(is_independent() && stage.run(is_independent));
        assert!(arachne::try_spawn(is_independent).unwrap().join().unwrap());
        assert!(Builder::new().spawn(is_independent).unwrap().join().unwrap());
        assert!(arachne::scope(|scope| scope.spawn(is_independent).join().unwrap()));
        assert!(arachne::join(arachne::yield_now, is_independent).1);
        assert!(!support::light_thread().spawn(is_independent).unwrap().join().unwrap());
        assert!(
            support::light_thread().independent().spawn(is_independent).unwrap().join().unwrap()
        );
    });
    let light = || support::light(Runtime::builder());
    light().independent_threads(false).build().unwrap().run(|| {
        assert!(!is_independent() && !arachne::join(arachne::yield_now, is_independent).1);
        let halves = move || arachne::join(arachne::yield_now, is_independent).1;
        assert!(Builder::new().independent().spawn(halves).unwrap().join().unwrap());
    });
    assert!(light().independent_threads(true).build().unwrap().run(is_independent));
}

#[test]
fn a_call_that_need_not_wait_switches_only_once_the_turn_has_been_long() {
    let runtime = cores(1, 1).independent_threads(true).takeover_after(None).build().unwrap();
    runtime.run(|| {
        let lock = arachne::sync::Mutex::new(());
        let start = std::time::Instant::now();
        arachne::yield_now();
        let neighbour = arachne::spawn(std::time::Instant::now);
        while !neighbour.is_finished() {
            drop(lock.lock());
        }
        // The turn may be counted from an upkeep just before it.
        assert!(neighbour.join().unwrap() - start >= Duration::from_micros(100));
    });
}

#[test]
fn thread_locals_and_identity_go_with_the_thread() {
    thread_local!(static OWN: Rc<Cell<usize>> = Rc::default());
    run_many(&restless(), 16, |number| {
        let identity = || (std::thread::current().id(), pthread_self(), arachne::current().id());
        let (own, at_first) = (OWN.with(Rc::clone), identity());
        for _ in 0..5 {
            own.set(number);
            move_to_another_worker();
            Errno::set_raw(1000 + number as i32);
            arachne::yield_now();
            assert_eq!(Errno::last_raw(), 1000 + number as i32);
            assert!(OWN.with(|it| Rc::ptr_eq(it, &own) && it.get() == number));
            assert_eq!(identity(), at_first);
        }
    });
}

#[test]
fn a_thread_that_unwinds_does_not_poison_its_neighbours_mutex() {
    struct YieldOnDrop;
    impl Drop for YieldOnDrop {
        fn drop(&mut self) {
            arachne::block();
        }
    }
    cores(1, 1).takeover_after(None).build().unwrap().run(|| {
        let lock = Mutex::new(());
        let held = lock.lock();
        let fail = || {
            let _guard = YieldOnDrop;
            std::panic::resume_unwind(Box::new(()))
        };
        let failing = Builder::new().independent().spawn(fail).unwrap();
        arachne::yield_now();
        drop(held);
        failing.thread().signal();
        assert!(failing.join().is_err() && !lock.is_poisoned());
    });
}

#[test]
fn a_takeover_frees_one_that_has_started() {
    for how in STALLS {
        let (runtime, stalls) = (support::light(cores(1, 1)).build().unwrap(), Stalls::default());
        let wait = || (kernel_thread(), arachne::block(), kernel_thread());
        let thread = Builder::new().independent().spawn_on(&runtime.handle(), wait).unwrap();
        runtime.spawn(stalls.job(how));
        stalls.await_started(1);
        thread.thread().signal();
        assert!(thread.join().is_ok() && runtime.metrics().takeovers() > 0);
    }
}

#[test]
fn they_leave_a_worker_that_has_lost_its_core() {
    let runtime = cores(1, 3).independent_threads(true).takeover_after(None).build().unwrap();
    let (pause, resume, homes) = (Barrier::new(13), Barrier::new(13), Mutex::new(Vec::new()));
    run_many(&runtime, 13, |number| {
        while runtime.metrics().cores() < 2 {
            (support::spin_for(BRIEFLY), arachne::yield_now()).1
        }
        pause.wait();
        while number == 0 && runtime.metrics().cores() > 1 {
            arachne::sleep(BRIEFLY * 200);
        }
        resume.wait();
        homes.lock().unwrap().push(arachne::current_core());
    });
    assert!(homes.lock().unwrap().iter().all(Option::is_some), "{homes:?}");
}

#[test]
fn a_std_mutex_can_be_held_across_a_block_however_many_rivals_wait_for_it() {
    const RIVALS: usize = 1000;
    let (count, waiting) = (Mutex::new(0), AtomicUsize::new(0));
    let holds = Semaphore::new(0);
    run_many(&independent(1), 1 + RIVALS, |number| {
        if number > 0 {
            drop(holds.acquire());
            waiting.fetch_add(1, SeqCst);
        }
        let mut count = count.lock().unwrap();
        *count += 1;
        holds.add_permits(1);
        while waiting.load(SeqCst) < RIVALS {
            arachne::sleep(BRIEFLY * 200);
        }
    });
    assert_eq!(*count.lock().unwrap(), 1 + RIVALS);
}

#[test]
fn surplus_thread_locals_are_destroyed_and_the_rest_at_shutdown() {
    static LIVE: AtomicUsize = AtomicUsize::new(0);
    struct Counted;
    impl Drop for Counted {
        fn drop(&mut self) {
            LIVE.fetch_sub(1, SeqCst);
        }
    }
    thread_local!(static OWN: Counted = (LIVE.fetch_add(1, SeqCst), Counted).1);
    isolated(&[], || {
        let (runtime, all_started) = (independent(2), Barrier::new(100));
        run_many(&runtime, 100, |_| OWN.with(|_| _ = all_started.wait()));
        hold_until("only a reserve is left", || LIVE.load(SeqCst) <= 6);
        drop(runtime);
        hold_until("none is left", || LIVE.load(SeqCst) == 0);
        hold_until("every thread has ended", || process::arachne_threads().is_empty());
    });
}

#[test]
fn without_a_kernel_thread_one_waits_for_another_to_end() {
    isolated(&[], || {
        let (log, runtime) = (support::log::capture(), independent(1));
        let ended = Arc::new(AtomicUsize::new(0));
        with_limit(RLIMIT_NPROC, 1, || {
            for ended in [&ended; 20].map(Arc::clone) {
                runtime.spawn(move || (arachne::sleep(BRIEFLY * 20), ended.fetch_add(1, SeqCst)));
            }
            hold_until("all have run", || ended.load(SeqCst) == 20);
        });
        assert!(log.text().contains("ulimit -u"), "{}", log.text());
    });
}

#[test]
fn credentials_change_in_every_kernel_thread() {
    if !nix::unistd::geteuid().is_root() {
        return eprintln!("Skipped: it needs root.");
    }
    let groups = || {
        let status = |thread| std::fs::read_to_string(format!("/proc/self/task/{thread}/status"));
        let group = |status: String| {
            let line = status.lines().find(|line| line.starts_with("Gid:"))?;
            line.split('\t').nth(2)?.parse::<u32>().ok().filter(|_| status.contains("arachne-"))
        };
        process::kernel_threads().into_iter().flat_map(status).filter_map(group).collect::<Vec<_>>()
    };
    isolated(&[], || {
        let (runtime, stalls) = (independent(2), Stalls::default());
        STALLS.into_iter().for_each(|how| drop(runtime.spawn(stalls.job(how))));
        stalls.await_started(2);
        for group in 1000..1010 {
            let change = || setegid(Gid::from_raw(group)).unwrap();
            if group % 2 == 0 {
                runtime.run(change)
            } else {
                change()
            }
            // One that has begun to exit is left as it is.
            hold_until("all have it", || groups().iter().all(|&it| it == group));
        }
    });
}

#[test]
fn credentials_change_while_other_signals_arrive() {
    use nix::sys::signal::{SigHandler, Signal, signal};
    extern "C" fn ignore(_: libc::c_int) {}
    isolated(&[], || {
        // SAFETY: the handler does nothing.
        unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(ignore)) }.unwrap();
        let (runtime, own) = (independent(1), nix::unistd::getegid());
        let worker = runtime.run(kernel_thread);
        let changes = runtime.spawn(move || (0..2000).try_for_each(|_| setegid(own)));
        while !changes.is_finished() {
            // SAFETY: it takes no pointers.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), worker, libc::SIGUSR1) };
        }
        assert_eq!(changes.join().unwrap(), Ok(()));
    });
}

#[test]
fn sched_getcpu_gives_the_cpu_that_it_runs_on() {
    let cpus = process::allowed_cpus();
    independent(1).run(|| {
        for &cpu in cpus.iter().chain(&cpus) {
            process::confine_to(&[cpu]);
            assert_eq!(nix::sched::sched_getcpu(), Ok(cpu));
        }
    });
}

#[test]
fn it_can_start_threads_and_processes_and_look_up_names() {
    run_many(&restless(), 4, |number| {
        move_to_another_worker();
        assert_eq!(std::thread::spawn(move || number).join().unwrap(), number);
        assert!(std::process::Command::new("/bin/true").status().unwrap().success());
        assert!(std::net::ToSocketAddrs::to_socket_addrs("localhost:1").unwrap().next().is_some());
        assert_eq!(fixed(1).run(|| number), number);
    });
}
