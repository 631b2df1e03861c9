//! System calls that block only the calling thread.

mod calls;
mod poll;
mod table;
mod waiting;
