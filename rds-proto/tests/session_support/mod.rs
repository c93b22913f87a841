//! Strategies and checks for the formats of sessions and of the local protocol.

#![allow(dead_code, reason = "each test crate uses a part")]

use std::fmt::Debug;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use rds_proto::codec::{DecodeError, Field, Reader, Writer};
use rds_proto::datagram::{Fate, Refusal, SocketId};

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(0x0052_4453),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Mostly small bytes, so that tags and lengths are often valid.
pub fn noise() -> impl Strategy<Value = Vec<u8>> {
    vec(
        prop_oneof![2 => 0..4u8, 1 => 0..16u8, 1 => any::<u8>()],
        0..80,
    )
}

/// Never an IPv4-mapped address, which reads back as the IPv4 one.
pub fn ips() -> impl Strategy<Value = IpAddr> {
    prop_oneof![
        any::<[u8; 4]>().prop_map(IpAddr::from),
        any::<u128>().prop_map(|bits| Ipv6Addr::from_bits(bits).to_canonical()),
    ]
}

pub fn addrs() -> impl Strategy<Value = SocketAddr> {
    (ips(), any::<u16>()).prop_map(SocketAddr::from)
}

pub fn socket_ids() -> impl Strategy<Value = SocketId> {
    any::<u64>().prop_map(SocketId::from_bits)
}

pub fn refusals() -> impl Strategy<Value = Refusal> {
    use Refusal::*;
    select(&[NoSocket, OtherSocket, TooManyPings, TooManyPeers, Other])
}

pub fn fates() -> impl Strategy<Value = Fate> {
    prop_oneof![
        refusals().prop_map(Fate::Refused),
        select(&[Fate::Cancelled, Fate::Expired, Fate::Unknown]),
    ]
}

/// Reads hexadecimal digits, and ignores the spaces that set fields apart.
pub fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

fn encode<F: Field>(value: &F) -> Vec<u8> {
    let mut bytes = vec![0; F::BYTES];
    let mut writer = Writer::new(&mut bytes);
    writer.put(value);
    let written = writer.written();
    bytes.truncate(written);
    bytes
}

/// The value fits its stated size, reads back from its own bytes alone, and from no fewer.
#[track_caller]
pub fn assert_round_trip<F: Field + PartialEq + Debug>(value: F) {
    let bytes = encode(&value);
    let followed = [&bytes[..], &[0xee]].concat();
    let mut reader = Reader::new(&followed);
    assert_eq!((reader.get(), reader.left()), (Ok(value), 1));
    for len in 0..bytes.len() {
        let cut = F::from_bytes(&bytes[..len]);
        assert!(
            matches!(cut, Err(DecodeError::Truncated { needed, left }) if left < needed && left <= len),
            "{len} of {bytes:02x?} gave {cut:?}"
        );
    }
}

/// Any bytes give a sound value, or a reason that is true of them.
#[track_caller]
pub fn assert_read_or_explained<F: Field + PartialEq + Debug>(bytes: &[u8]) {
    match F::from_bytes(bytes) {
        Ok(value) => assert_round_trip(value),
        Err(DecodeError::Truncated { needed, left }) => {
            assert!(left < needed && bytes.len() < F::BYTES)
        }
        Err(DecodeError::Invalid { value, .. }) => {
            assert!(bytes.iter().any(|&byte| u64::from(byte) == value))
        }
    }
}

#[track_caller]
pub fn assert_golden<F: Field + PartialEq + Debug>(value: F, golden: &str) {
    assert_eq!(encode(&value), hex(golden), "{value:?}");
    assert_round_trip(value);
}

/// The message with which `bytes` are refused.
#[track_caller]
pub fn complaint<F: Field + Debug>(bytes: &str) -> String {
    F::from_bytes(&hex(bytes)).unwrap_err().to_string()
}
