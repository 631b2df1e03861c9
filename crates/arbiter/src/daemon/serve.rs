//! The daemon's start-up. It checks its settings before it creates the socket or isolates anything.

use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::geteuid;
use sd_notify::NotifyState;

use super::arguments::Serve;
use super::boost::{self, Booster};
use super::caps::Caps;
use super::isolation::Isolator;
use super::ledger::{Ledger, Timing};
use super::listener::Listener;
use super::metrics::MetricsListener;
use super::server::Server;
use super::{Failure, log};
use crate::topology::Topology;
use crate::{CpuList, Options, sys};

pub(super) fn serve(settings: Serve) -> Result<(), Failure> {
    let last_cpu = std::fs::read_to_string("/sys/devices/system/cpu/possible").ok();
    let last_cpu = last_cpu.and_then(|list| list.parse::<CpuList>().ok()?.iter().last());
    let parse = |list: &String| {
        CpuList::parse(crate::settings::trim(list), last_cpu)
            .map_err(|error| format!("invalid --cpus: {error}"))
    };
    let listed = settings.cpus.as_ref().map(parse).transpose()?;
    if settings.isolate && !geteuid().is_root() {
        return Err("--isolate needs root".to_owned());
    }
    let root = settings.isolate.then(|| settings.cgroups.root()).transpose()?;
    if let Some(root) = &root {
        if settings.unmanaged == 0 {
            return Err(
                "invalid --unmanaged 0: with --isolate, other processes need a CPU".to_owned()
            );
        }
        root.check_rights()?;
    }
    if settings.boost && settings.unmanaged == 0 {
        return Err("invalid --unmanaged 0: with --boost, other processes need a CPU".to_owned());
    }
    let passed = Listener::passed()?;
    let metrics = settings.metrics.as_deref().map(MetricsListener::bind).transpose()?;
    // Other users must be able to pass through the folders that lead to root's socket.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);

    // Every thread inherits this mask, so the signals reach only the event loop. There are no settings
    // to reload, so SIGHUP just stays blocked.
    let stop_signals = Signal::SIGTERM | Signal::SIGINT;
    SigSet::thread_block(&(stop_signals | Signal::SIGHUP))
        .map_err(|error| format!("cannot block signals: {error}"))?;
    let _log = log::start(settings.verbose);
    let state = &settings.cgroups.state_dir;
    if let Err(failure) = boost::restore(state)
        && geteuid().is_root()
    {
        tracing::warn!(failure, "cannot undo the boosts of an earlier daemon");
    }
    // Isolation left by a killed daemon may be restricting this process's CPUs, so undo it before
    // reading them.
    match &root {
        Some(root) => _ = root.restore()?,
        None => _ = settings.cgroups.root().and_then(|root| root.restore()),
    }

    let own =
        sys::affinity(0).map_err(|error| format!("cannot read the CPU affinity mask: {error}"))?;
    let available = root.as_ref().map_or(Ok(own), |root| root.cpus().map(|cpus| cpus & own))?;
    let machine = Topology::of_this_machine(check_cpus(listed, available, settings.unmanaged)?);
    let managed: CpuList =
        machine.places().iter().skip(settings.unmanaged).map(|place| place.cpu).collect();
    let socket = settings.socket.options().sockets().pop().expect("there is a default");
    let listener = passed.map_or_else(|| Listener::bind(&socket), Ok)?;
    let socket = listener.path().to_owned();
    // Keep the daemon off the managed CPUs, where it would have to preempt a client to run.
    let _ = sys::set_affinity(0, &(own - managed).or_else(own));
    let isolator = root.map(|root| Isolator::start(root, managed)).transpose()?;

    let cannot_start = |error| format!("cannot start: {error}");
    metrics.map(|it| it.serve(Options::new().socket(&socket))).transpose().map_err(cannot_start)?;
    let users = [settings.boost_user.concat(), vec![geteuid().as_raw()]].concat();
    let booster =
        settings.boost.then(|| Booster::start(users, &socket, state)).and_then(|started| {
            started.inspect_err(|reason| tracing::warn!(reason, "going on without --boost")).ok()
        });

    let timing = Timing { release_timeout: settings.release_timeout_ms, ..Timing::default() };
    let ledger = Ledger::new(&machine.restricted_to(managed), timing);
    tracing::info!(socket = %socket.display(), %managed, isolate = settings.isolate, boost = booster.is_some(), "listening");
    let caps = Caps::new(settings.cap);
    let server = Server::new(listener, ledger, machine, caps, (isolator, booster), &stop_signals);
    let server = server.map_err(cannot_start)?;
    sd_notify::notify(&[NotifyState::Ready]).unwrap_or_else(
        |error| tracing::warn!(%error, "cannot tell the service manager that it is ready"),
    );
    server.run()
}

fn check_cpus(
    listed: Option<CpuList>,
    available: CpuList,
    unmanaged: usize,
) -> Result<CpuList, Failure> {
    let cpus = listed.unwrap_or(available);
    let usable = cpus & available;
    if usable.is_empty() {
        return Err(format!(
            "invalid --cpus \"{cpus}\": it has none of the CPUs that the daemon may use, which are {available}"
        ));
    }
    if usable.len() <= unmanaged {
        return Err(format!(
            "invalid --unmanaged {unmanaged}: it leaves none of CPUs {usable} to grant"
        ));
    }
    if usable != cpus {
        tracing::warn!(cpus = %(cpus - usable), "leaving out CPUs that are offline or not allowed");
    }
    Ok(usable)
}
