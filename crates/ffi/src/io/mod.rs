//! System calls that block only the calling thread.

mod calls;
mod poll;
pub(crate) mod table;
mod waiting;
