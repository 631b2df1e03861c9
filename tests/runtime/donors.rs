//! Donors, live and threadless, and threads that run on OS threads of their own.

use std::cell::Cell;
use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use arachne::sync::{Barrier, Semaphore};
use arachne::{Builder, Runtime};
use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Gid, Uid, fork, getresuid, setegid, setresuid, setuid};
use support::child::{self, isolated};
use support::crowd::{Crowd, is_threadless};
use support::process::{self, kernel_thread, with_limit};
use support::{cores, hold_until};

const LENDING: [(&str, &str); 1] = [("ARACHNE_OS_THREADS", "0")];
const OWN_THREADS: [(&str, &str); 1] = [("ARACHNE_OS_THREADS", " Yes")];

fn runtime() -> Runtime {
    cores(2, 2).independent_threads(true).build().unwrap()
}

/// Runs `test` in a process of its own, as a thread on each kind of donor.
fn on_both_kinds(test: fn()) {
    isolated(&LENDING, || {
        let runtime = runtime();
        runtime.run(|| (assert!(!is_threadless()), test()));
        let _crowd = Crowd::on_every_live_donor(&runtime);
        runtime.run(|| (assert!(is_threadless()), test()));
    });
}

#[test]
fn twenty_thousand_threads_have_about_a_thousand_kernel_threads_and_all_retire() {
    const THREADS: usize = 20_000;
    static DESTROYED: AtomicUsize = AtomicUsize::new(0);
    struct Own(Cell<usize>);
    impl Drop for Own {
        fn drop(&mut self) {
            assert!(arachne::Handle::try_current().is_err());
            DESTROYED.fetch_add(1, SeqCst);
        }
    }
    thread_local!(static OWN: Own = const { Own(Cell::new(0)) });
    isolated(&LENDING, || {
        let (runtime, barrier) = (runtime(), &Barrier::new(THREADS + 1));
        runtime.run(|| {
            arachne::scope(|scope| {
                for number in 0..THREADS {
                    scope.spawn(move || {
                        OWN.with(|own| own.0.set(number));
                        barrier.wait();
                        barrier.wait();
                        assert_eq!(OWN.with(|own| own.0.get()), number);
                    });
                }
                barrier.wait();
                assert!(process::kernel_threads().len() <= 1200);
                barrier.wait();
            });
        });
        hold_until("the surplus has retired", || DESTROYED.load(SeqCst) >= THREADS - 10);
        runtime.run(|| assert!(!is_threadless(), "the live ones were kept"));
        drop(runtime);
        hold_until("all have retired", || DESTROYED.load(SeqCst) == THREADS);
        hold_until("every thread has ended", || process::arachne_threads().is_empty());
    });
}

#[test]
fn the_c_library_works() {
    on_both_kinds(|| {
        Errno::set_raw(1234);
        arachne::yield_now();
        assert_eq!(Errno::last_raw(), 1234);
        assert!(std::net::ToSocketAddrs::to_socket_addrs("localhost:1").unwrap().next().is_some());
        assert_eq!(std::thread::spawn(|| 7).join().unwrap(), 7);
        assert!(std::process::Command::new("/bin/true").status().unwrap().success());
        nix::sys::signal::raise(nix::sys::signal::Signal::SIGWINCH).unwrap();
        // SAFETY: the name is a C string, and the library's constructors are harmless.
        assert!(!unsafe { libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW) }.is_null());
        let cpus = process::allowed_cpus();
        for &cpu in &cpus {
            let on_cpu = || (process::confine_to(&[cpu]), nix::sched::sched_getcpu()).1;
            assert_eq!((on_cpu(), process::confine_to(&cpus)).0, Ok(cpu));
        }
    });
}

#[test]
fn a_recursive_mutex_tells_every_thread_from_every_other() {
    static mut MUTEX: libc::pthread_mutex_t = libc::PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    // SAFETY: the mutex is initialised, and only its holder unlocks it.
    let try_lock = || unsafe { libc::pthread_mutex_trylock(&raw mut MUTEX) };
    isolated(&LENDING, || {
        let runtime = runtime();
        let _crowd = Crowd::on_every_live_donor(&runtime);
        runtime.run(|| {
            assert_eq!([try_lock(), try_lock()], [0, 0]);
            let all_started = Barrier::new(2000);
            let rival = || (all_started.wait(), assert_eq!(try_lock(), libc::EBUSY));
            arachne::scope(|scope| (0..2000).for_each(|_| drop(scope.spawn(rival))));
            assert_eq!(std::thread::spawn(try_lock).join().unwrap(), libc::EBUSY);
        });
    });
}

#[test]
fn a_forked_child_carries_on_and_can_build_a_runtime() {
    // SAFETY: the process's other threads are Arachne's, which is what is being tested.
    on_both_kinds(|| match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 42)));
        }
        ForkResult::Child => {
            let has_live_donor = runtime().run(|| !is_threadless());
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(if has_live_donor { 42 } else { 1 }) }
        }
    });
}

#[test]
fn an_overflow_is_reported_on_each_kind_of_donor() {
    fn descend(depth: usize) -> u8 {
        let frame = std::hint::black_box([1u8; 1024]);
        if depth == 0 { 0 } else { descend(depth - 1) ^ std::hint::black_box(&frame)[0] }
    }
    for setting in [LENDING, OWN_THREADS] {
        let overflow = || {
            setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
            let runtime = runtime();
            let lends = std::env::var("ARACHNE_OS_THREADS").unwrap() == "0";
            let _crowd = lends.then(|| Crowd::on_every_live_donor(&runtime));
            runtime.run(|| descend(usize::MAX));
        };
        let output = child::output(&setting, overflow).expect("the body returned");
        let report = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{report}");
        assert!(report.contains("2048 KiB") && report.contains(file!()), "{report}");
    }
}

/// The line of each kernel thread's status that begins with `field`.
fn in_each_status(field: &str) -> HashSet<String> {
    let status = |thread| std::fs::read_to_string(format!("/proc/self/task/{thread}/status"));
    let line = |status: String| status.lines().find(|it| it.starts_with(field)).map(str::to_owned);
    process::kernel_threads().into_iter().flat_map(status).filter_map(line).collect()
}

#[test]
fn setuid_reaches_every_kernel_thread_exactly_once_while_all_donors_are_lent() {
    if !Uid::effective().is_root() {
        return eprintln!("Skipped: it needs root.");
    }
    on_both_kinds(|| {
        let [root, user] = [0, 1000].map(Uid::from_raw);
        setresuid(user, user, root).unwrap();
        // A second call would be privileged, and so change the real id too.
        setuid(root).unwrap();
        assert_eq!(getresuid().unwrap().real, user);
        hold_until("all agree", || {
            in_each_status("Uid:") == ["Uid:\t1000\t0\t0\t0".to_owned()].into()
        });
        setresuid(root, root, root).unwrap();
    });
}

#[test]
fn setgid_goes_on_working_while_donors_lose_and_regain_their_kernel_threads() {
    isolated(&LENDING, || {
        let (is_over, own) = (AtomicBool::new(false), Gid::effective());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    setegid(own).unwrap();
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
            });
            // Few are then live, so that each call is short, and most are made threadless.
            let limit = if Uid::effective().is_root() { 64 } else { u64::MAX };
            let _ = setrlimit(Resource::RLIMIT_NPROC, limit, limit);
            for _ in 0..5 {
                let runtime = runtime();
                drop((Crowd::of(&runtime, 1200), runtime));
            }
            is_over.store(true, SeqCst);
        });
    });
}

#[test]
fn threads_that_wait_do_not_use_up_a_low_process_limit() {
    if !Uid::effective().is_root() {
        return eprintln!("Skipped: it needs root, to become a user who has no other process.");
    }
    isolated(&LENDING, || {
        setuid(Uid::from_raw(23_457)).unwrap();
        with_limit(Resource::RLIMIT_NPROC, 100, || {
            let runtime = runtime();
            let _crowd = Crowd::of(&runtime, 3000);
            assert!(
                std::thread::spawn(|| ()).join().is_ok() && process::kernel_threads().len() < 70
            );
        });
    });
}

#[test]
fn fallible_spawns_name_the_limit_while_no_donor_can_be_made_and_then_recover() {
    for setting in [LENDING, OWN_THREADS] {
        isolated(&setting, || {
            let (runtime, release) = (runtime(), &*Box::leak(Box::new(Semaphore::new(0))));
            let spawn =
                || Builder::new().spawn_on(&runtime.handle(), || release.acquire().forget());
            let mut threads = Vec::new();
            with_limit(Resource::RLIMIT_NPROC, 1, || {
                let refusal = loop {
                    match spawn() {
                        Ok(thread) => threads.push(thread),
                        Err(error) => break error.to_string(),
                    }
                };
                assert!(refusal.contains("ulimit -u"), "{refusal}");
                assert!(runtime.handle().try_spawn(|| ()).is_err());
                assert!(
                    support::light_thread()
                        .spawn_on(&runtime.handle(), || ())
                        .unwrap()
                        .join()
                        .is_ok()
                );
            });
            hold_until("spawns succeed again", || spawn().map(|it| threads.push(it)).is_ok());
            release.add_permits(threads.len());
            assert!(threads.into_iter().all(|thread| thread.join().is_ok()));
        });
    }
}

#[test]
fn a_destructor_that_waits_for_a_new_thread_does_not_stop_donors_being_made() {
    static IS_WAITING: AtomicBool = AtomicBool::new(false);
    static GO_ON: Semaphore = Semaphore::new(0);
    struct Waits;
    impl Drop for Waits {
        fn drop(&mut self) {
            IS_WAITING.store(true, SeqCst);
            drop(GO_ON.acquire());
        }
    }
    thread_local!(static OWN: Waits = const { Waits });
    let (runtime, all_started) = (runtime(), Barrier::new(50));
    let use_own = || OWN.with(|_| _ = all_started.wait());
    runtime.run(|| arachne::scope(|scope| (0..50).for_each(|_| drop(scope.spawn(use_own)))));
    hold_until("a donor is retiring", || IS_WAITING.load(SeqCst));
    drop(Crowd::of(&runtime, 300));
    GO_ON.add_permits(1);
}

#[test]
fn where_no_pointer_is_lent_each_thread_has_an_os_thread_and_that_is_logged_once() {
    isolated(&OWN_THREADS, || {
        let (log, seen) = (support::log::capture(), Mutex::new(HashSet::new()));
        for runtime in [runtime(), runtime()] {
            let all_started = Barrier::new(20);
            let check = || {
                let own = kernel_thread();
                all_started.wait();
                assert!(kernel_thread() == own && seen.lock().unwrap().insert(own));
            };
            runtime.run(|| arachne::scope(|scope| (0..20).for_each(|_| drop(scope.spawn(check)))));
        }
        assert_eq!(log.text().matches("OS thread of its own").count(), 1, "{}", log.text());
    });
}

#[test]
fn the_child_of_a_local_task_runs_neither_its_host_nor_its_siblings() {
    on_both_kinds(|| {
        // SAFETY: the child only exits.
        let forker = arachne::task::spawn_local(async { unsafe { fork() }.unwrap() });
        let parent = std::process::id();
        let sibling = arachne::task::spawn_local(async move {
            (std::process::id() != parent).then(std::process::abort);
        });
        let Ok(ForkResult::Parent { child }) = arachne::wait(forker) else { std::process::abort() };
        arachne::wait(sibling).unwrap();
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    });
}
