//! Checks for a fuzzer to call. Each takes any bytes, and panics only if it has found a bug.

mod page;
mod parsers;
#[cfg(test)]
mod tests;

pub use page::page;
pub use parsers::{cap, cpu_list, message};
