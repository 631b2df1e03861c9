//! Crates that were written for OS threads, each used as its own docs use it, on default settings.

use std::io::{BufRead, BufReader, Write};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use arachne::sync::Barrier;
use arachne::{scope, sleep};
use rayon::prelude::*;
use support::{child, process, tools};

const BRIEFLY: Duration = Duration::from_millis(1);
/// More than have live donors.
const MANY: usize = 1500;

/// Runs `handle` in `count` threads. All of them exist at once.
fn in_threads(count: usize, handle: impl Fn(usize) + Sync) {
    let (all_started, handle) = (&Barrier::new(count), &handle);
    scope(|scope| {
        for number in 0..count {
            scope.spawn(move || (all_started.wait(), handle(number)).1);
        }
    });
}

#[test]
fn tracing_with_a_subscriber_that_is_installed_inside_main() {
    use tracing_subscriber::registry::{LookupSpan, Registry};
    #[arachne::main]
    fn service() {
        tracing::subscriber::set_global_default(Registry::default()).unwrap();
        in_threads(MANY, |number| {
            let span = tracing::info_span!("request", number).entered();
            sleep(BRIEFLY);
            let depth = tracing::Span::current().with_subscriber(|(id, subscriber)| {
                subscriber.downcast_ref::<Registry>().unwrap().span(id).unwrap().scope().count()
            });
            assert_eq!((tracing::Span::current().id(), depth), (span.id(), Some(1)));
        });
    }
    child::isolated(&[], service);
}

#[arachne::test]
fn scoped_tls() {
    scoped_tls::scoped_thread_local!(static REQUEST: usize);
    in_threads(MANY, |number| {
        assert!(!REQUEST.is_set());
        REQUEST.set(&number, || {
            sleep(BRIEFLY);
            REQUEST.with(|&request| assert_eq!(request, number));
        });
    });
}

#[arachne::test]
fn opentelemetrys_context() {
    use opentelemetry::Context;
    in_threads(MANY, |number| {
        assert_eq!(Context::current().get::<usize>(), None);
        let _attached = Context::current().with_value(number).attach();
        sleep(BRIEFLY);
        assert_eq!(Context::current().get(), Some(&number));
    });
}

#[arachne::test]
fn parking_lots_locks_across_a_block() {
    let (plain, reentrant) = (parking_lot::Mutex::new(0), parking_lot::ReentrantMutex::new(()));
    let holder = Mutex::new(None);
    in_threads(16, |number| {
        let mut count = plain.lock();
        let before = *count;
        sleep(BRIEFLY);
        *count = before + 1;
        drop(count);

        let _outer = reentrant.lock();
        assert_eq!(holder.lock().unwrap().replace(number), None);
        sleep(BRIEFLY);
        let _inner = reentrant.lock();
        assert_eq!(holder.lock().unwrap().take(), Some(number));
    });
    assert_eq!(plain.into_inner(), 16);
}

#[arachne::test]
fn a_once_lock_whose_initialiser_reads_a_file() {
    let version = OnceLock::new();
    in_threads(16, |_| {
        let read = || (sleep(BRIEFLY), arachne::fs::read("/proc/version").unwrap()).1;
        assert!(version.get_or_init(read).starts_with(b"Linux"));
    });
}

#[arachne::test]
fn stds_channel_from_children_that_sleep() {
    let receive = || {
        let (sender, receiver) = std::sync::mpsc::channel();
        for (number, sender) in vec![sender; 4].into_iter().enumerate() {
            arachne::spawn(move || (sleep(10 * BRIEFLY), sender.send(number)));
        }
        sleep(BRIEFLY);
        receiver.iter().sum::<usize>()
    };
    assert_eq!(arachne::spawn(receive).join().unwrap(), 6);
}

#[arachne::test]
fn an_r2d2_pool_of_sqlite_connections() {
    let folder = tempfile::tempdir().unwrap();
    let manager = r2d2_sqlite::SqliteConnectionManager::file(folder.path().join("db"))
        .with_init(|it| it.execute_batch("PRAGMA busy_timeout = 60000; PRAGMA synchronous = OFF"));
    let pool = r2d2::Pool::builder().max_size(2).build(manager).unwrap();
    pool.get().unwrap().execute("CREATE TABLE numbers (n)", []).unwrap();
    in_threads(32, |number| {
        let connection = pool.get().unwrap();
        sleep(BRIEFLY);
        connection.execute("INSERT INTO numbers VALUES (?)", [number as i64]).unwrap();
    });
    let sum = pool.get().unwrap().query_row("SELECT sum(n) FROM numbers", [], |row| row.get(0));
    assert_eq!(sum, Ok((0..32).sum::<i64>()));
}

#[arachne::test]
fn rayon() {
    in_threads(16, |number| {
        sleep(BRIEFLY);
        assert_eq!(
            (0..1000).into_par_iter().map(|it| it * number).sum::<usize>(),
            499_500 * number
        );
    });
}

#[arachne::test]
fn stacker_grows_a_stack_that_is_about_to_run_out() {
    /// Uses a kibibyte for each level, and blocks at the deepest.
    fn descend(levels: usize) -> usize {
        stacker::maybe_grow(64 << 10, 1 << 20, || {
            let frame = std::hint::black_box([1u8; 1024]);
            let below = if levels == 0 { (sleep(BRIEFLY), 0).1 } else { descend(levels - 1) };
            below + usize::from(std::hint::black_box(&frame)[0])
        })
    }
    in_threads(MANY, |number| {
        // A threadless donor cannot say, and stacker then assumes the worst.
        assert!(
            stacker::remaining_stack().is_none_or(|left| (1900 << 10..3 << 20).contains(&left))
        );
        if number % 100 == 0 {
            assert_eq!(descend(5000), 5001);
        }
    });
}

#[arachne::test]
fn ureq_calls_a_server_on_the_same_runtime() {
    const CLIENTS: usize = 16;
    let listener = arachne::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    // It answers none until all have asked.
    let server = arachne::spawn(move || {
        let clients: Vec<_> = listener.incoming().take(CLIENTS).map(Result::unwrap).collect();
        for mut client in &clients {
            BufReader::new(client).lines().find(|line| line.as_ref().unwrap().is_empty());
            client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nsilk").unwrap();
        }
    });
    in_threads(CLIENTS, |_| {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        assert_eq!(agent.get(&url).call().unwrap().body_mut().read_to_string().unwrap(), "silk");
    });
    server.join().unwrap();
}

#[test]
fn many_threads_allocate_and_free_each_others_memory_under_each_allocator() {
    tools::require("jemalloc");
    tools::require("mimalloc");
    for preload in ["", "libjemalloc.so.2", "libmimalloc.so.2"] {
        child::isolated(&[("LD_PRELOAD", preload)], || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            assert!(maps.contains(&std::env::var("LD_PRELOAD").unwrap()));
            // The second round reuses what the first one's donors freed as they retired.
            for _ in 0..2 {
                let (sender, receiver) = arachne::sync::channel::unbounded();
                arachne::run(|| {
                    in_threads(3000, |number| {
                        assert!(number > 0 || process::kernel_threads().len() < 1500);
                        for size in [24, 700, 9000] {
                            sender.send(vec![number as u8; size]).unwrap();
                            arachne::yield_now();
                            let block = receiver.recv().unwrap();
                            assert!(block.iter().all(|&byte| byte == block[0]));
                        }
                    });
                });
                support::hold_until("every donor has retired", || {
                    process::arachne_threads().is_empty()
                });
            }
        });
    }
}
