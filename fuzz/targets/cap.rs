#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| arachne_arbiter::daemon::fuzz::cap(bytes));
