//! RoCEv2 packets: InfiniBand's transport headers, the `udp` mode's extension, and the checksums.

mod crc;
mod extension;
mod headers;
mod invariant;
mod packet;
mod psn;
mod sealed;
mod standard;

pub use crc::{CRC_BYTES, CrcKey, icrc};
pub use extension::{AckRange, AckRanges, Extension, TRANSPORT_VERSION};
pub use headers::{Aeth, Bth, Deth, Opcode, Qpn};
pub use invariant::Flow;
pub use packet::{
    ACK_OVERHEAD_BYTES, MAD_PACKET_BYTES, Packet, RESET_BYTES, SEND_HEADER_BYTES,
    SEND_OVERHEAD_BYTES, ack_packet, frame_ack, frame_send, mad_packet, reset_packet, seal_send,
    send_packet_bytes,
};
pub use psn::Psn;
pub use sealed::{
    ENVELOPE_BYTES, Envelope, GENERATIONS, HANDSHAKE_BYTES, Label, Letter, RESET_TEXT_BYTES,
    Sealed, SealedConnected, TAG_BYTES, TAG_SURPLUS_BYTES,
};
pub use standard::{
    ACKNOWLEDGE_BYTES, PathMtu, Position, RnrTimer, StandardPacket, Syndrome, UDP_PORT,
    acknowledge_packet, append_request, request_bytes,
};

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("the packet ends inside its {0}")]
    Truncated(&'static str),
    #[error("a length of {0} bytes is not a multiple of 4")]
    Unaligned(usize),
    #[error("BTH version {0} is not 0")]
    HeaderVersion(u8),
    #[error("partition key {0:#06x} is not the default")]
    Partition(u16),
    #[error("opcode {0:#04x} is not supported")]
    Opcode(u8),
    #[error("AETH syndrome {0:#04x} is not supported")]
    Syndrome(u8),
    #[error("transport version {0} is not {TRANSPORT_VERSION}")]
    TransportVersion(u8),
    #[error("a datagram for QP {qpn} with Q_Key {q_key:#010x} is not for general services")]
    NotGeneralServices { qpn: u32, q_key: u32 },
    #[error("the packet is not encrypted")]
    NotSealed,
    #[error("IP version {0} is neither 4 nor 6")]
    IpVersion(u8),
}

/// Splits off the header called `name`.
#[inline]
fn take<'a, const N: usize>(
    bytes: &'a [u8],
    name: &'static str,
) -> Result<(&'a [u8; N], &'a [u8]), ParseError> {
    bytes.split_first_chunk().ok_or(ParseError::Truncated(name))
}

/// The `N` bytes at a fixed offset of a header whose length is already checked.
#[inline]
pub(crate) fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&header[offset..offset + N]);
    field
}

#[inline]
pub(crate) fn put(header: &mut [u8], offset: usize, field: &[u8]) {
    header[offset..offset + field.len()].copy_from_slice(field);
}
