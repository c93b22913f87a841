//! A capture: what a client asks for, and the records that the daemon then sends it.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{field_enum, field_struct};

/// Which packets to record, and how much of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// Only those to or from this block: its first address, and the length of its prefix.
    pub peers: Option<(IpAddr, u8)>,
    pub snap_bytes: u16,
}

field_enum! {
    /// What the recorded bytes are. A `channel` tells one of its carrier's channels from the others.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Form as "captured form" {
        /// A UDP payload. `ecn` is the two bits of its IP header.
        Udp { ecn: u8 } = 1,
        /// A piece of the byte stream to or from a Linux kernel, and the low half of its offset.
        Stream { channel: u32, offset: u32 } = 2,
        TcpMessage { channel: u32 } = 3,
        /// `is_linux` if it is in a kernel's dialect.
        VerbsMessage { channel: u32, is_linux: bool } = 4,
    }
}

field_struct! {
    /// How a packet came or went. Only UDP has ports.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Passage {
        pub is_outbound: bool,
        pub local: SocketAddr,
        pub remote: SocketAddr,
        pub form: Form,
    }
}

field_struct! {
    /// Goes before a packet's bytes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PacketHeader {
        pub unix_nanos: u64,
        /// The packets that the capture has had no room for so far.
        pub dropped: u64,
        /// The packet's length, and how much of it follows.
        pub whole_bytes: u16,
        pub kept_bytes: u16,
        pub passage: Passage,
    }
}

field_enum! {
    /// Why a capture is over.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
    pub enum Ending as "ending" {
        #[error("its client asked")]
        Asked = 1,
        #[error("the daemon stopped")]
        Stopped = 2,
        #[error("its user is no longer an admin of the daemon")]
        Revoked = 3,
    }
}

field_enum! {
    /// What follows `Reply::Capturing`, end to end.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Record as "capture record" {
        Packet { header: PacketHeader } = 1,
        End { why: Ending, dropped: u64 } = 2,
    }
}
