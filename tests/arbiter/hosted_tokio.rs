//! A hosted tokio runtime's workers, on cores that the arbiter or the runtime pins.

use std::sync::mpsc;

use arachne::{Runtime, RuntimeBuilder};
use support::child::isolated;
use support::hold_until;
use support::process::{allowed_cpus, kernel_thread, real_time_priority};

use crate::{NO_FORCE, boosting, one_core};

/// Checks that tokio's tasks run on the one core that `builder` gets, and what they start does not.
fn stays_on_its_core(builder: RuntimeBuilder) {
    let (runtime, all) = (builder.tokio(true).build().unwrap(), allowed_cpus());
    let (report, reports) = mpsc::sync_channel(0);
    let task = async move {
        while report.send(allowed_cpus()).is_ok() {}
        let unpinned = all.clone();
        let thread =
            std::thread::spawn(move || hold_until("it is unpinned", || allowed_cpus() == unpinned));
        assert_eq!(tokio::task::spawn_blocking(allowed_cpus).await.unwrap(), all);
        thread
    };
    let task = runtime.handle().enter(|| tokio::spawn(task));
    hold_until("it is on the core", || {
        let metrics = runtime.metrics();
        let held =
            Vec::from_iter(metrics.workers().iter().filter_map(|it| Some(it.core?.number())));
        held.len() == 1 && reports.recv().unwrap() == held
    });
    drop(reports);
    arachne::wait(task).unwrap().join().unwrap();
}

#[test]
fn tokios_workers_stay_on_pinned_cores() {
    isolated(&[], || stays_on_its_core(Runtime::builder().max_cores(1).pin(true)));
}

#[test]
fn tokios_workers_stay_on_the_arbiters_cores() {
    isolated(&[], || {
        let (daemon, _) = one_core(&[]);
        stays_on_its_core(daemon.runtime());
    });
}

#[test]
fn a_boosted_worker_that_computes_has_none_of_tokios_on_its_cpu() {
    isolated(&[], || {
        let Some((daemon, _)) = boosting(&NO_FORCE) else { return };
        let runtime = daemon.runtime().tokio(true).build().unwrap();
        let (report, reports) = mpsc::sync_channel(0);
        let busy = runtime.spawn_task(async move {
            while !matches!(
                report.try_send((kernel_thread(), allowed_cpus())),
                Err(mpsc::TrySendError::Disconnected(_))
            ) {}
        });
        hold_until("they are apart", || {
            let (worker, its_cpus) = reports.recv().unwrap();
            let of_tokio =
                runtime.block_on(async { tokio::spawn(async { allowed_cpus() }).await }).unwrap();
            real_time_priority(worker) > 0 && !of_tokio.contains(&its_cpus[0])
        });
        drop(reports);
        arachne::wait(busy).unwrap();
    });
}
