//! The byte formats and the limits of Reliable Datagram Sockets: no I/O, no clock, no `unsafe`.
//!
//! This crate serves the other `rds` crates. The bytes are a stable interface; of the types, only
//! those that `rds-sock` or `rds-daemon` exports again are.
//!
//! No parser here panics, whatever its input. A writer panics only if its caller lends it less room
//! than the format's stated size.

#![forbid(unsafe_code)]

pub mod cluster;
pub mod codec;
pub mod datagram;
pub mod limits;
pub mod linux;
pub mod local;
pub mod mad;
pub mod roce;
pub mod session;
