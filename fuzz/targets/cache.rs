#![no_main]

#[path = "../../examples/memcached/answer.rs"]
mod answer;
#[path = "../../examples/memcached/cache.rs"]
mod cache;
#[path = "../../examples/memcached/duplex.rs"]
mod duplex;
#[path = "../../examples/memcached/fuzz.rs"]
mod fuzz;
#[path = "../../examples/memcached/request.rs"]
mod request;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| fuzz::check(bytes));
