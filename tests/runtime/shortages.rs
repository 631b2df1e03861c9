//! A shortage of threads, descriptors or mappings is named, and does no lasting harm.

use std::io::{Read, Write};
use std::process::Command;
use std::time::Duration;

use arachne::net::{TcpListener, TcpStream, UnixStream};
use arachne::policy::FixedPolicy;
use arachne::signal::Signals;
use arachne::{Builder, Class, Error, Runtime};
use nix::sys::resource::Resource::{self, RLIMIT_AS, RLIMIT_NOFILE, RLIMIT_NPROC};
use support::child::isolated;
use support::process::{self, with_limit};
use support::{cores, fixed, hold_until, seccomp};

type Outcome = Result<(), String>;
type Acquire = fn(&Runtime) -> Outcome;

fn outcome<T, E: ToString>(result: Result<T, E>) -> Outcome {
    result.map(drop).map_err(|error| error.to_string())
}

/// Everything that acquires a thread, a descriptor or a mapping.
const ACQUISITIONS: &[(&str, Acquire)] = &[
    ("build", |_| outcome(Runtime::new())),
    ("exclusive", |it| {
        outcome(Builder::new().class(Class::EXCLUSIVE).spawn_on(&it.handle(), || ()))
    }),
    ("large stack", |it| {
        outcome(Builder::new().independent().stack_size(64 << 20).spawn_on(&it.handle(), || ()))
    }),
    ("blocking job", |it| {
        it.spawn_blocking(|| ()).join().map_err(|it| it.downcast::<Error>().unwrap().to_string())
    }),
    ("file", |it| outcome(it.block_on(arachne::fs::read_async("/dev/null")))),
    ("child", |it| outcome(it.block_on(arachne::process::status_async(Command::new("/bin/true"))))),
    ("signals", |_| outcome(Signals::termination())),
    ("connect", |it| {
        let listener = TcpListener::bind("127.0.0.1:0").map_err(|error| error.to_string())?;
        outcome(it.block_on(TcpStream::connect_async(listener.local_addr().unwrap())))
    }),
];

/// What needs nothing that a running runtime does not have already.
fn use_what_is_there(runtime: &Runtime, (reader, writer): &(UnixStream, UnixStream)) {
    const BRIEFLY: Duration = Duration::from_millis(2);
    runtime.block_on(arachne::time::sleep(BRIEFLY));
    runtime.block_on(runtime.spawn_task(arachne::time::sleep(BRIEFLY))).unwrap();
    let (mut reader, mut writer) = (reader, writer);
    runtime.handle().enter(|| {
        arachne::scope(|scope| {
            scope.spawn(move || (arachne::sleep(BRIEFLY), writer.write_all(&[1]).unwrap()));
            assert_eq!(reader.read(&mut [0]).unwrap(), 1);
        })
    });
}

fn assert_recovers(resource: Resource, limit: fn() -> u64, named: &[&str], failing: &[&str]) {
    isolated(&[], || {
        let (runtime, pair) = (fixed(2), UnixStream::pair().unwrap());
        (0..2).for_each(|core| {
            Builder::new().on_core(core).spawn_on(&runtime.handle(), || ()).unwrap().join().unwrap()
        });
        with_limit(resource, limit(), || {
            for (name, acquire) in ACQUISITIONS {
                let outcome = acquire(&runtime);
                assert_eq!(outcome.is_err(), failing.contains(name), "{name}: {outcome:?}");
                let Err(error) = outcome else { continue };
                assert!(named.iter().any(|limit| error.contains(limit)), "{name}: {error}");
            }
            use_what_is_there(&runtime, &pair);
        });
        for (name, acquire) in ACQUISITIONS {
            assert_eq!(acquire(&runtime), Ok(()), "{name}");
        }
        use_what_is_there(&runtime, &pair);
    });
}

#[test]
fn of_threads() {
    let failing = ["build", "exclusive", "large stack", "blocking job", "file", "child"];
    assert_recovers(RLIMIT_NPROC, || 1, &["ulimit -u"], &failing);
}

#[test]
fn of_descriptors() {
    let failing = ["build", "exclusive", "file", "signals", "connect"];
    assert_recovers(RLIMIT_NOFILE, || 3, &["ulimit -n", "Too many open files"], &failing);
}

#[test]
fn of_address_space() {
    let failing = ["build", "exclusive", "large stack", "blocking job", "file", "child"];
    assert_recovers(RLIMIT_AS, || process::memory("VmSize") + (1 << 20), &["ulimit -v"], &failing);
}

#[test]
fn a_wait_that_cannot_be_watched_for_long_names_the_limit() {
    isolated(&[], || {
        let (mut reader, _writer) = UnixStream::pair().unwrap();
        let error = with_limit(RLIMIT_NPROC, 1, || reader.read(&mut [0])).unwrap_err();
        assert!(error.to_string().contains("ulimit -u"), "{error}");
    });
}

#[test]
fn a_runtime_that_cannot_start_a_worker_grows_once_it_can() {
    isolated(&[], || {
        let (log, runtime) = (support::log::capture(), cores(1, 8).build().unwrap());
        let busy = || async {
            loop {
                std::thread::sleep(Duration::from_micros(100));
                arachne::task::yield_now().await;
            }
        };
        with_limit(RLIMIT_NPROC, 1, || {
            (0..100).for_each(|_| drop(runtime.spawn_task(busy())));
            hold_until("it holds a core for each worker", || runtime.metrics().cores() == 2);
            runtime.run(|| arachne::sleep(Duration::from_millis(50)));
            assert_eq!(runtime.metrics().cores(), 2);
        });
        hold_until("it has grown", || runtime.metrics().cores() > 2);
        let log = log.text();
        let refusals: Vec<_> = log.lines().filter(|it| it.contains("another core")).collect();
        assert!(matches!(refusals[..], [only] if only.contains("ulimit -u")), "{log}");
    });
}

#[test]
fn a_runtime_has_the_threads_and_descriptors_of_the_cores_that_it_holds() {
    isolated(&[], || {
        let cost = |runtime: Runtime| {
            runtime.run(|| ());
            (process::threads_but_donors(), process::descriptors())
        };
        let at_first = process::kernel_threads().len();
        let two = cost(cores(2, 2).policy(FixedPolicy::new()).build().unwrap());
        hold_until("its threads have ended", || process::kernel_threads().len() == at_first);
        assert_eq!(cost(cores(1, 512).build().unwrap()), two);
    });
}

#[test]
fn stacks_leave_mappings_for_the_heap_on_a_kernel_without_guard_regions() {
    const MADV_GUARD_INSTALL: u32 = 102;
    let most = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let most: usize = most.trim().parse().unwrap();
    if most > 100_000 {
        return eprintln!("Skipped: vm.max_map_count is too high to reach.");
    }
    isolated(&[], || {
        let invalid = libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32;
        seccomp::forbid(libc::SYS_madvise, Some(MADV_GUARD_INSTALL), invalid);
        fixed(1).run(|| {
            let start = || (Builder::new().spawn(arachne::block), arachne::yield_now()).0;
            let threads: Vec<_> = std::iter::repeat_with(start).map_while(Result::ok).collect();
            assert!((most / 3..most / 2).contains(&threads.len()), "{}", threads.len());
            let others = (0..100).map(|_| std::thread::spawn(|| vec![0u8; 1 << 20]));
            others.collect::<Vec<_>>().into_iter().for_each(|it| drop(it.join().unwrap()));
            threads.iter().for_each(|thread| thread.thread().signal());
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        });
    });
}
