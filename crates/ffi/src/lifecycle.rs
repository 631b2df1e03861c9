//! The process's one runtime: starting it, and ending it.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, mpsc};
use std::{io, ptr, slice};

use arachne::{Error, Runtime};

use crate::boundary::{Errno, INVALID, Result, lock, or_else, status};
use crate::options::{Options, option_for};
use crate::runtime::{
    FORKED, HANDLE, PHASE, RUNNING, STOPPED, STOPPING, UNSTARTED, await_phase, wake_phase_waiters,
};
use crate::thread::exit;
use crate::{log, policy, stalls};

/// Starts the runtime. Call it once, and after any fork by which the program becomes a daemon. Its
/// threads inherit the caller's signal mask.
///
/// It removes these from `argv`, up to any "--", and leaves the rest in order. If either argument
/// is NULL there are no options. A value may also follow an equals sign.
///
///   --minNumCores N               Cores held even when idle. ARACHNE_MIN_CORES, or 0.
///   --maxNumCores N               ARACHNE_MAX_CORES, or all that the process may use.
///   --stackSize BYTES             1 MiB.
///   --enableArbiter 0|1           Never, or without fail. By default it is used if it answers.
///   --coreArbiterSocketPath PATH  ARACHNE_SOCKET, or the usual places.
///   --disableLoadEstimation       Hold the minimum, or one core, whatever the load.
///   --pinWorkers 0|1              Pin each worker to a CPU, even without the arbiter. 0.
///
/// Errors: EINVAL for a bad value, ECONNREFUSED if a required arbiter does not answer, or the
/// kernel's. The reason goes to the error stream, `argv` is unchanged, and it may be called again.
/// Once it has succeeded, EALREADY, even after shutdown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_init(argc: *mut c_int, argv: *mut *const c_char) -> c_int {
    status(|| {
        // SAFETY: F1.
        let (Some(count), false) = (unsafe { argc.as_mut() }, argv.is_null()) else {
            return start(Options::default());
        };
        // SAFETY: F1.
        let argv =
            unsafe { slice::from_raw_parts_mut(argv, (*count).try_into().map_err(|_| INVALID)?) };
        // SAFETY: F1.
        let text =
            |&it: &*const c_char| (!it.is_null()).then(|| unsafe { CStr::from_ptr(it) }.to_bytes());
        let arguments = argv.iter().map(text).collect::<Option<Vec<_>>>().ok_or(INVALID)?;
        let (options, kept) =
            Options::parse(&arguments).map_err(|invalid| log_error(invalid.into()))?;
        start(options)?;
        kept.iter().enumerate().for_each(|(to, &from)| argv[to] = argv[from]);
        argv[kept.len()..].fill(ptr::null());
        *count = kept.len() as c_int;
        Ok(())
    })
}

fn start(options: Options) -> Result<()> {
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = lock(&STARTING);
    if PHASE.load(Acquire) != UNSTARTED {
        return Err(Errno(libc::EALREADY));
    }
    log::start();
    let ignores_load = options.ignores_load;
    let runtime = policy::choose(stalls::apply(options.into_builder()), ignores_load)
        .build()
        .map_err(log_error)?;
    let (hand_over, handed) = mpsc::channel();
    let builder = std::thread::Builder::new().name("arachne-keeper".to_owned());
    arachne::spawn_os_thread(builder, move || handed.recv().map(stop_when_asked))?;
    // SAFETY: F2; the handler only stores.
    unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) };
    HANDLE.get_or_init(|| runtime.handle());
    policy::close_choice();
    stalls::close_choice();
    PHASE.store(RUNNING, Release);
    hand_over.send(runtime).map_err(|_| io::Error::other("the keeper has gone").into())
}

fn log_error(error: Error) -> Errno {
    if let Error::InvalidSetting(invalid) = &error
        && let Some(option) = option_for(invalid.setting())
    {
        log::report(format_args!("{option}: {error}"));
    } else {
        log::report(&error);
    }
    error.into()
}

/// The workers did not come along.
extern "C" fn after_fork_in_child() {
    PHASE.store(FORKED, Release);
}

fn stop_when_asked(runtime: Runtime) {
    await_phase(STOPPING);
    drop(runtime);
    exit::fail_all_waiters();
    PHASE.store(STOPPED, Release);
    wake_phase_waiters();
}

/// Asks the runtime to stop, and returns. Any thread may call it, any number of times, and so may a
/// signal handler.
///
/// Threads that have not started never will. Started ones get up to a second while they can run.
/// One that is unfinished then, or is blocked, never runs again, so join those that matter first.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_shutdown() {
    or_else((), || match PHASE.compare_exchange(RUNNING, STOPPING, Release, Acquire) {
        Err(UNSTARTED) => Err(Errno(libc::ENXIO)),
        _ => {
            wake_phase_waiters();
            Ok(())
        }
    });
}

/// Waits until some thread has called arachne_shutdown() and the runtime has stopped. On an Arachne
/// thread, it returns at once with errno set to EDEADLK.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_wait_termination() {
    or_else((), || match (PHASE.load(Acquire), arachne::internal::worker_number()) {
        (UNSTARTED, _) => Err(Errno(libc::ENXIO)),
        (_, Some(_)) => Err(Errno(libc::EDEADLK)),
        _ => {
            await_phase(STOPPED);
            Ok(())
        }
    });
}
