//! A forked child never hangs, never runs its parent's work, and never disturbs its parent.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arachne::delegate::Delegate;
use arachne::net::UnixStream;
use arachne::signal::{Signal, Signals};
use arachne::{Builder, Error};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, alarm, fork};
use support::child::isolated;
use support::{PATIENCE, fixed, message, serial};

const BRIEFLY: Duration = Duration::from_millis(5);

/// Runs `body` in a forked child. The parent's copy of what it owns is returned.
fn in_child<F: FnOnce()>(body: F) -> F {
    // SAFETY: the process's other threads are Arachne's, which is what is being tested.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
            body
        }
        ForkResult::Child => {
            alarm::set(PATIENCE.as_secs() as u32);
            let has_failed = catch_unwind(AssertUnwindSafe(body)).is_err();
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(has_failed.into()) }
        }
    }
}

#[track_caller]
fn assert_refused<T>(call: impl FnOnce() -> T) {
    let panic = catch_unwind(AssertUnwindSafe(call)).err().expect("it should panic");
    assert!(message(&*panic).contains("parent process"), "{}", message(&*panic));
}

fn use_a_new_runtime() {
    let runtime = fixed(2);
    runtime.block_on(arachne::time::sleep(BRIEFLY));
    let (mut reader, mut writer) = UnixStream::pair().unwrap();
    runtime.spawn(move || (arachne::sleep(BRIEFLY), writer.write_all(b"x")));
    assert_eq!(runtime.run(|| reader.read(&mut [0])).unwrap(), 1);
    assert_eq!(runtime.spawn_blocking(|| 7).join().unwrap(), 7);
}

#[test]
fn what_a_child_inherits_fails_at_once_and_it_can_build_its_own() {
    isolated(&[], || {
        use_a_new_runtime();
        let runtime = fixed(2);
        let (handle, thread) = (runtime.handle(), runtime.spawn(arachne::block));
        let task = runtime.spawn_task(std::future::pending::<()>());
        let delegate = runtime.run(|| Delegate::designated(0, ()).unwrap());
        let _inherited = in_child(|| {
            assert!(matches!(Builder::new().spawn_on(&handle, || ()), Err(Error::Forked)));
            assert_refused(|| runtime.run(|| ()));
            assert_refused(|| runtime.spawn_task(async {}));
            assert_refused(|| {
                runtime.spawn_blocking(|| ()).join().map_err(std::panic::resume_unwind)
            });
            assert_refused(|| runtime.metrics());
            assert_refused(|| delegate.call(|()| ()));
            assert!(thread.join().is_err() && arachne::wait(task).is_err());
            drop(runtime);
            use_a_new_runtime();
        });
        assert_eq!(handle.spawn(|| 1).join().unwrap(), 1);
    });
}

#[test]
fn a_threads_child_runs_none_of_its_neighbours() {
    static LAST_RAN_IN: AtomicU32 = AtomicU32::new(0);
    isolated(&[], || {
        serial().run(|| {
            arachne::task::spawn(async {
                loop {
                    LAST_RAN_IN.store(std::process::id(), SeqCst);
                    arachne::task::yield_now().await;
                }
            });
            let _ = in_child(|| {
                arachne::yield_now();
                arachne::sleep(BRIEFLY);
                arachne::wait(arachne::time::sleep(BRIEFLY));
                assert_refused(|| arachne::spawn(|| ()));
                use_a_new_runtime();
                assert_ne!(LAST_RAN_IN.load(SeqCst), std::process::id());
            });
        });
    });
}

#[test]
fn an_independent_threads_child_can_reuse_its_workers_stack_and_return() {
    isolated(&[], || {
        let fork_and_return = || {
            // SAFETY: as in `in_child`.
            let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
                alarm::set(PATIENCE.as_secs() as u32);
                // These get the stacks and thread-locals of the parent's kernel threads.
                let threads = [(); 32]
                    .map(|()| std::thread::spawn(|| _ = std::hint::black_box([0xAAu8; 256 << 10])));
                threads.into_iter().for_each(|thread| thread.join().unwrap());
                use_a_new_runtime();
                return;
            };
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        };
        let runtime = fixed(1);
        let thread = Builder::new().independent().spawn_on(&runtime.handle(), fork_and_return);
        thread.unwrap().join().unwrap();
    });
}

#[test]
fn a_childs_drops_and_signals_do_not_reach_its_parent() {
    isolated(&[], || {
        let (runtime, (reader, mut writer)) = (fixed(1), UnixStream::pair().unwrap());
        let (reader, signals) = (std::sync::Arc::new(reader), Signals::termination().unwrap());
        let waiting = std::sync::Arc::clone(&reader);
        let waiter = runtime.spawn(move || (&*waiting).read(&mut [0]));
        runtime.run(|| ());
        let _ = in_child(|| {
            // SAFETY: the child never uses the socket again, and the other owner is not there.
            drop(unsafe { std::ptr::read(&raw const *reader) });
            nix::sys::signal::raise(nix::sys::signal::SIGTERM).unwrap();
            assert_eq!(signals.recv().unwrap(), Signal::Terminate);
        });
        writer.write_all(b"x").unwrap();
        assert_eq!(waiter.join().unwrap().unwrap(), 1);
        assert!(arachne::wait(arachne::time::timeout(BRIEFLY, signals.recv_async())).is_err());
    });
}
