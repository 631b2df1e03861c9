//! What `#[tokio::main]` and `#[tokio::test]` promise, from one source, under each runtime's attributes.

macro_rules! promises {
    ($module:ident, $runtime:ident) => {
        mod $module {
            use std::cell::Cell;
            use std::rc::Rc;
            use std::sync::atomic::Ordering::SeqCst;
            use std::sync::atomic::{AtomicBool, AtomicUsize};
            use std::sync::{Arc, Barrier};
            use std::time::Duration;
            use std::{panic, thread};

            use tokio::runtime::{Handle, RuntimeFlavor};
            use tokio::sync::mpsc;
            use tokio::{task, time};

            #[$runtime::main]
            async fn run<T>(body: impl Future<Output = T>) -> T {
                body.await
            }

            struct OnDrop<F: FnMut()>(F);

            impl<F: FnMut()> Drop for OnDrop<F> {
                fn drop(&mut self) {
                    self.0();
                }
            }

            #[test]
            fn the_body_runs_on_the_callers_thread_may_borrow_and_need_not_be_send() {
                let shared = Rc::new(Cell::new(None));
                let result = run(async {
                    task::yield_now().await;
                    shared.set(Some(thread::current().id()));
                    Err::<(), _>(Rc::new("the error"))
                });
                assert_eq!(
                    (shared.get(), *result.unwrap_err()),
                    (Some(thread::current().id()), "the error")
                );
            }

            #[test]
            fn the_drivers_for_timers_sockets_signals_and_children_are_on() {
                use tokio::signal::unix::{SignalKind, signal};
                run(async {
                    time::sleep(Duration::from_millis(1)).await;
                    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
                    let connect = tokio::net::TcpStream::connect(listener.local_addr().unwrap());
                    tokio::try_join!(listener.accept(), connect).unwrap();
                    let mut ends = signal(SignalKind::child()).unwrap();
                    assert!(tokio::process::Command::new("true").status().await.unwrap().success());
                    assert_eq!(ends.recv().await, Some(()));
                });
            }

            #[test]
            fn tasks_run_while_the_body_blocks_and_have_a_stack_of_2_mib() {
                run(async {
                    assert_eq!(Handle::current().runtime_flavor(), RuntimeFlavor::MultiThread);
                    let (sender, receiver) = std::sync::mpsc::channel();
                    task::spawn(
                        async move { sender.send(std::hint::black_box(&[1u8; 1 << 19]).len()) },
                    );
                    assert_eq!(receiver.recv(), Ok(1 << 19));
                });
            }

            #[test]
            fn the_body_has_a_budget_except_in_block_in_place() {
                run(async {
                    let (sender, mut receiver) = mpsc::unbounded_channel();
                    let mut pass =
                        async || (sender.send(()).unwrap(), receiver.recv().await.unwrap());
                    let endless = async {
                        loop {
                            pass().await;
                        }
                    };
                    assert!(time::timeout(Duration::from_millis(5), endless).await.is_err());
                    task::block_in_place(|| {
                        (0..1000).for_each(|_| _ = futures::executor::block_on(pass()))
                    });
                });
            }

            #[test]
            fn block_on_is_refused_in_the_body_except_in_block_in_place() {
                run(async {
                    assert!(panic::catch_unwind(|| Handle::current().block_on(async {})).is_err());
                    let nested = || Handle::current().block_on(task::spawn(async { 7 })).unwrap();
                    assert_eq!(task::block_in_place(nested), 7);
                    assert_eq!(
                        task::spawn(async move { task::block_in_place(nested) }).await.unwrap(),
                        7
                    );
                });
            }

            #[test]
            fn the_body_may_hold_another_runtimes_guard_across_a_wait() {
                let other = tokio::runtime::Runtime::new().unwrap();
                run(async {
                    let _entered = other.enter();
                    time::sleep(Duration::from_millis(1)).await;
                    assert_eq!(Handle::current().id(), other.handle().id());
                });
            }

            #[test]
            fn a_local_set_works() {
                let body = async { task::spawn_local(async { Rc::new(7) }).await.unwrap() };
                assert_eq!(*run(task::LocalSet::new().run_until(body)), 7);
            }

            #[test]
            fn a_tasks_panic_stays_with_its_joiner_and_the_bodys_reaches_the_caller() {
                assert!(run(async {
                    task::spawn(async { panic!("on purpose") }).await.unwrap_err().is_panic()
                }));
                let payload =
                    panic::catch_unwind(|| run(async { panic::panic_any(7) })).unwrap_err();
                assert_eq!(payload.downcast_ref(), Some(&7));
            }

            #[test]
            fn the_end_drops_tasks_in_the_runtime_and_then_waits_for_them_and_for_blocking_jobs() {
                for panics in [false, true] {
                    let (saved, started) =
                        (Arc::new(AtomicUsize::new(0)), Arc::new(Barrier::new(3)));
                    let save = |saved: Arc<AtomicUsize>| {
                        thread::sleep(Duration::from_millis(1200));
                        saved.fetch_add(usize::from(Handle::try_current().is_ok()), SeqCst);
                    };
                    let [in_job, in_task, in_drop] =
                        [(); 3].map(|()| (Arc::clone(&saved), Arc::clone(&started)));
                    let body = async move {
                        let (sender, receiver) = std::sync::mpsc::channel::<()>();
                        task::spawn_blocking(move || {
                            (in_job.1.wait(), receiver.recv(), save(in_job.0))
                        });
                        let guard = OnDrop(move || save(Arc::clone(&in_drop.0)));
                        task::spawn(
                            async move { (std::future::pending::<()>().await, sender, guard) },
                        );
                        task::spawn(async move { (in_task.1.wait(), save(in_task.0)) });
                        started.wait();
                        assert!(!panics, "on purpose");
                    };
                    assert_eq!(
                        panic::catch_unwind(panic::AssertUnwindSafe(|| run(body))).is_err(),
                        panics
                    );
                    assert_eq!(saved.load(SeqCst), 3);
                }
            }

            #[test]
            fn a_write_to_a_file_is_made_though_nobody_waits_for_it() {
                use tokio::io::AsyncWriteExt;
                let file = tempfile::NamedTempFile::new().unwrap();
                run(async { tokio::fs::File::create(&file).await?.write_all(b"silk").await })
                    .unwrap();
                assert_eq!(std::fs::read(file).unwrap(), b"silk");
            }

            #[$runtime::test(flavor = "multi_thread", worker_threads = 40)]
            async fn worker_threads_tasks_run_at_once() {
                let all = vec![Arc::new(Barrier::new(40)); 40];
                task::JoinSet::from_iter(all.into_iter().map(|it| async move { _ = it.wait() }))
                    .join_all()
                    .await;
            }

            #[$runtime::test(flavor = "current_thread")]
            async fn on_the_current_thread_tasks_run_there_and_only_while_the_body_waits() {
                static HAS_RUN: AtomicBool = AtomicBool::new(false);
                let task =
                    task::spawn(async { (HAS_RUN.store(true, SeqCst), thread::current().id()).1 });
                thread::sleep(Duration::from_millis(20));
                assert!(!HAS_RUN.load(SeqCst));
                assert_eq!(task.await.unwrap(), thread::current().id());
                time::pause();
                time::sleep(Duration::from_secs(3600)).await;
            }

            #[$runtime::test]
            async fn a_test_may_return_a_result() -> Result<(), Box<dyn std::error::Error>> {
                assert_eq!(task::spawn_blocking(|| "7".parse::<u8>()).await??, 7);
                Ok(())
            }

            #[$runtime::test]
            #[should_panic = "on purpose"]
            async fn a_test_keeps_its_other_attributes() {
                time::sleep(Duration::ZERO).await;
                panic!("on purpose");
            }
        }
    };
}

promises!(of_tokio, tokio);
promises!(of_arachne, arachne);

#[test]
fn the_end_waits_for_our_blocking_jobs_too_even_those_that_are_queued() {
    use std::sync::mpsc;
    #[arachne::main(max_blocking_threads = 1)]
    async fn run(saved: mpsc::Sender<u64>) {
        for (milliseconds, saved) in [(1200, saved.clone()), (0, saved)] {
            let pause = std::time::Duration::from_millis(milliseconds);
            arachne::spawn_blocking(move || (std::thread::sleep(pause), saved.send(milliseconds)));
        }
    }
    let (saved, records) = mpsc::channel();
    run(saved);
    assert_eq!(Vec::from_iter(records.try_iter()), [1200, 0]);
}
