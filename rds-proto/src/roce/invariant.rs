//! The standard invariant CRC as a UDP socket meets it: without sight of the IP header.
//!
//! The header is rebuilt from the addresses. Only IPv4's identification cannot be, so a sender must
//! predict it, and a receiver solves for it, which leaves 16 of the CRC's 32 bits as a check.

use std::net::{IpAddr, SocketAddr};

use crc32fast::Hasher;

use super::{Bth, CRC_BYTES, icrc, put};

const UDP: u8 = 17;
const UDP_BYTES: usize = 8;
const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = 40;
const IDENTIFICATION_OFFSET: usize = 4;
const DONT_FRAGMENT: u8 = 0x40;

/// The two ends of a UDP packet, which are of one IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Flow {
    /// Overwrites the end of a UDP payload with its ICRC. IPv6 has no `identification`.
    ///
    /// # Panics
    /// If `packet` is shorter than a BTH and a CRC.
    pub fn seal(&self, packet: &mut [u8], identification: u16) {
        let (covered, crc) = packet.split_at_mut(packet.len() - CRC_BYTES);
        let value = self.crc(covered, identification).expect("a whole BTH");
        crc.copy_from_slice(&value.to_le_bytes());
    }

    /// The identification that makes a UDP payload's ICRC right, if any does. For IPv6 it is 0.
    pub fn verify(&self, packet: &[u8]) -> Option<u16> {
        let (covered, crc) = packet.split_last_chunk()?;
        let difference = self.crc(covered, 0)? ^ u32::from_le_bytes(*crc);
        if difference == 0 {
            return Some(0);
        }
        if self.from.is_ipv6() || !covered.len().is_multiple_of(4) {
            return None;
        }
        // A CRC is linear: the difference is the identification, shifted through all from there on.
        let bytes = IPV4_BYTES - IDENTIFICATION_OFFSET + UDP_BYTES + covered.len();
        let solved = u16::try_from(unshift(difference, bytes / 4)).ok()?;
        Some(solved.swap_bytes())
    }

    fn crc(&self, covered: &[u8], identification: u16) -> Option<u32> {
        let (bth, rest) = covered.split_first_chunk::<{ Bth::BYTES }>()?;
        let udp_length = (UDP_BYTES + covered.len() + CRC_BYTES) as u16;
        let mut headers = [0; IPV6_BYTES + UDP_BYTES + Bth::BYTES];
        let ip_bytes = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let total_length = udp_length.wrapping_add(IPV4_BYTES as u16);
                (headers[0], headers[6], headers[9]) = (0x45, DONT_FRAGMENT, UDP);
                put(&mut headers, 2, &total_length.to_be_bytes());
                put(
                    &mut headers,
                    IDENTIFICATION_OFFSET,
                    &identification.to_be_bytes(),
                );
                put(&mut headers, 12, &from.octets());
                put(&mut headers, 16, &to.octets());
                IPV4_BYTES
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                (headers[0], headers[6]) = (0x60, UDP);
                put(&mut headers, 4, &udp_length.to_be_bytes());
                put(&mut headers, 8, &from.octets());
                put(&mut headers, 24, &to.octets());
                IPV6_BYTES
            }
            _ => return None,
        };
        let udp = &mut headers[ip_bytes..];
        put(udp, 0, &self.from.port().to_be_bytes());
        put(udp, 2, &self.to.port().to_be_bytes());
        put(udp, 4, &udp_length.to_be_bytes());
        put(udp, UDP_BYTES, bth);
        let so_far = icrc(&headers[..ip_bytes + UDP_BYTES + Bth::BYTES]).ok()?;
        let mut hasher = Hasher::new_with_initial(u32::from_le_bytes(so_far));
        hasher.update(rest);
        Some(hasher.finalize())
    }
}

// Polynomials modulo CRC-32's are written as its register holds them: the top bit is x^0.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// x^(-32 n), for every n that a packet of the largest MTU needs.
static INVERSE_POWERS: [u32; 1_040] = {
    let mut powers = [ONE; _];
    let mut bit = 0;
    let mut power = ONE;
    while bit / 32 < powers.len() {
        if bit % 32 == 0 {
            powers[bit / 32] = power;
        }
        power = if power & ONE == 0 {
            power << 1
        } else {
            (power ^ POLYNOMIAL) << 1 | 1
        };
        bit += 1;
    }
    powers
};

/// What the register held before this many words of zeros made it `register`.
fn unshift(mut register: u32, mut words: usize) -> u32 {
    while words > 0 {
        let step = words.min(INVERSE_POWERS.len() - 1);
        register = multiply(register, INVERSE_POWERS[step]);
        words -= step;
    }
    register
}

fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= b * (a >> bit & 1);
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
    }
    product
}
