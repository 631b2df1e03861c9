//! The tools that show what a program is doing, with the real debugger and profiler.

mod dumps;
mod metrics;
mod outside_tools;
mod preemptions;
mod spans;
mod stalls;
mod takeovers;
mod traces;
