//! The four packets of `udp` mode.

use super::{
    AckRange, AckRanges, Aeth, Bth, CRC_BYTES, CrcKey, Deth, Extension, Opcode, ParseError, Psn,
    Qpn, put, take,
};
use crate::mad::MAD_BYTES;

/// Where a SEND's message starts.
pub const SEND_HEADER_BYTES: usize = Bth::BYTES + Extension::BYTES;
/// What a SEND adds to its message, apart from padding.
pub const SEND_OVERHEAD_BYTES: usize = SEND_HEADER_BYTES + CRC_BYTES;
/// The length of an acknowledgement with no ranges.
pub const ACK_OVERHEAD_BYTES: usize = SEND_OVERHEAD_BYTES + Aeth::BYTES;
pub const RESET_BYTES: usize = Bth::BYTES + Aeth::BYTES + size_of::<u64>() + CRC_BYTES;
pub const MAD_PACKET_BYTES: usize = Bth::BYTES + Deth::BYTES + MAD_BYTES + CRC_BYTES;

/// A UDP payload, parsed. Its CRC is not yet checked, as the key depends on what it says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet<'a> {
    /// An RC SEND Only, which has a message, or an RC Acknowledge, which has none.
    Connected {
        bth: Bth,
        extension: Extension,
        ranges: AckRanges<'a>,
        message: Option<&'a [u8]>,
    },
    /// A NAK from a host that has no queue pair `unknown`, quoting the packet that was sent to it.
    Reset { unknown: Qpn, packet_number: u64 },
    /// A management datagram for QP 1.
    Mad(&'a [u8; MAD_BYTES]),
}

impl<'a> Packet<'a> {
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ParseError> {
        let (bth, rest) = split(bytes)?;
        match bth.opcode {
            Opcode::RC_SEND_ONLY => {
                let (extension, ranges, padded) = Extension::parse(rest)?;
                let length = padded.len().checked_sub(bth.pad_bytes.into());
                let length = length.ok_or(ParseError::Truncated("padding"))?;
                Ok(Self::Connected {
                    bth,
                    extension,
                    ranges,
                    message: Some(&padded[..length]),
                })
            }
            Opcode::RC_ACKNOWLEDGE => Self::parse_acknowledge(bth, rest),
            Opcode::UD_SEND_ONLY => parse_mad(&bth, rest).map(Self::Mad),
            Opcode(other) => Err(ParseError::Opcode(other)),
        }
    }

    fn parse_acknowledge(bth: Bth, rest: &'a [u8]) -> Result<Self, ParseError> {
        let (aeth, rest) = Aeth::parse(rest)?;
        match aeth.syndrome {
            Aeth::ACK => {
                let (extension, ranges, _probe_padding) = Extension::parse(rest)?;
                Ok(Self::Connected {
                    bth,
                    extension,
                    ranges,
                    message: None,
                })
            }
            Aeth::NAK_INVALID_REQUEST => Ok(Self::Reset {
                unknown: bth.destination,
                packet_number: u64::from_be_bytes(*take(rest, "quoted packet number")?.0),
            }),
            other => Err(ParseError::Syndrome(other)),
        }
    }
}

/// A packet's BTH, and what lies between that and its CRC.
#[inline]
pub(super) fn split(bytes: &[u8]) -> Result<(Bth, &[u8]), ParseError> {
    if !bytes.len().is_multiple_of(4) {
        return Err(ParseError::Unaligned(bytes.len()));
    }
    let (bth, rest) = Bth::parse(bytes)?;
    let (rest, _) = rest
        .split_last_chunk::<CRC_BYTES>()
        .ok_or(ParseError::Truncated("CRC"))?;
    Ok((bth, rest))
}

pub(super) fn parse_mad<'a>(bth: &Bth, rest: &'a [u8]) -> Result<&'a [u8; MAD_BYTES], ParseError> {
    let (Deth { q_key, .. }, rest) = Deth::parse(rest)?;
    if bth.destination != Qpn::GENERAL_SERVICES || q_key != Deth::GENERAL_SERVICES.q_key {
        let qpn = bth.destination.get();
        return Err(ParseError::NotGeneralServices { qpn, q_key });
    }
    Ok(take(rest, "MAD")?.0)
}

/// The length of the SEND that carries a message of this length.
#[inline]
pub const fn send_packet_bytes(message_bytes: usize) -> usize {
    SEND_OVERHEAD_BYTES + message_bytes.next_multiple_of(4)
}

/// Writes a SEND's headers, padding and CRC around the message at [`SEND_HEADER_BYTES`].
///
/// # Panics
/// If `packet` is not [`send_packet_bytes`] long.
#[inline]
pub fn seal_send(packet: &mut [u8], message_bytes: usize, bth: Bth, ext: Extension, key: CrcKey) {
    frame_send(packet, message_bytes, bth, ext);
    key.seal(packet);
}

/// [`seal_send`], but for the CRC.
#[inline]
pub fn frame_send(packet: &mut [u8], message_bytes: usize, bth: Bth, ext: Extension) {
    assert_eq!(packet.len(), send_packet_bytes(message_bytes));
    let pad_bytes = message_bytes.wrapping_neg() % 4;
    let bth = Bth {
        pad_bytes: pad_bytes as u8,
        ..bth
    };
    put(packet, 0, &bth.to_bytes());
    put(packet, Bth::BYTES, &ext.to_bytes(0));
    // The CRC overwrites whatever part of these zeros is not padding.
    put(packet, SEND_HEADER_BYTES + message_bytes, &[0; 3]);
}

/// Fills `packet` with an acknowledgement. Room left after the ranges becomes padding.
///
/// # Panics
/// If there are more than 255 ranges, or `packet` is too short for them.
pub fn ack_packet(
    packet: &mut [u8],
    bth: Bth,
    message_count: u32,
    extension: Extension,
    ranges: &[AckRange],
    key: CrcKey,
) {
    frame_ack(packet, bth, message_count, extension, ranges);
    key.seal(packet);
}

/// [`ack_packet`], but for the CRC.
pub fn frame_ack(
    packet: &mut [u8],
    bth: Bth,
    message_count: u32,
    extension: Extension,
    ranges: &[AckRange],
) {
    let range_count = u8::try_from(ranges.len()).expect("at most 255 ranges");
    assert!(packet.len() >= ACK_OVERHEAD_BYTES + ranges.len() * AckRange::BYTES);
    let aeth = Aeth {
        syndrome: Aeth::ACK,
        message_count,
    };
    put(packet, 0, &bth.to_bytes());
    put(packet, Bth::BYTES, &aeth.to_bytes());
    let body = &mut packet[Bth::BYTES + Aeth::BYTES..];
    put(body, 0, &extension.to_bytes(range_count));
    let tail = &mut body[Extension::BYTES..];
    tail.fill(0);
    for (slot, range) in tail.as_chunks_mut().0.iter_mut().zip(ranges) {
        *slot = range.to_bytes();
    }
}

/// The answer to a SEND, with this header and number, for a queue pair that does not exist.
pub fn reset_packet(offender: &Bth, packet_number: u64) -> [u8; RESET_BYTES] {
    let bth = Bth::new(Opcode::RC_ACKNOWLEDGE, offender.destination, offender.psn);
    let aeth = Aeth {
        syndrome: Aeth::NAK_INVALID_REQUEST,
        message_count: 0,
    };
    let mut packet = [0; RESET_BYTES];
    put(&mut packet, 0, &bth.to_bytes());
    put(&mut packet, Bth::BYTES, &aeth.to_bytes());
    let quote = packet_number.to_be_bytes();
    put(&mut packet, Bth::BYTES + Aeth::BYTES, &quote);
    CrcKey::NONE.seal(&mut packet);
    packet
}

/// Wraps a management datagram for the peer's QP 1.
pub fn mad_packet(mad: &[u8; MAD_BYTES]) -> [u8; MAD_PACKET_BYTES] {
    let bth = Bth::new(Opcode::UD_SEND_ONLY, Qpn::GENERAL_SERVICES, Psn::new(0));
    let mut packet = [0; MAD_PACKET_BYTES];
    put(&mut packet, 0, &bth.to_bytes());
    put(&mut packet, Bth::BYTES, &Deth::GENERAL_SERVICES.to_bytes());
    put(&mut packet, Bth::BYTES + Deth::BYTES, mad);
    CrcKey::NONE.seal(&mut packet);
    packet
}
