//! Starts and stops the process's one runtime.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, mpsc};
use std::{io, ptr, slice};

use arachne::internal::PerProcess;
use arachne::{Error, Runtime};

use crate::boundary::{Errno, Required, Result, invalid, lock, misuse, or_else, status};
use crate::options::{Options, option_for, resembled_by};
use crate::runtime::{
    FORKED, HANDLE, PHASE, RUNNING, STOPPED, STOPPING, UNSTARTED, await_phase, check_unstarted,
    not_running, wake_phase_waiters,
};
use crate::thread::{exit, own_state};
use crate::{fork, log, policy, sanitizers, stalls};

/// Starts the runtime. Its workers, and so its light threads, have the caller's signal mask. A forked child cannot use its
/// parent's runtime, and may call this to start its own.
///
/// It removes the options below from `argv`, up to any "--", and leaves the other arguments in
/// order. `argc` and `argv` may be NULL. Options may also be in the variable ARACHNE_OPTIONS, which `argv`
/// overrides. A value may follow an equals sign.
/// Letter case does not matter. A size may have a unit, as in 8M, and so may a time, as in 2ms.
///
///   --minNumCores N               Cores held even when idle. Default: ARACHNE_MIN_CORES, or 0. It is
///                                 lowered, with a warning, to the number that the process may use.
///   --maxNumCores N               The most cores held. Default: ARACHNE_MAX_CORES, or all that the
///                                 process may use.
///   --stackSize BYTES             The size of a thread's stack, which is rounded up to a power of two.
///                                 Default: 1M, or 8M with --independentThreads.
///   --enableArbiter 0|1           0 never uses the arbiter, and 1 requires it. By default it is
///                                 used if it answers.
///   --coreArbiterSocketPath PATH  The arbiter's socket. Default: ARACHNE_SOCKET, or else the
///                                 system's and then the user's own.
///   --disableLoadEstimation       Hold the minimum, or one core, whatever the load.
///   --pinWorkers 0|1              Pin each worker to a CPU, even without the arbiter. Default: 0.
///   --takeoverAfter MICROSECONDS  Give the core to a spare kernel thread when a thread has run or
///                                 blocked in the kernel for this long, and others wait. 0 means never.
///                                 By default it is off, and 200 once an independent thread has
///                                 started.
///   --preemptAfter MICROSECONDS   Suspend an independent thread that has run for this long, while others
///                                 wait. At least 50. It sends SIGURG, and needs takeover. By default,
///                                 or with 0, it is off.
///   --independentThreads          Make every thread independent. See arachne_attr_setindependent().
///   --shedAbove MICROSECONDS      Have arachne_admit() refuse requests once their wait has stayed
///                                 above this. By default, or with 0, it refuses none.
///   --cancelAtShutdown            Cancel the threads that are unfinished at shutdown, and wait for them.
///
/// Errors: EINVAL for a bad value, ECONNREFUSED if a required arbiter does not answer, or an error
/// from the kernel. The reason goes to the error stream, `argv` is unchanged, and the call may be
/// repeated. Once it has succeeded, further calls in that process fail with EALREADY, even after
/// shutdown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_init(argc: *mut c_int, argv: *mut *const c_char) -> c_int {
    status(|| {
        let options = Options::from_environment().map_err(|invalid| log_error(invalid.into()))?;
        // SAFETY: F1.
        let (Some(count), false) = (unsafe { argc.as_mut() }, argv.is_null()) else {
            return start(options);
        };
        let length = (*count).try_into().map_err(|_| invalid("argc is negative"))?;
        // SAFETY: F1.
        let argv = unsafe { slice::from_raw_parts_mut(argv, length) };
        // SAFETY: F1.
        let text =
            |&it: &*const c_char| (!it.is_null()).then(|| unsafe { CStr::from_ptr(it) }.to_bytes());
        let arguments =
            argv.iter().map(text).collect::<Option<Vec<_>>>().required("an element of argv")?;
        let (options, kept) =
            options.parse(&arguments).map_err(|invalid| log_error(invalid.into()))?;
        let own = kept.iter().map(|&at| arguments[at]).take_while(|&it| it != b"--");
        for option in own.filter_map(resembled_by) {
            log::report(format_args!(
                "an argument is left to the program, since it is not spelt {option}"
            ));
        }
        start(options)?;
        kept.iter().enumerate().for_each(|(to, &from)| argv[to] = argv[from]);
        argv[kept.len()..].fill(ptr::null());
        *count = kept.len() as c_int;
        Ok(())
    })
}

fn start(options: Options) -> Result<()> {
    static STARTING: PerProcess<Mutex<()>> = PerProcess::new();
    let _alone = lock(STARTING.get_or_init(Mutex::default));
    check_unstarted()?;
    log::start();
    sanitizers::install_hooks();
    own_state::install_hook();
    let ignores_load = options.ignores_load;
    let runtime = policy::choose(stalls::apply(options.into_builder()), ignores_load)
        .build()
        .map_err(log_error)?;
    // A thread of its own keeps the runtime and drops it at shutdown, because `arachne_shutdown`
    // may be called from a worker or a signal handler, and cannot wait.
    let (hand_over, handed) = mpsc::channel();
    let builder = std::thread::Builder::new().name("arachne-keeper".to_owned());
    arachne::spawn_os_thread(builder, move || handed.recv().map(stop_when_asked))?;
    fork::install_handlers();
    crate::runtime::PROCESS_ID.store(std::process::id(), Release);
    HANDLE.get_or_init(|| runtime.handle());
    PHASE.store(RUNNING, Release);
    hand_over.send(runtime).map_err(|_| io::Error::other("the keeper has gone").into())
}

/// Writes `error` to the error stream, with the option that caused it, and converts it to an error
/// number.
fn log_error(error: Error) -> Errno {
    if let Error::InvalidSetting(invalid) = &error
        && let Some(option) = option_for(invalid.setting())
    {
        log::report(format_args!("{option}: {error}"));
    } else {
        log::report(&error);
    }
    Errno::of(&error)
}

fn stop_when_asked(runtime: Runtime) {
    await_phase(STOPPING);
    drop(runtime);
    exit::fail_all_waiters();
    PHASE.store(STOPPED, Release);
    wake_phase_waiters();
}

/// Asks the runtime to stop, and returns. Any thread may call it, any number of times, and so may a
/// signal handler. So before arachne_init(), it sets errno to ENXIO but writes no message.
///
/// Threads that have not started never will. Started ones go on for up to a second, as long as they
/// are runnable. A thread that is blocked, or unfinished after that, never runs again, so first
/// join those that matter.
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
/// thread, it returns at once with errno set to EDEADLK, and in a forked child that has no runtime of
/// its own, with ESHUTDOWN.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_wait_termination() {
    or_else((), || match (PHASE.load(Acquire), arachne::internal::runner_number()) {
        (phase @ (UNSTARTED | FORKED), _) => Err(not_running(phase)),
        (_, Some(_)) => Err(misuse(libc::EDEADLK, "an Arachne thread cannot wait for termination")),
        _ => {
            await_phase(STOPPED);
            sanitizers::acquire_all();
            Ok(())
        }
    });
}
