//! The byte formats of Reliable Datagram Sockets: no I/O, no clock, no `unsafe`.
//!
//! This crate serves the other `rds` crates. The bytes are a stable interface; these types are not.

#![forbid(unsafe_code)]

pub mod mad;
pub mod roce;
