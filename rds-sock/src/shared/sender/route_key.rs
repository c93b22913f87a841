//! A destination in a form that stays in registers. Moving and comparing a `SocketAddr`, which is
//! stored in pieces and loaded whole, stalls the processor for longer than a send takes.

use std::net::{Ipv6Addr, SocketAddr};

/// Equal for the two forms of an IPv4 address, and blind to an IPv6 scope, as resolving is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteKey {
    host: u128,
    port: u16,
}

impl RouteKey {
    pub(super) const HINT_PLACES: usize = 1 << u8::BITS;

    #[inline(always)]
    pub fn of(addr: &SocketAddr) -> Self {
        let (host, port) = match addr {
            SocketAddr::V4(v4) => (0xffff << 32 | u128::from(v4.ip().to_bits()), v4.port()),
            SocketAddr::V6(v6) => (v6.ip().to_bits(), v6.port()),
        };
        Self { host, port }
    }

    pub(crate) fn addr(self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from_bits(self.host).to_canonical(), self.port)
    }

    /// Fibonacci hashing, of the part in which the hosts of a cluster differ.
    #[inline(always)]
    pub(super) fn hint_place(self) -> usize {
        let word = self.host as u64 ^ u64::from(self.port) << 32;
        (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - u8::BITS)) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_equal_only_for_one_host_and_port() {
        let key = |text: &str| RouteKey::of(&text.parse().unwrap());
        assert_eq!(key("10.0.0.2:7"), key("[::ffff:10.0.0.2]:7"));
        assert_eq!(key("[fd00::2%3]:7"), key("[fd00::2]:7"));
        for other in ["10.0.0.2:8", "10.0.2.0:7", "[::10.0.0.2]:7"] {
            assert_ne!(key("10.0.0.2:7"), key(other));
        }
    }
}
