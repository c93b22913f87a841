//! `librds_preload.so`: `socket(AF_RDS, SOCK_SEQPACKET, 0)` for unmodified programs, through `rdsd`.
//!
//! The application's descriptor is a placeholder: an unconnected Unix socket, which keeps its flags
//! and its `SOL_SOCKET` options. [`table`] says which numbers are such placeholders, and [`entry`]
//! passes every call on any other to the C library. `docs/preload.md` lists what differs from Linux.

mod address;
mod entry;
mod epoll;
mod failure;
mod fork;
mod own;
mod poll;
mod socket;
mod sys;
mod table;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

type Result<T> = rustix::io::Result<T>;

/// No state here is left half-changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
