//! System calls that block only the calling thread.

// From the bottom up. The header declares the functions in this order.
mod system;
pub(crate) mod table;
mod waiting;

mod transfer;
mod vectors;

mod receive;
mod send;
mod sendfile;

mod connections;
mod poll;
