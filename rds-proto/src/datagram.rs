//! What the wire, the store and the rings all say about a datagram.
//!
//! In each of them a datagram is its length, in four big-endian bytes, then its payload. So a run of
//! datagrams moves from one to the next by a single copy.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::codec::{DecodeError, Field, Reader, Writer};

/// The largest datagram: 1 MiB.
pub const MAX_DATAGRAM_BYTES: usize = 1 << 20;

/// The size of the length that precedes each payload.
pub const PREFIX_BYTES: usize = 4;

/// The port at which every daemon answers a datagram with an empty one.
pub const PING_PORT: u16 = 0;

/// Counts the datagrams in `run`, which must hold whole ones and nothing else.
pub fn count_datagrams(mut run: &[u8]) -> Result<u32, DecodeError> {
    let mut count = 0;
    while !run.is_empty() {
        let needed = u32::from_bytes(run)? as usize;
        let alike = count_alike(run, PREFIX_BYTES + needed);
        if alike == 0 {
            let left = run.len() - PREFIX_BYTES;
            return Err(DecodeError::Truncated { needed, left });
        }
        run = &run[alike * (PREFIX_BYTES + needed)..];
        count += alike as u32;
    }
    Ok(count)
}

/// Counts the whole datagrams at the start of `bytes` that take `size` bytes each, prefix included.
///
/// Following one length to the next waits for each load in turn. Here the loads overlap.
#[doc(hidden)]
#[inline]
pub fn count_alike(bytes: &[u8], size: usize) -> usize {
    let prefix = ((size - PREFIX_BYTES) as u32).to_be_bytes();
    let (mut rest, mut count) = (bytes, 0);
    while let Some((datagram, after)) = rest.split_at_checked(size)
        && datagram.starts_with(&prefix)
    {
        (rest, count) = (after, count + 1);
    }
    count
}

/// Tells one bind of a port from every other, on any host and across restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SocketId(u64);

impl SocketId {
    /// No socket has this id. It is the source of a daemon's own answers to pings.
    pub const NONE: Self = Self(0);

    /// The id that [`to_bits`](Self::to_bits) gave `bits` for.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The id as a number, to store or to send.
    pub const fn to_bits(self) -> u64 {
        self.0
    }
}

impl fmt::Display for SocketId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl Field for SocketId {
    const BYTES: usize = u64::BYTES;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.0);
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        reader.get().map(Self)
    }
}

/// Why a datagram was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Refusal {
    /// No socket is bound to the port.
    NoSocket,
    /// The datagram was pinned to a socket id, and another socket has the port.
    OtherSocket,
    /// The daemon has its limit of unsent answers to pings.
    TooManyPings,
    /// The sender's own daemon has its limit of sessions, all in use.
    TooManyPeers,
    /// The address is one of a host's alternates, and the host is known by its first.
    AlternateAddress,
    /// The group had no member, or all had left when the datagram reached their hosts.
    EmptyGroup,
    /// The group's members were not known, and no master could be asked.
    NoMaster,
    /// A copy for each of the group's hosts, or for each member on one, would not fit a daemon's store.
    GroupTooLarge,
    /// The sender's own daemon has its limit of groups that it sends to, all in use.
    TooManyGroups,
    /// It was pinned to a socket id, and its host is a Linux kernel, whose sockets have none.
    NoSocketIds,
    /// Its host is outside the allow-list of the sender's own daemon.
    HostNotAllowed,
    /// A reason that only a later version has a name for.
    Other,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoSocket => "no socket is bound to that port",
            Self::OtherSocket => "another socket has that port now",
            Self::TooManyPings => "that host has too many pings to answer",
            Self::TooManyPeers => "this host has its limit of sessions with other hosts",
            Self::AlternateAddress => "that is an alternate address of its host: send to its first",
            Self::EmptyGroup => "the group has no members",
            Self::NoMaster => "no master could say who is in the group",
            Self::GroupTooLarge => "the group has too many members for a datagram of this size",
            Self::TooManyGroups => "this host has its limit of groups that it sends to",
            Self::NoSocketIds => {
                "it is pinned, and that host is a Linux kernel, whose sockets have no ids"
            }
            Self::HostNotAllowed => "that host is outside this host's --allow",
            Self::Other => "for a reason that this version does not know",
        })
    }
}

impl Field for Refusal {
    const BYTES: usize = 1;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put::<u8>(&match self {
            Self::Other => 0,
            Self::NoSocket => 1,
            Self::OtherSocket => 2,
            Self::TooManyPings => 3,
            Self::TooManyPeers => 4,
            Self::AlternateAddress => 5,
            Self::EmptyGroup => 6,
            Self::NoMaster => 7,
            Self::GroupTooLarge => 8,
            Self::TooManyGroups => 9,
            Self::NoSocketIds => 10,
            Self::HostNotAllowed => 11,
        });
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(match reader.get::<u8>()? {
            1 => Self::NoSocket,
            2 => Self::OtherSocket,
            3 => Self::TooManyPings,
            4 => Self::TooManyPeers,
            5 => Self::AlternateAddress,
            6 => Self::EmptyGroup,
            7 => Self::NoMaster,
            8 => Self::GroupTooLarge,
            9 => Self::TooManyGroups,
            10 => Self::NoSocketIds,
            11 => Self::HostNotAllowed,
            _ => Self::Other,
        })
    }
}

/// What became of a datagram that is not known to have been delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fate {
    /// Never delivered, now or later: it was turned away.
    Refused(Refusal),
    /// Never delivered, now or later: its sender cancelled it.
    Cancelled,
    /// Never delivered, now or later: its deadline passed.
    Expired,
    /// Delivered once or not at all, and never after a later datagram. It had been transmitted when
    /// it was cancelled or expired, or when a host lost its state.
    Unknown,
    /// Never delivered to one member of a group, now or later: its host was down.
    Skipped,
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(why) => write!(f, "refused ({why})"),
            Self::Cancelled => f.write_str("cancelled"),
            Self::Expired => f.write_str("expired (the deadline passed before transmission)"),
            Self::Skipped => f.write_str("skipped (that host is down)"),
            Self::Unknown => f.write_str("fate unknown (transmitted, but never acknowledged)"),
        }
    }
}

impl Field for Fate {
    const BYTES: usize = 1 + Refusal::BYTES;

    fn put(&self, writer: &mut Writer<'_>) {
        let (tag, why) = match *self {
            Self::Refused(why) => (1, why),
            Self::Cancelled => (2, Refusal::Other),
            Self::Expired => (3, Refusal::Other),
            Self::Unknown => (4, Refusal::Other),
            Self::Skipped => (5, Refusal::Other),
        };
        writer.put::<u8>(&tag);
        writer.put(&why);
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        match (reader.get::<u8>()?, reader.get()?) {
            (1, why) => Ok(Self::Refused(why)),
            (2, _) => Ok(Self::Cancelled),
            (3, _) => Ok(Self::Expired),
            (5, _) => Ok(Self::Skipped),
            // It claims least, so it is true of any fate that a later version adds.
            _ => Ok(Self::Unknown),
        }
    }
}
