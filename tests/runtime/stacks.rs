//! Stack sizes, overflow and exhaustion.

use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;

use arachne::{Builder, Error};
use nix::sys::resource::{Resource, setrlimit};
use support::{child, fixed, hold_until, process};

/// Uses about `kibibytes` of stack.
fn descend(kibibytes: usize) -> u8 {
    let frame = black_box([1u8; 1024]);
    if kibibytes == 0 { 0 } else { descend(kibibytes - 1) ^ black_box(&frame)[0] }
}

fn assert_dies(signal: i32, expected: &[&str], body: fn()) {
    let without_core_file = || {
        setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
        body();
    };
    let output = child::output(&[], without_core_file).expect("the body returned");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.signal(), Some(signal), "{stderr}");
    assert!(expected.iter().all(|text| stderr.contains(text)), "{stderr}");
    assert_eq!(stderr.contains("arachne: thread"), expected.contains(&"stack_size"));
}

#[test]
fn a_thread_gets_the_stack_that_it_or_its_runtime_asks_for() {
    assert_eq!(arachne::run(|| descend(901)), 1);
    let deep = Builder::new().stack_size(16 << 20);
    assert_eq!(fixed(1).run(|| deep.spawn(|| descend(4001)).unwrap().join().unwrap()), 1);
    let runtime = support::cores(1, 1).stack_size(16 << 20).build().unwrap();
    assert_eq!(runtime.run(|| descend(4001)), 1);
}

#[test]
fn endless_recursion_aborts_and_names_the_thread_and_the_setting() {
    assert_dies(libc::SIGABRT, &["'burrower'", "256 KiB", "stack_size", file!()], || {
        let burrower = support::light_thread().name("burrower");
        fixed(1).run(|| burrower.spawn(|| descend(usize::MAX)).unwrap().join().unwrap());
    });
}

#[test]
fn one_huge_frame_does_too() {
    assert_dies(libc::SIGABRT, &["'<unnamed>'", "stack_size"], || {
        fixed(1).run(|| black_box(&[black_box(0u8); 8 << 20]).len());
    });
}

#[test]
fn an_overflow_of_an_os_thread_is_still_rusts_to_report() {
    assert_dies(libc::SIGABRT, &["has overflowed its stack"], || {
        let _runtime = fixed(1);
        descend(usize::MAX);
    });
}

#[test]
fn another_fault_in_a_thread_is_a_plain_crash() {
    assert_dies(libc::SIGSEGV, &[], || {
        // SAFETY: none; the process is meant to die here.
        fixed(1).run(|| unsafe { black_box(std::ptr::dangling_mut::<u64>()).write_volatile(1) });
    });
}

#[test]
fn threads_wait_for_stacks_and_fallible_spawns_fail_until_some_end() {
    child::isolated(&[], || {
        let runtime = support::cores(1, 1).stack_size(1 << 30).build().unwrap();
        let (handle, limit) = (runtime.handle(), process::memory("VmSize") + (7 << 29));
        setrlimit(Resource::RLIMIT_AS, limit, limit).unwrap();
        let threads: Vec<_> = (0..8).map(|_| runtime.spawn(arachne::block)).collect();
        let try_one = || Builder::new().spawn_on(&handle, || ());
        hold_until("stacks run out", || matches!(try_one(), Err(Error::StacksExhausted)));
        assert!(try_one().unwrap_err().to_string().contains("vm.max_map_count"));
        assert!(handle.try_spawn(|| ()).is_err());

        threads.iter().for_each(|thread| thread.thread().signal());
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        hold_until("spawns succeed again", || try_one().is_ok());
    });
}

#[test]
fn a_stack_freed_on_one_worker_serves_a_thread_starved_on_another() {
    child::isolated(&[], || {
        let runtime = support::cores(2, 2).stack_size(1 << 30).build().unwrap();
        let on = |core| Builder::new().on_core(core).spawn_on(&runtime.handle(), || ()).unwrap();
        let limit = process::memory("VmSize") + (3 << 29);
        setrlimit(Resource::RLIMIT_AS, limit, limit).unwrap();
        assert!(on(0).join().is_ok() && on(1).join().is_ok());
    });
}

#[test]
fn surplus_stacks_return_their_memory() {
    child::isolated(&[], || {
        let runtime = fixed(1);
        let before = process::memory("RssAnon");
        let all = arachne::sync::Barrier::new(2001);
        runtime.run(|| {
            arachne::scope(|scope| {
                for _ in 0..2000 {
                    scope.spawn(|| (descend(32), all.wait(), all.wait()));
                }
                all.wait();
                assert!(process::memory("RssAnon") > before + (60 << 20));
                all.wait();
            });
        });
        hold_until("the memory is back", || process::memory("RssAnon") < before + (10 << 20));
    });
}
