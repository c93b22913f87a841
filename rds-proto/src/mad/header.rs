//! What all classes of MAD share.

use std::time::Duration;

use super::{MAD_BYTES, MadError};
use crate::roce::{field, put};

const BASE_VERSION: u8 = 1;

/// The common MAD header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MadHeader {
    pub class: u8,
    pub class_version: u8,
    pub method: u8,
    pub status: u16,
    pub transaction: u64,
    pub attribute: u16,
    pub modifier: u32,
}

impl MadHeader {
    pub const BYTES: usize = 24;
    pub const STATUS_BAD_VERSION: u16 = 0x0004;

    pub fn parse(mad: &[u8; MAD_BYTES]) -> Result<Self, MadError> {
        if mad[0] != BASE_VERSION {
            return Err(MadError::BaseVersion(mad[0]));
        }
        Ok(Self {
            class: mad[1],
            class_version: mad[2],
            method: mad[3],
            status: u16::from_be_bytes(field(mad, 4)),
            transaction: u64::from_be_bytes(field(mad, 8)),
            attribute: u16::from_be_bytes(field(mad, 16)),
            modifier: u32::from_be_bytes(field(mad, 20)),
        })
    }

    pub fn emit(&self, mad: &mut [u8; MAD_BYTES]) {
        let kind = [BASE_VERSION, self.class, self.class_version, self.method];
        put(mad, 0, &kind);
        put(mad, 4, &self.status.to_be_bytes());
        put(mad, 8, &self.transaction.to_be_bytes());
        put(mad, 16, &self.attribute.to_be_bytes());
        put(mad, 20, &self.modifier.to_be_bytes());
    }
}

/// A time as InfiniBand writes it: a five-bit exponent n, for 4.096 µs × 2^n.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeCode(u8);

impl TimeCode {
    /// The shortest time that is no less than `span`, or else the longest there is.
    pub fn at_least(span: Duration) -> Self {
        let enough = (0..31).map(Self).find(|code| code.duration() >= span);
        enough.unwrap_or(Self(31))
    }

    pub const fn duration(self) -> Duration {
        Duration::from_nanos(4096 << self.0)
    }

    /// Every such field is the top five bits of a byte.
    pub(super) const fn from_high_bits(byte: u8) -> Self {
        Self(byte >> 3)
    }

    pub(super) const fn to_high_bits(self) -> u8 {
        self.0 << 3
    }
}
