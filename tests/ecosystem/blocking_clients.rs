//! Client libraries that block in the kernel. In each test no call returns until every handler has made
//! its own, so they cannot run one after another.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use arachne::Runtime;
use redis::Commands;
use support::redis::Redis;
use support::{PATIENCE, child, cores, hold_until, tools};

const HANDLERS: usize = 16;

fn run_handlers(runtime: &Runtime, handle: &(impl Fn(usize) + Sync)) {
    runtime.handle().enter(|| {
        arachne::scope(|it| (0..HANDLERS).for_each(|n| drop(it.spawn(move || handle(n)))))
    });
}

/// Runs `test` with each allocator, and with each kind of thread.
fn in_each_setting(test: impl Fn(&Runtime)) {
    tools::require("jemalloc");
    for preload in ["", "libjemalloc.so.2"] {
        child::isolated(&[("LD_PRELOAD", preload)], || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            assert!(maps.contains(&std::env::var("LD_PRELOAD").unwrap()));
            for settings in [cores(0, 2), support::light(cores(0, 2))] {
                let runtime = settings.build().unwrap();
                test(&runtime);
                assert!(runtime.metrics().takeovers() > 0);
            }
        });
    }
}

#[test]
fn the_redis_crate() {
    in_each_setting(|runtime| {
        let server = Redis::start();
        let client = redis::Client::open(server.url()).unwrap();
        run_handlers(runtime, &|_| {
            let mut redis = client.get_connection().unwrap();
            if redis.incr::<_, _, usize>("arrived", 1).unwrap() == HANDLERS {
                let () = redis.rpush("words", &["silk"; HANDLERS]).unwrap();
            }
            let [_, word]: [String; 2] = redis.blpop("words", PATIENCE.as_secs_f64()).unwrap();
            assert_eq!(word, "silk");
        });
    });
}

#[test]
fn rusqlite() {
    in_each_setting(|runtime| {
        let (folder, arrived) = (tempfile::tempdir().unwrap(), AtomicUsize::new(0));
        let open = || rusqlite::Connection::open(folder.path().join("db")).unwrap();
        let database = open();
        database.execute_batch("PRAGMA synchronous = OFF; CREATE TABLE numbers (n)").unwrap();
        run_handlers(runtime, &|number| {
            let mut own = open();
            own.busy_timeout(PATIENCE).unwrap();
            arrived.fetch_add(1, SeqCst);
            let transaction =
                own.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate);
            let transaction = transaction.unwrap();
            transaction.execute("INSERT INTO numbers VALUES (?)", [number as i64]).unwrap();
            hold_until("the others wait for the lock", || arrived.load(SeqCst) == HANDLERS);
            transaction.commit().unwrap();
        });
        let sum = database.query_row("SELECT sum(n) FROM numbers", [], |row| row.get::<_, i64>(0));
        assert_eq!(sum, Ok((0..HANDLERS as i64).sum()));
    });
}

#[test]
fn std_net() {
    in_each_setting(|runtime| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = std::thread::spawn(move || {
            let clients: Vec<_> = listener.incoming().take(HANDLERS).collect();
            clients.into_iter().for_each(|client| client.unwrap().write_all(b"silk").unwrap());
        });
        run_handlers(runtime, &|_| {
            let mut reply = String::new();
            TcpStream::connect(address).unwrap().read_to_string(&mut reply).unwrap();
            assert_eq!(reply, "silk");
        });
        server.join().unwrap();
    });
}
