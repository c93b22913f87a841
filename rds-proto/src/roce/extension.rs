//! The header that `udp` mode adds to every RC packet: what loss recovery needs and RC lacks.

use super::{ParseError, Psn, field, put, take};

/// The version of `udp` mode. It is agreed in the handshake, and repeated in every packet.
pub const TRANSPORT_VERSION: u8 = 1;

const FLAG_INCOMPLETE: u8 = 0x01;
const FLAG_MTU_PROBE: u8 = 0x02;
const FLAG_PATH_PROBE: u8 = 0x04;
const FLAG_PATH_ECHO: u8 = 0x08;

/// A packet's number, and the acknowledgement of the other direction.
///
/// The version comes first so that no analyser takes the bytes for an Ethertype or an EoIB header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extension {
    /// Rises with every packet of this direction, retransmissions and acknowledgements included.
    pub packet_number: u64,
    /// Every earlier PSN has arrived.
    pub expected_psn: Psn,
    /// The low half of the highest number that arrived on a SEND or with AckReq.
    pub newest_packet: u32,
    /// How long ago that packet arrived. The maximum means at least that long.
    pub ack_delay_micros: u16,
    /// Packets that arrived marked "congestion experienced", wrapping.
    pub congestion_marks: u16,
    /// The length of the latest MTU probe that arrived.
    pub probed_bytes: u16,
    /// More has arrived than this packet lists: it says nothing of PSNs past its last range.
    pub incomplete: bool,
    /// This packet is padded to try a size.
    pub mtu_probe: bool,
    /// This packet only tries a path, and acknowledges nothing. `newest_packet` is a stamp.
    pub path_probe: bool,
    /// This packet only returns a path probe's stamp, along the path that the probe took.
    pub path_echo: bool,
}

impl Extension {
    pub const BYTES: usize = 24;

    /// Returns the header, its ranges, and what follows them.
    #[inline]
    pub(super) fn parse(bytes: &[u8]) -> Result<(Self, AckRanges<'_>, &[u8]), ParseError> {
        let (header, rest) = take::<{ Self::BYTES }>(bytes, "extension header")?;
        if header[0] != TRANSPORT_VERSION {
            return Err(ParseError::TransportVersion(header[0]));
        }
        let (ranges, rest) = rest
            .split_at_checked(usize::from(header[4]) * AckRange::BYTES)
            .ok_or(ParseError::Truncated("acknowledgement ranges"))?;
        let extension = Self {
            incomplete: header[1] & FLAG_INCOMPLETE != 0,
            mtu_probe: header[1] & FLAG_MTU_PROBE != 0,
            path_probe: header[1] & FLAG_PATH_PROBE != 0,
            path_echo: header[1] & FLAG_PATH_ECHO != 0,
            ack_delay_micros: u16::from_be_bytes(field(header, 2)),
            expected_psn: Psn::from_wire(field(header, 5)),
            packet_number: u64::from_be_bytes(field(header, 8)),
            newest_packet: u32::from_be_bytes(field(header, 16)),
            congestion_marks: u16::from_be_bytes(field(header, 20)),
            probed_bytes: u16::from_be_bytes(field(header, 22)),
        };
        Ok((extension, AckRanges(ranges.as_chunks().0), rest))
    }

    #[inline]
    pub(super) fn to_bytes(self, range_count: u8) -> [u8; Self::BYTES] {
        let mut header = [0; Self::BYTES];
        header[0] = TRANSPORT_VERSION;
        header[1] = (u8::from(self.incomplete) * FLAG_INCOMPLETE)
            | (u8::from(self.mtu_probe) * FLAG_MTU_PROBE)
            | (u8::from(self.path_probe) * FLAG_PATH_PROBE)
            | (u8::from(self.path_echo) * FLAG_PATH_ECHO);
        put(&mut header, 2, &self.ack_delay_micros.to_be_bytes());
        header[4] = range_count;
        put(&mut header, 5, &self.expected_psn.to_wire());
        put(&mut header, 8, &self.packet_number.to_be_bytes());
        put(&mut header, 16, &self.newest_packet.to_be_bytes());
        put(&mut header, 20, &self.congestion_marks.to_be_bytes());
        put(&mut header, 22, &self.probed_bytes.to_be_bytes());
        header
    }
}

/// A run of missing PSNs, then a run that arrived. The first starts at the expected PSN, and each
/// other where the one before it ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AckRange {
    pub missing: u16,
    pub received: u16,
}

impl AckRange {
    pub const BYTES: usize = 4;

    pub(super) fn to_bytes(self) -> [u8; Self::BYTES] {
        (u32::from(self.missing) << 16 | u32::from(self.received)).to_be_bytes()
    }
}

/// The ranges of a received packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AckRanges<'a>(&'a [[u8; AckRange::BYTES]]);

impl AckRanges<'_> {
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = AckRange> {
        self.0.iter().map(|range| AckRange {
            missing: u16::from_be_bytes(field(range, 0)),
            received: u16::from_be_bytes(field(range, 2)),
        })
    }
}
