//! Packet sequence numbers.

/// A packet sequence number: 24 bits, wrapping. Not `Ord`: order on a circle isn't transitive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// Takes the low 24 bits.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & 0x00ff_ffff)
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

    #[inline]
    pub const fn advance(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    #[inline]
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// Zero for the expected packet, positive after a gap, negative for a duplicate.
    #[inline]
    pub const fn offset_from(self, expected: Self) -> i32 {
        // Shifting up and back copies bit 23 into the sign.
        (self.0.wrapping_sub(expected.0) << 8).cast_signed() >> 8
    }
}
