//! The Linux kernel's header.

mod session_support;

use rds_proto::codec::Field;
use rds_proto::linux::{Header, map_bit};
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
