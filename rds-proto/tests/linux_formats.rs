//! The Linux kernel's header and handshake.

mod session_support;

use rds_proto::codec::Field;
use rds_proto::linux::{Header, Hello, Version, map_bit};
use session_support::assert_golden;

const ZEROS: &str = "00000000000000000000000000000000";

#[test]
fn headers_keep_their_bytes() {
    assert_eq!(Header::BYTES, 48);
    let message = Header {
        flags: Header::RETRANSMITTED,
        ..Header::of_message(7, 4000, 4001, 5)
    };
    assert_golden(
        message,
        &format!(
            "0000000000000007 0000000000000000 00000005 0fa0 0fa1 04 00 00000000 0000 {ZEROS}"
        ),
    );
    assert_golden(
        Header::of_map(),
        &format!("{ZEROS} 00002000 0000 0000 01 00 00000000 0000 {ZEROS}"),
    );
    assert_eq!(Header::of_message(1, 0, 1, 0).extensions[..4], [5, 0, 1, 0]);
    assert_eq!(map_bit(5003), (625, 0x08));
}

#[test]
fn a_generation_is_found_behind_other_extensions_and_nowhere_else() {
    let generation = |bytes: &[u8]| {
        let mut header = Header::default();
        header.extensions[..bytes.len()].copy_from_slice(bytes);
        header.generation()
    };
    assert_eq!(
        generation(&[5, 0, 8, 6, 1, 2, 3, 4, 8, 0]),
        Some(0x0102_0304)
    );
    assert_eq!(generation(&[5, 0, 8]), None);
    assert_eq!(generation(&[2, 6, 1, 2, 3]), None);
    assert_eq!(
        generation(&[3, 0, 0, 0, 0, 0, 0, 0, 0, 5, 0, 1, 6, 1, 2, 3]),
        None
    );
    assert_eq!(generation(&[200, 6, 1, 2, 3, 4]), None);
}

#[test]
fn the_checksum_is_the_internet_one_and_zero_is_none() {
    let header = Header {
        flags: Header::ACK_REQUIRED,
        ..Header::of_message(1, 4000, 4001, 5)
    };
    assert_eq!(header.sealed().checksum, 0xdeb8);
    assert!(header.has_sound_checksum() && header.sealed().has_sound_checksum());
    let changed = Header {
        sequence: 2,
        ..header.sealed()
    };
    assert!(!changed.has_sound_checksum());
}

#[test]
fn a_hello_has_a_form_for_each_ip_version() {
    let hello = |source: &str, destination: &str| {
        Hello::new(
            source.parse().unwrap(),
            destination.parse().unwrap(),
            Version::V4_1,
        )
    };
    let (four, six) = (hello("192.0.2.1", "192.0.2.2"), hello("::1", "::2"));
    assert_eq!(
        four.to_bytes()[..13],
        [192, 0, 2, 1, 192, 0, 2, 2, 4, 1, 0, 3, 0]
    );
    assert_eq!(six.to_bytes()[15], 1);
    assert_eq!(six.to_bytes()[31..37], [2, 4, 1, 0, 3, 0]);
    assert_eq!(Hello::parse(&four.to_bytes(), false), four);
    assert_eq!(Hello::parse(&six.to_bytes(), true), six);
}

#[test]
fn the_version_agreed_is_3_1_or_the_highest_shared_4() {
    let agree = |major, minor, minors| {
        let address = [192, 0, 2, 1].into();
        let hello = Hello::new(address, address, Version { major, minor });
        let agreed = Hello { minors, ..hello }.agree();
        agreed.map(|version| (version.major, version.minor))
    };
    assert_eq!(agree(3, 1, 0b11), Some((3, 1)));
    assert_eq!(agree(4, 2, 0b111), Some((4, 1)));
    assert_eq!(agree(4, 0, 0b1), Some((4, 0)));
    for (major, minor, minors) in [(3, 0, 0b11), (4, 2, 0b100), (5, 1, 0b11), (0, 0, 0)] {
        assert_eq!(agree(major, minor, minors), None);
    }
}
