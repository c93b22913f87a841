//! The packets of standard RoCEv2 that a connection of SENDs needs.

use std::time::Duration;

use super::packet::{parse_mad, split};
use super::{Aeth, Bth, CRC_BYTES, Opcode, ParseError, Psn, Qpn, put};
use crate::mad::MAD_BYTES;

/// Where every RoCEv2 packet is sent.
pub const UDP_PORT: u16 = 4791;
pub const ACKNOWLEDGE_BYTES: usize = Bth::BYTES + Aeth::BYTES + CRC_BYTES;

/// The most payload that one packet of a connection carries: 256 to 4,096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathMtu(u8);

impl PathMtu {
    pub const LARGEST: Self = Self(5);

    pub fn from_code(code: u8) -> Option<Self> {
        (1..=Self::LARGEST.0).contains(&code).then_some(Self(code))
    }

    /// The largest that is no more than `bytes`.
    pub fn within(bytes: usize) -> Option<Self> {
        let mut all = (1..=Self::LARGEST.0).map(Self);
        all.rfind(|mtu| mtu.bytes() <= bytes)
    }

    pub fn smaller(self) -> Option<Self> {
        Self::from_code(self.0 - 1)
    }

    pub const fn code(self) -> u8 {
        self.0
    }

    pub const fn bytes(self) -> usize {
        128 << self.0
    }
}

/// Where a SEND packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub first: bool,
    pub last: bool,
}

impl Position {
    /// `None` for any operation but a plain SEND.
    pub fn of(opcode: Opcode) -> Option<Self> {
        let (first, last) = match opcode {
            Opcode::RC_SEND_FIRST => (true, false),
            Opcode::RC_SEND_MIDDLE => (false, false),
            Opcode::RC_SEND_LAST => (false, true),
            Opcode::RC_SEND_ONLY => (true, true),
            _ => return None,
        };
        Some(Self { first, last })
    }

    pub fn opcode(self) -> Opcode {
        match (self.first, self.last) {
            (true, false) => Opcode::RC_SEND_FIRST,
            (false, false) => Opcode::RC_SEND_MIDDLE,
            (false, true) => Opcode::RC_SEND_LAST,
            (true, true) => Opcode::RC_SEND_ONLY,
        }
    }
}

/// How long a requester must wait after an RNR NAK: five bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// The shortest that is no less than `wait`, or else the longest there is.
    pub fn at_least(wait: Duration) -> Self {
        let enough = (1..32).map(Self).find(|timer| timer.duration() >= wait);
        enough.unwrap_or(Self(0))
    }

    pub fn duration(self) -> Duration {
        // Even codes double, odd ones lie halfway, and 0 stands for 32.
        let tens_of_micros = match self.0 {
            0 => 1 << 16,
            1 => 1,
            code => (2 + u64::from(code % 2)) << (code / 2 - 1),
        };
        Duration::from_micros(10 * tens_of_micros)
    }
}

/// What an Acknowledge says. An ACK's PSN is the last accepted, and a NAK's the first that was not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Its credits are not read, and none are given.
    Ack,
    NotReady(RnrTimer),
    SequenceError,
    InvalidRequest,
    RemoteAccessError,
    RemoteOperationError,
}

impl Syndrome {
    fn parse(byte: u8) -> Result<Self, ParseError> {
        Ok(match byte {
            0x00..=Aeth::ACK => Self::Ack,
            0x20..=0x3f => Self::NotReady(RnrTimer(byte & 0x1f)),
            0x60 => Self::SequenceError,
            Aeth::NAK_INVALID_REQUEST => Self::InvalidRequest,
            0x62 => Self::RemoteAccessError,
            0x63 => Self::RemoteOperationError,
            _ => return Err(ParseError::Syndrome(byte)),
        })
    }

    fn to_byte(self) -> u8 {
        match self {
            Self::Ack => Aeth::ACK,
            Self::NotReady(timer) => 0x20 | timer.0,
            Self::SequenceError => 0x60,
            Self::InvalidRequest => Aeth::NAK_INVALID_REQUEST,
            Self::RemoteAccessError => 0x62,
            Self::RemoteOperationError => 0x63,
        }
    }
}

/// A UDP payload, parsed. Its ICRC is for [`Flow`](super::Flow) to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StandardPacket<'a> {
    /// Any RC packet but an Acknowledge, and what lies between its BTH and its padding.
    Request(Bth, &'a [u8]),
    Acknowledge(Bth, Syndrome),
    /// A management datagram for QP 1.
    Mad(&'a [u8; MAD_BYTES]),
}

impl<'a> StandardPacket<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ParseError> {
        let (bth, rest) = split(bytes)?;
        match bth.opcode {
            Opcode::RC_ACKNOWLEDGE => {
                let syndrome = Syndrome::parse(Aeth::parse(rest)?.0.syndrome)?;
                Ok(Self::Acknowledge(bth, syndrome))
            }
            Opcode(..0x20) => {
                let length = rest.len().checked_sub(bth.pad_bytes.into());
                let length = length.ok_or(ParseError::Truncated("padding"))?;
                Ok(Self::Request(bth, &rest[..length]))
            }
            Opcode::UD_SEND_ONLY => parse_mad(&bth, rest).map(Self::Mad),
            Opcode(other) => Err(ParseError::Opcode(other)),
        }
    }
}

/// The length of the request that carries this much.
pub const fn request_bytes(payload_bytes: usize) -> usize {
    Bth::BYTES + payload_bytes.next_multiple_of(4) + CRC_BYTES
}

/// Appends a request with its padding, and room for its ICRC.
pub fn append_request(packets: &mut Vec<u8>, bth: Bth, payload: &[u8]) {
    let end = packets.len() + request_bytes(payload.len());
    let pad_bytes = (payload.len().wrapping_neg() % 4) as u8;
    packets.extend_from_slice(&Bth { pad_bytes, ..bth }.to_bytes());
    packets.extend_from_slice(payload);
    packets.resize(end, 0);
}

/// An Acknowledge, with room for its ICRC.
pub fn acknowledge_packet(
    destination: Qpn,
    psn: Psn,
    syndrome: Syndrome,
    message_count: u32,
) -> [u8; ACKNOWLEDGE_BYTES] {
    let aeth = Aeth {
        syndrome: syndrome.to_byte(),
        message_count,
    };
    let mut packet = [0; ACKNOWLEDGE_BYTES];
    let bth = Bth::new(Opcode::RC_ACKNOWLEDGE, destination, psn);
    put(&mut packet, 0, &bth.to_bytes());
    put(&mut packet, Bth::BYTES, &aeth.to_bytes());
    packet
}
