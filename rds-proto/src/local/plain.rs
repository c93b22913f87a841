//! Plain frames, for a client that cannot map memory: `docs/plain-frames.md` is their specification.
//!
//! A frame is a [`Header`], a [`Request`] or a [`Reply`], and for some kinds a payload or text.

use std::net::{IpAddr, SocketAddr};

use super::record::{EventRecord, Subject};
use crate::cluster::Mgid;
use crate::codec::{Field, Writer};
use crate::datagram::{Fate, MAX_DATAGRAM_BYTES, SocketId};
use crate::{field_enum, field_struct};

/// The first byte of every frame. The local protocol will never have a version of this number.
pub const MAGIC: u8 = b'P';

pub const VERSION: u8 = 1;

/// The longest body in either direction, with room for the fields of later kinds.
pub const MAX_BODY_BYTES: usize = MAX_DATAGRAM_BYTES + 1024;

/// A flag of `Send`: refuse the datagram if it would have to wait.
pub const DONT_WAIT: u16 = 1;

field_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Header {
        pub magic: u8,
        pub version: u8,
        pub body_bytes: u32,
        /// The client's choice, which the answer repeats. With 0, only a failure is answered.
        pub tag: u32,
    }
}

field_enum! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Request as "kind of request" {
        Bind { port: u16 } = 1,
        /// The payload follows. A time to live of 0 is none.
        Send { to: SocketAddr, flags: u16, time_to_live_ms: u32, pin: SocketId } = 2,
        Flush = 3,
        Cancel { to: SocketAddr } = 4,
        Set { option: u8, value: u64 } = 5,
        Watch { subject: Subject } = 6,
        Unwatch { subject: Subject } = 7,
        /// Text follows, as it does the next two.
        Hold = 8,
        Release = 9,
        Find = 10,
    }
}

field_enum! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Reply as "kind of reply" {
        Bound { addr: SocketAddr, id: SocketId } = 65,
        /// The payload follows.
        Datagram { from: SocketAddr, sender: SocketId, group: Option<Mgid> } = 66,
        /// `undelivered` counts the datagrams refused or reported since the last such answer.
        Flushed { undelivered: u64 } = 67,
        /// Text follows.
        Report { to: SocketAddr, fate: Fate, first: u64, count: u64, member: Option<IpAddr> } = 68,
        /// Text follows.
        Error { code: Code } = 69,
        /// The last frame. `taken` counts the client's frames that were acted on. Text follows.
        Closed { code: Code, taken: u64 } = 70,
        Done = 71,
        Accepted { to: SocketAddr, number: u64 } = 72,
        Found { addr: SocketAddr, id: SocketId } = 73,
        Event { event: EventRecord } = 74,
    }
}

field_enum! {
    /// Why a request failed, or a connection ends.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Code as "code" {
        AsAsked = 0,
        Invalid = 1,
        Unsupported = 2,
        TooLarge = 3,
        InUse = 4,
        Limit = 5,
        WouldWait = 6,
        NotFound = 7,
        NoAnswer = 8,
        NotReading = 9,
        Internal = 10,
        Forbidden = 11,
    }
}

/// Appends a frame but for its last `more_bytes`, which the caller appends.
#[inline]
pub fn begin_frame(out: &mut Vec<u8>, tag: u32, fields: &impl Field, more_bytes: usize) {
    let mut bytes = [0; crate::codec::largest(&[Request::BYTES, Reply::BYTES])];
    let mut writer = Writer::new(&mut bytes);
    writer.put(fields);
    let len = writer.written();
    let header = Header {
        magic: MAGIC,
        version: VERSION,
        body_bytes: (len + more_bytes) as u32,
        tag,
    };
    out.extend(header.to_bytes::<{ Header::BYTES }>());
    out.extend(&bytes[..len]);
}
