//! Requests and replies. Bincode names a variant by its position and a field by its order, so within
//! a protocol version variants are only ever added at the end, and fields never.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Info;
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
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// The shared memory's descriptor comes with this frame. Only wake frames follow.
    Bound {
        addr: SocketAddr,
        id: SocketId,
        layout: u16,
    },
    Denied(Denial),
    Info(Info),
}

/// Why the daemon did not do as asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Denial {
    PortInUse {
        addr: SocketAddr,
        pid: u32,
        program: String,
    },
    /// Linux's RDS keeps the port for itself.
    PortReserved,
    /// The daemon has no layout as old as the client's.
    Layout { oldest: u16 },
    /// A limit was reached, which the text names.
    Exhausted(String),
}
