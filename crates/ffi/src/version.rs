//! The library's version. The header's macros for it come from `tests/header.rs`.

use std::ffi::c_char;

/// Returns the version of the library that is running, such as "1.2.3". ARACHNE_VERSION is that of the
/// header with which the program was compiled.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
