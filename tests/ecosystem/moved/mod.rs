//! Moved code keeps its meaning: for each row of the table in `docs/tokio.md`, one seeded sequence gives the same log with tokio's
//! items and with ours. Each file here is compiled twice, and spells the two sets of names with `pick!`.

#![allow(clippy::duplicate_mod)]

mod pending;

macro_rules! sequences {
    () => {
        use super::pending::{Log, Pending, poll_once};

        #[path = "io.rs"]
        pub(super) mod io;
        #[path = "sync.rs"]
        pub(super) mod sync;
        #[path = "tasks.rs"]
        pub(super) mod tasks;
        #[path = "time.rs"]
        pub(super) mod time;
    };
}

#[path = "."]
mod of_tokio {
    use tokio as runtime;
    macro_rules! pick {
        ($of_tokio:expr, $ours:expr) => {
            $of_tokio
        };
    }
    sequences!();
}

#[path = "."]
mod ours {
    use arachne as runtime;
    macro_rules! pick {
        ($of_tokio:expr, $ours:expr) => {
            $ours
        };
    }
    sequences!();
}

#[tokio::main]
async fn on_tokio<T>(body: impl Future<Output = T>) -> T {
    tokio::task::LocalSet::new().run_until(body).await
}

#[arachne::main(tokio = false)]
async fn on_arachne<T>(body: impl Future<Output = T>) -> T {
    body.await
}

#[track_caller]
fn assert_same(seed: u64, of_tokio: &[String], ours: &[String]) {
    let same = of_tokio.iter().zip(ours).take_while(|(theirs, ours)| theirs == ours).count();
    assert!(
        of_tokio == ours && !ours.is_empty(),
        "seed {seed}: after {:#?}, tokio has {:?} and we have {:?}",
        &ours[same.saturating_sub(25)..same],
        of_tokio.get(same),
        ours.get(same),
    );
}

macro_rules! compare {
    ($($module:ident::$name:ident for $seeds:literal,)*) => {$(
        #[test]
        fn $name() {
            let of_tokio = on_tokio(logs_of($seeds, of_tokio::$module::$name));
            let ours = on_arachne(logs_of($seeds, ours::$module::$name));
            (0..).zip(of_tokio).zip(ours).for_each(|((seed, of_tokio), ours)| assert_same(seed, &of_tokio, &ours));
        }
    )*};
}

async fn logs_of(
    seeds: u64,
    sequence: impl AsyncFn(&mut fastrand::Rng, &mut pending::Log),
) -> Vec<Vec<String>> {
    let mut logs = Vec::new();
    for seed in 0..seeds {
        let mut log = pending::Log::default();
        sequence(&mut fastrand::Rng::with_seed(seed), &mut log).await;
        logs.push(log.0);
    }
    logs
}

compare! {
    tasks::spawns for 100,
    tasks::join_sets for 100,
    tasks::blocking_jobs for 20,
    tasks::task_locals for 50,
    sync::mutex for 300,
    sync::rwlock for 300,
    sync::semaphore for 300,
    sync::channels for 300,
    sync::oneshots for 100,
    sync::tokios_own for 50,
    io::sockets for 60,
    io::files for 40,
    io::folders for 4,
    io::children for 12,
    io::descriptors for 40,
    io::streams for 10,
}

#[test]
fn timers() {
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    async fn of_tokio() -> Vec<Vec<String>> {
        logs_of(200, of_tokio::time::timers).await
    }
    let (sender, receiver) = std::sync::mpsc::channel();
    let ours = move || sender.send(arachne::wait(logs_of(200, ours::time::timers))).unwrap();
    arachne::entry::simulate(arachne::entry::builder(true), true, None, ours);
    let pairs = of_tokio().into_iter().zip(receiver.recv().unwrap());
    (0..).zip(pairs).for_each(|(seed, (of_tokio, ours))| assert_same(seed, &of_tokio, &ours));
}
