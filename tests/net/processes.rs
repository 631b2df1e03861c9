//! Signals and child processes.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use arachne::io::Waitable;
use arachne::signal::{Signal, Signals};
use arachne::{process, wait};
use nix::sys::signal::{self, SigHandler, raise};
use support::bench::runtimes::{on_first_core, pinned};
use support::process::allowed_cpus;
use support::{child, fixed, serial};

#[test]
fn every_listener_hears_a_signal_and_with_none_it_is_fatal_again() {
    let output = child::output(&[], || {
        // SAFETY: it is no handler. A background job starts with this signal ignored.
        unsafe { signal::signal(signal::SIGINT, SigHandler::SigDfl) }.unwrap();
        fixed(1).run(|| {
            let [first, second] = [(); 2].map(|()| Signals::termination().unwrap());
            for (sent, heard) in
                [(signal::SIGINT, Signal::Interrupt), (signal::SIGTERM, Signal::Terminate)]
            {
                arachne::spawn(move || raise(sent).unwrap());
                assert_eq!([first.recv().unwrap(), wait(second.recv_async()).unwrap()], [heard; 2]);
                println!("heard {heard}");
            }
        });
        raise(signal::SIGINT).unwrap();
    });
    let Some(output) = output else { return };
    assert!(String::from_utf8_lossy(&output.stdout).contains("heard SIGINT\nheard SIGTERM"));
    assert_eq!(output.status.signal(), Some(libc::SIGINT));
}

#[test]
fn ctrl_c_completes_on_an_interrupt() {
    child::isolated(&[], || {
        let interrupt = async { raise(signal::SIGINT) };
        let (heard, sent) = wait(futures::future::join(arachne::signal::ctrl_c(), interrupt));
        assert!(heard.is_ok() && sent.is_ok());
    });
}

#[test]
fn ctrl_c_listens_between_the_rounds_of_a_loop_until_it_has_completed() {
    let output = child::output(&[], || {
        assert!(futures::FutureExt::now_or_never(arachne::signal::ctrl_c()).is_none());
        raise(signal::SIGINT).unwrap();
        wait(arachne::signal::ctrl_c()).unwrap();
        println!("heard the first");
        raise(signal::SIGINT).unwrap();
    });
    let Some(output) = output else { return };
    assert!(String::from_utf8_lossy(&output.stdout).contains("heard the first"));
    assert_eq!(output.status.signal(), Some(libc::SIGINT));
}

#[test]
fn a_child_does_not_inherit_a_workers_pin() {
    let count = || {
        let mut command = support::tools::command("nproc");
        command.env_remove("OMP_NUM_THREADS");
        command
    };
    let all = count().output().unwrap().stdout;
    on_first_core(&pinned(1), || {
        assert_eq!(allowed_cpus().len(), 1);
        assert_eq!(process::output(&mut count()).unwrap().stdout, all);
        assert_eq!(wait(process::output_async(count())).unwrap().stdout, all);
    });
}

#[test]
fn a_childs_pipes_and_its_end_block_only_the_thread() {
    let mut cat = support::tools::command("cat");
    serial().run(move || {
        let mut cat = process::spawn(cat.stdin(Stdio::piped()).stdout(Stdio::piped())).unwrap();
        let mut input = Waitable::new(cat.stdin.take().unwrap()).unwrap();
        let output = Waitable::new(cat.stdout.take().unwrap()).unwrap();
        let reader = arachne::spawn(|| std::io::read_to_string(output).unwrap());
        arachne::spawn(move || input.write_all(&[b'x'; 300_000]));
        assert!(process::wait(&mut cat).unwrap().success());
        assert_eq!(reader.join().unwrap().len(), 300_000);
    });
}

#[test]
fn a_flood_of_one_signal_hides_no_other() {
    child::isolated(&[], || {
        let signals = Signals::new([Signal::User1, Signal::Terminate]).unwrap();
        (0..5000).for_each(|_| raise(signal::SIGUSR1).unwrap());
        raise(signal::SIGTERM).unwrap();
        assert_eq!([(); 2].map(|()| signals.recv().unwrap()), [Signal::User1, Signal::Terminate]);
    });
}

#[test]
fn awaited_children_hold_no_os_threads_and_dropped_ones_leave_no_zombie() {
    use arachne::process::Child;
    let runtime = arachne::Runtime::builder().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let (reader, writer) = std::io::pipe().unwrap();
        let (mut waits, mut ids) = (Vec::new(), Vec::new());
        for _ in 0..8 {
            let mut command = std::process::Command::new("cat");
            command.stdin(reader.try_clone().unwrap());
            let mut child = Child::spawn_async(command).await.unwrap();
            ids.push(child.id());
            waits.push(arachne::task::spawn(async move { child.wait_async().await }));
        }
        assert!(arachne::fs::exists_async("/").await.unwrap());
        waits.drain(..4).for_each(|wait| wait.abort());
        drop(writer);
        for wait in waits {
            assert!(wait.await.unwrap().unwrap().success());
        }
        let is_gone = |id| !std::fs::exists(format!("/proc/{id}")).unwrap();
        support::hold_until("all are reaped", || ids.iter().all(is_gone));
    });
}
