//! Requests and replies. Bincode names a variant by its position and a field by its order, so within
//! a protocol version variants are only ever added at the end, and fields never.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::capture::Selection;
use super::{Bookmark, Examination, Info, Page};
use crate::cluster::{Listing, Query};
use crate::datagram::SocketId;

/// Has no field of variable length, so that decoding one allocates nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Makes this connection a socket. Port 0 asks for any free one. `layout` is the newest version
    /// of the shared memory that the client knows.
    Bind {
        port: u16,
        layout: u16,
    },
    Info,
    /// Makes this connection the socket that an earlier daemon bound. The descriptor of its shared
    /// memory, of version `layout`, comes with the frame.
    Reattach {
        id: SocketId,
        token: u128,
        layout: u16,
    },
    /// Binds a new socket on shared memory that is already in use, after `UnknownSocket`. Its
    /// descriptor comes with the frame.
    Adopt {
        addr: SocketAddr,
        layout: u16,
    },
    /// The reply waits for the cluster's master.
    Query(Query),
    Page(Bookmark),
    /// Ends the connection with this peer, and opens another.
    Reset(IpAddr),
    /// Sets the level, or with none only asks for it.
    LogLevel(Option<LogLevel>),
    /// The reply waits until the way to this host has been tried, for up to 7 s.
    Examine(IpAddr),
    /// Makes this connection a capture.
    Capture(Selection),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// Descriptors come with this frame: the daemon's lifeline; for a new socket, the locked file
    /// that keeps its port; and after `Bind`, the shared memory. Only wake frames follow.
    Bound {
        addr: SocketAddr,
        id: SocketId,
        layout: u16,
        token: u128,
    },
    Denied(Denial),
    Info(Box<Info>),
    Listing(Listing),
    Page(Page),
    /// Whether there was a session to reset.
    Reset(bool),
    /// The level that now holds. None if the daemon is part of a program that keeps its own log.
    LogLevel(Option<LogLevel>),
    Examination(Examination),
    /// Only the capture's records follow.
    Capturing,
}

/// Why the daemon did not do as asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Denial {
    /// The pid is zero, and the program empty, if the holder is hidden from the client.
    #[error("{addr} is in use")]
    PortInUse {
        addr: SocketAddr,
        pid: u32,
        program: String,
    },
    /// Linux's RDS keeps the port for itself.
    #[error("the port is reserved")]
    PortReserved,
    #[error(
        "it knows ring layout versions {oldest} to {newest}, and this client has version {asked}"
    )]
    Layout {
        oldest: u16,
        newest: u16,
        asked: u16,
    },
    /// A limit was reached, which the text names.
    #[error("{0}")]
    Exhausted(String),
    #[error("it has no record of the socket")]
    UnknownSocket,
    #[error("it serves another address now, {0}")]
    OtherAddress(IpAddr),
    #[error("it cannot use the socket's shared memory: {0}")]
    Memory(String),
    /// The text says why.
    #[error("it has no master: {0}")]
    NoMaster(String),
    /// The daemon's policy does not allow it. The text says who may not do what.
    #[error("{0}")]
    Forbidden(String),
}
