//! The C library. cbindgen generates `include/arachne.h` from these sources: the doc comments of
//! exported items become its comments, and its preamble is in `cbindgen.toml`.
//!
//! # Rules
//! - **F1.** A pointer from C is null, or is valid for what the header says is done with it, for as
//!   long as the header says. A function pointer from C may be called as the header says, on any
//!   thread.
//! - **F2.** A call to libc gets only pointers of the kind that its manual page asks for.
//! - **F3.** An object that lives in C's memory is reached only through atomics, or under its own
//!   lock. It does not move, and is not destroyed, while it is in use.
//! - **F4.** A handle that the library allocates is freed once, by the call that the header names,
//!   and C does not use it afterwards.
//! - **F5.** A function of the C++ runtime or of a sanitizer, if it is linked, has the signature and the
//!   contract that their public headers give.
//! - **F6.** The program may run in any floating-point mode, and call the library in it. No result of the library's
//!   depends on how its few floating-point operations round.

// Types have C's names, and rule F1 is the safety contract of every exported function.
#![allow(non_camel_case_types, clippy::missing_safety_doc, unreachable_pub)]

// From the bottom up. Each module imports only from those before it, and the header declares the
// functions in this order.
mod log;
mod weak;

mod exceptions;
mod sanitizers;

mod boundary;
mod clock;
mod runtime;

mod options;
mod policy;
mod stalls;

mod thread;

/// cbindgen:ignore
mod libc_wrappers;

mod io;

mod fork;

mod lifecycle;
mod sync;

mod arbiter;
mod delegate;
mod inspect;
mod metrics;
mod stage;
mod version;
