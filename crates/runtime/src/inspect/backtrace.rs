//! Taking another kernel thread's backtrace, and resolving code addresses to function names.

use std::ptr;

use crate::sys::interrupt;

/// The return addresses on the stack of another kernel thread of this process.
pub(super) fn of_kernel_thread(tid: i32) -> Option<Vec<usize>> {
    interrupt::return_addresses(tid)
        .inspect_err(|error| tracing::debug!(%error, "could not take a backtrace"))
        .ok()
}

/// Formats a backtrace, without the signal handler's frames at the top or the runtime's frames
/// below the work's entry point.
pub(super) fn describe_stack(return_addresses: &[usize]) -> String {
    let frames: Vec<_> = return_addresses.iter().map(|&address| functions_at(address)).collect();
    // Depending on the debug info, a frame's module may show in its function name, only in its file
    // path, or in neither. So match both spellings.
    let is_handler = |it: &String| it.replace('-', "_").contains("signal_hook_registry");
    let is_entry = |it: &String| it.contains("context::job::") || it.contains("context/job.rs");
    // Skip the handler's outermost frame and the kernel's signal trampoline, which comes between
    // the handler and the interrupted code.
    let first =
        frames.iter().rposition(|frame| frame.iter().any(is_handler)).map_or(0, |at| at + 2);
    let own = frames.iter().skip(first).flatten().take_while(|function| !is_entry(function));
    own.enumerate().map(|(depth, function)| format!("{depth:4}: {function}\n")).collect()
}

pub(super) fn describe_function(address: usize) -> String {
    // `resolve` expects a return address, and looks up the byte before it.
    functions_at(address + 1).pop().unwrap_or_default()
}

/// Describes the functions at an address, innermost inlined one first. Falls back to the address
/// itself.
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
