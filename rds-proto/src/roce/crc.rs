//! The checksum that ends every packet: CRC-32, least significant byte first.

use crc32fast::Hasher;

use super::{Bth, ParseError};

pub const CRC_BYTES: usize = 4;

/// Where `udp` mode's CRC starts from. It covers the UDP payload and nothing else.
///
/// Each direction of each channel has its own key, so a packet of another channel never verifies.
/// The key is no secret, and stops accidents only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CrcKey(u32);

impl CrcKey {
    /// For packets outside any channel: the plain CRC-32.
    pub const NONE: Self = Self(0);

    /// As if the two communication IDs went ahead of each packet.
    pub fn for_channel(sender_id: u32, receiver_id: u32) -> Self {
        let ids = u64::from(sender_id) << 32 | u64::from(receiver_id);
        Self(crc32fast::hash(&ids.to_be_bytes()))
    }

    /// Whether `packet` ends in the CRC of the rest.
    #[inline]
    pub fn verifies(self, packet: &[u8]) -> bool {
        packet
            .split_last_chunk()
            .is_some_and(|(covered, crc)| self.crc(covered) == *crc)
    }

    /// Overwrites the end of `packet` with the CRC of the rest.
    #[inline]
    pub fn seal(self, packet: &mut [u8]) {
        let (covered, crc) = packet.split_at_mut(packet.len() - CRC_BYTES);
        crc.copy_from_slice(&self.crc(covered));
    }

    #[inline]
    fn crc(self, covered: &[u8]) -> [u8; CRC_BYTES] {
        let mut hasher = Hasher::new_with_initial(self.0);
        hasher.update(covered);
        hasher.finalize().to_le_bytes()
    }
}

/// The standard invariant CRC of a packet, given from its IP header up to where the CRC goes.
pub fn icrc(ip_packet: &[u8]) -> Result<[u8; CRC_BYTES], ParseError> {
    const UDP_BYTES: usize = 8;
    const IPV6_BYTES: usize = 40;

    // Fields that routers may change count as all ones.
    let first = ip_packet
        .first()
        .ok_or(ParseError::Truncated("IP header"))?;
    let (ip_bytes, first_mask, variant): (usize, u8, &[usize]) = match first >> 4 {
        4 => (20, 0x00, &[1, 8, 10, 11]),
        6 => (IPV6_BYTES, 0x0f, &[1, 2, 3, 7]),
        version => return Err(ParseError::IpVersion(version)),
    };
    let (headers, rest) = ip_packet
        .split_at_checked(ip_bytes + UDP_BYTES + Bth::BYTES)
        .ok_or(ParseError::Truncated("IP, UDP or base transport header"))?;
    let mut masked = [0; IPV6_BYTES + UDP_BYTES + Bth::BYTES];
    let masked = &mut masked[..headers.len()];
    masked.copy_from_slice(headers);
    masked[0] |= first_mask;
    let udp_checksum_and_congestion_bits = [ip_bytes + 6, ip_bytes + 7, ip_bytes + UDP_BYTES + 4];
    for &offset in variant.iter().chain(&udp_checksum_and_congestion_bits) {
        masked[offset] = 0xff;
    }

    let mut hasher = Hasher::new();
    // Stands in for the local route header, which RoCE does not have.
    hasher.update(&[0xff; 8]);
    hasher.update(masked);
    hasher.update(rest);
    Ok(hasher.finalize().to_le_bytes())
}
