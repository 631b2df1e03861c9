//! Putting names to code addresses.

use std::ptr;

use crate::sys::interrupt;

/// The return addresses on the stack of another kernel thread of this process.
pub(super) fn of_kernel_thread(tid: i32) -> Option<Vec<usize>> {
    interrupt::return_addresses(tid)
        .inspect_err(|error| tracing::debug!(%error, "could not take a backtrace"))
        .ok()
}

/// Leaves out the signal handler at one end, and the worker's loop at the other.
pub(super) fn describe_stack(return_addresses: &[usize]) -> String {
    let frames: Vec<_> = return_addresses.iter().map(|&address| functions_at(address)).collect();
    let is_in = |module| move |frame: &Vec<String>| frame.iter().any(|it| it.contains(module));
    // The kernel's trampoline comes between the handler and the code that it interrupted.
    let first = frames.iter().rposition(is_in("signal_hook_registry")).map_or(0, |at| at + 2);
    let own = frames.iter().skip(first).flatten();
    let own = own.take_while(|function| !function.starts_with("arachne::context::job::"));
    own.enumerate().map(|(depth, function)| format!("{depth:4}: {function}\n")).collect()
}

pub(super) fn describe_function(address: usize) -> String {
    functions_at(address + 1).pop().unwrap_or_default()
}

/// Those that were inlined come first.
fn functions_at(return_address: usize) -> Vec<String> {
    let mut functions = Vec::new();
    backtrace::resolve(ptr::without_provenance_mut(return_address), |symbol| {
        let Some(name) = symbol.name() else { return };
        functions.push(match symbol.filename().zip(symbol.lineno()) {
            Some((file, line)) => format!("{name:#} at {}:{line}", file.display()),
            None => format!("{name:#}"),
        });
    });
    if functions.is_empty() {
        functions.push(format!("{return_address:#x}"));
    }
    functions
}
