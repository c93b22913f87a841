//! InfiniBand's own transport headers.

use super::{ParseError, Psn, field, put, take};

/// A queue pair number: 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Qpn(u32);

impl Qpn {
    /// Where management datagrams go.
    pub const GENERAL_SERVICES: Self = Self(1);

    /// Takes the low 24 bits.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & 0x00ff_ffff)
    }

    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    #[inline]
    pub const fn from_wire([high, middle, low]: [u8; 3]) -> Self {
        Self(u32::from_be_bytes([0, high, middle, low]))
    }

    #[inline]
    pub const fn to_wire(self) -> [u8; 3] {
        let [_, high, middle, low] = self.0.to_be_bytes();
        [high, middle, low]
    }
}

/// The service and operation of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode(pub u8);

impl Opcode {
    pub const RC_SEND_FIRST: Self = Self(0x00);
    pub const RC_SEND_MIDDLE: Self = Self(0x01);
    pub const RC_SEND_LAST: Self = Self(0x02);
    pub const RC_SEND_ONLY: Self = Self(0x04);
    pub const RC_ACKNOWLEDGE: Self = Self(0x11);
    pub const UD_SEND_ONLY: Self = Self(0x64);
}

/// The base transport header, which starts every packet. Only the default partition is spoken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bth {
    pub opcode: Opcode,
    pub solicited: bool,
    pub migrated: bool,
    /// Zero bytes between the payload and the CRC: 0 to 3.
    pub pad_bytes: u8,
    pub destination: Qpn,
    pub ack_request: bool,
    pub psn: Psn,
}

impl Bth {
    pub const BYTES: usize = 12;
    /// A full member of the default partition.
    pub const PARTITION_KEY: u16 = 0xffff;

    /// A header with no flag set.
    #[inline]
    pub const fn new(opcode: Opcode, destination: Qpn, psn: Psn) -> Self {
        Self {
            opcode,
            solicited: false,
            migrated: false,
            pad_bytes: 0,
            destination,
            ack_request: false,
            psn,
        }
    }

    /// Returns the header and what follows it.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), ParseError> {
        let (header, rest) = take::<{ Self::BYTES }>(bytes, "BTH")?;
        if header[1] & 0x0f != 0 {
            return Err(ParseError::HeaderVersion(header[1] & 0x0f));
        }
        // The top bit is the kind of membership, and a full member hears both kinds.
        let partition = u16::from_be_bytes(field(header, 2));
        if partition | 0x8000 != Self::PARTITION_KEY {
            return Err(ParseError::Partition(partition));
        }
        let bth = Self {
            opcode: Opcode(header[0]),
            solicited: header[1] & 0x80 != 0,
            migrated: header[1] & 0x40 != 0,
            pad_bytes: (header[1] >> 4) & 3,
            destination: Qpn::from_wire(field(header, 5)),
            ack_request: header[8] & 0x80 != 0,
            psn: Psn::from_wire(field(header, 9)),
        };
        Ok((bth, rest))
    }

    #[inline]
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut header = [0; Self::BYTES];
        header[0] = self.opcode.0;
        header[1] = u8::from(self.solicited) << 7
            | u8::from(self.migrated) << 6
            | (self.pad_bytes & 3) << 4;
        put(&mut header, 2, &Self::PARTITION_KEY.to_be_bytes());
        put(&mut header, 5, &self.destination.to_wire());
        header[8] = u8::from(self.ack_request) << 7;
        put(&mut header, 9, &self.psn.to_wire());
        header
    }
}

/// The acknowledgement extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: u8,
    /// Messages completed, modulo 2^24.
    pub message_count: u32,
}

impl Aeth {
    pub const BYTES: usize = 4;
    /// An acknowledgement with no credit information.
    pub const ACK: u8 = 0x1f;
    pub const NAK_INVALID_REQUEST: u8 = 0x61;

    /// Returns the header and what follows it.
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), ParseError> {
        let (header, rest) = take::<{ Self::BYTES }>(bytes, "AETH")?;
        let aeth = Self {
            syndrome: header[0],
            message_count: u32::from_be_bytes(*header) & 0x00ff_ffff,
        };
        Ok((aeth, rest))
    }

    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut header = self.message_count.to_be_bytes();
        header[0] = self.syndrome;
        header
    }
}

/// The datagram extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deth {
    pub q_key: u32,
    pub source: Qpn,
}

impl Deth {
    pub const BYTES: usize = 8;
    /// What a management datagram from QP 1 carries.
    pub const GENERAL_SERVICES: Self = Self {
        q_key: 0x8001_0000,
        source: Qpn::GENERAL_SERVICES,
    };

    /// Returns the header and what follows it.
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), ParseError> {
        let (header, rest) = take::<{ Self::BYTES }>(bytes, "DETH")?;
        let deth = Self {
            q_key: u32::from_be_bytes(field(header, 0)),
            source: Qpn::from_wire(field(header, 5)),
        };
        Ok((deth, rest))
    }

    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut header = [0; Self::BYTES];
        put(&mut header, 0, &self.q_key.to_be_bytes());
        put(&mut header, 5, &self.source.to_wire());
        header
    }
}
