#![no_main]

#[allow(dead_code)]
#[path = "../../crates/ffi/src/options.rs"]
mod options;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| options::check(bytes));
