//! Blocks of addresses, and the list of those that a node hears.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

/// What is wrong with a prefix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PrefixError {
    #[error("{0:?} is not an IP address")]
    BadAddress(String),
    #[error("the prefix length {length:?} is not a number from 0 to {most}")]
    BadLength { length: String, most: u32 },
    #[error("{address}/{length} has host bits set: write {network}/{length}, or {address} alone")]
    HostBits {
        address: IpAddr,
        network: IpAddr,
        length: u32,
    },
}

/// An address, or a CIDR block such as `10.1.0.0/16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    pub(crate) network: IpAddr,
    pub(crate) length: u32,
}

fn address_bits(address: IpAddr) -> u32 {
    if address.is_ipv4() { 32 } else { 128 }
}

/// `address` with only its first `length` bits.
fn network_of(address: IpAddr, length: u32) -> IpAddr {
    match address {
        IpAddr::V4(v4) => {
            let host = u32::MAX.checked_shr(length).unwrap_or(0);
            Ipv4Addr::from_bits(v4.to_bits() & !host).into()
        }
        IpAddr::V6(v6) => {
            let host = u128::MAX.checked_shr(length).unwrap_or(0);
            Ipv6Addr::from_bits(v6.to_bits() & !host).into()
        }
    }
}

impl Prefix {
    /// Whether `address` is in the block.
    #[inline]
    pub fn contains(&self, address: IpAddr) -> bool {
        network_of(address, self.length) == self.network
    }

    /// Its first address and its length.
    #[doc(hidden)]
    pub fn to_parts(self) -> (IpAddr, u8) {
        (self.network, self.length as u8)
    }

    /// The block of this length that holds `address`. One that is too long is the address alone.
    #[doc(hidden)]
    pub fn around(address: IpAddr, length: u8) -> Self {
        let length = address_bits(address).min(length.into());
        let network = network_of(address, length);
        Self { network, length }
    }

    /// Whether it is a block of IPv4 addresses.
    pub fn is_ipv4(&self) -> bool {
        self.network.is_ipv4()
    }

    fn range(&self) -> RangeInclusive<IpAddr> {
        let last = match self.network {
            IpAddr::V4(v4) => {
                let host = u32::MAX.checked_shr(self.length).unwrap_or(0);
                Ipv4Addr::from_bits(v4.to_bits() | host).into()
            }
            IpAddr::V6(v6) => {
                let host = u128::MAX.checked_shr(self.length).unwrap_or(0);
                Ipv6Addr::from_bits(v6.to_bits() | host).into()
            }
        };
        self.network..=last
    }
}

impl FromStr for Prefix {
    type Err = PrefixError;

    fn from_str(prefix: &str) -> Result<Self, PrefixError> {
        let (address, length) = match prefix.split_once('/') {
            Some((address, length)) => (address, Some(length)),
            None => (prefix, None),
        };
        let address: IpAddr =
            (address.parse()).map_err(|_| PrefixError::BadAddress(address.into()))?;
        let most = address_bits(address);
        let length = length.map_or(Ok(most), |length| {
            let number = length.parse().ok().filter(|&number| number <= most);
            number.ok_or_else(|| PrefixError::BadLength {
                length: length.into(),
                most,
            })
        })?;
        let network = network_of(address, length);
        if network != address {
            return Err(PrefixError::HostBits {
                address,
                network,
                length,
            });
        }
        // Peers are known by their canonical addresses, so a mapped block is its IPv4 one.
        let network = network.to_canonical();
        Ok(Self {
            network,
            length: length - (most - address_bits(network)),
        })
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.network)?;
        if self.length < address_bits(self.network) {
            write!(f, "/{}", self.length)?;
        }
        Ok(())
    }
}

/// The addresses that a node has dealings with, cheap to clone. The default allows all.
///
/// It is asked about every packet, so it is kept as disjoint ranges in order.
#[derive(Clone, Debug, Default)]
pub struct AllowList(Option<Arc<[RangeInclusive<IpAddr>]>>);

impl AllowList {
    /// With no prefix, it allows all.
    pub fn new(prefixes: &[Prefix]) -> Self {
        let mut prefixes = prefixes.to_vec();
        prefixes.sort_unstable_by_key(|prefix| (prefix.network, prefix.length));
        // Two blocks are disjoint or nested, and the outer one sorts first.
        prefixes.dedup_by(|inner, outer| outer.contains(inner.network));
        Self((!prefixes.is_empty()).then(|| prefixes.iter().map(Prefix::range).collect()))
    }

    #[inline]
    pub fn allows(&self, address: IpAddr) -> bool {
        self.0.as_ref().is_none_or(|ranges| {
            let place = ranges.partition_point(|range| *range.end() < address);
            (ranges.get(place)).is_some_and(|range| *range.start() <= address)
        })
    }
}

/// An adapter that ignores whoever is outside a list, before they cost any state or any answer.
pub(crate) trait Screened {
    fn set_allow_list(&mut self, allowed: AllowList);

    /// For an adapter that can carry the cluster key.
    fn replace_keys(&mut self, _keys: &crate::Keyring) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_allows_just_what_one_of_its_prefixes_contains() {
        let mut random = fastrand::Rng::with_seed(1);
        let v4 = |last: u8| IpAddr::from([10, 0, 0, last]);
        let v6 = |last: u8| IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, last.into()]);
        for _ in 0..500 {
            let count = random.usize(1..8);
            let prefix = |_| {
                let address = [v4, v6][random.usize(..2)](random.u8(..));
                let most = address_bits(address);
                let length = most - random.choice([0, 1, 2, 3, 4, 5, 6, 7, most]).unwrap();
                let network = network_of(address, length);
                Prefix { network, length }
            };
            let prefixes: Vec<_> = (0..count).map(prefix).collect();
            let list = AllowList::new(&prefixes);
            for address in (0..=255).flat_map(|last| [v4(last), v6(last)]) {
                let is_held = prefixes.iter().any(|prefix| prefix.contains(address));
                assert_eq!(list.allows(address), is_held, "{address} in {prefixes:?}");
            }
        }
        assert!(AllowList::new(&[]).allows(v4(1)));
    }
}
