//! librds: Reliable Datagram Sockets for C.
//!
//! The doc comments of what is exported become `include/rds.h`. Every `unsafe` block here relies on
//! the same promise of the C caller: a pointer is null, or valid for the size passed with it.

#![allow(unsafe_code)]

mod address;
mod arguments;
mod directory;
mod failure;
mod options;
mod receive;
mod reports;
mod send;
mod socket;
