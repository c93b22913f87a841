//! RoCEv2 packets and the MADs in them: what is written is read back, and what is not is refused.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rds_proto::mad::{CmMessage, MadError};
use rds_proto::roce::*;

prop_compose! {
    fn extension()(
        (packet_number, psn, newest_packet) in any::<(u64, u32, u32)>(),
        [ack_delay_micros, congestion_marks, probed_bytes] in any::<[u16; 3]>(),
        [incomplete, mtu_probe, path_probe, path_echo] in any::<[bool; 4]>(),
    ) -> Extension {
        let expected_psn = Psn::new(psn);
        Extension {
            packet_number, expected_psn, newest_packet, ack_delay_micros, congestion_marks,
            probed_bytes, incomplete, mtu_probe, path_probe, path_echo,
        }
    }
}

prop_compose! {
    fn bth(opcode: Opcode)(qpn: u32, psn: u32, flags: [bool; 3]) -> Bth {
        let [solicited, migrated, ack_request] = flags;
        Bth { solicited, migrated, ack_request, ..Bth::new(opcode, Qpn::new(qpn), Psn::new(psn)) }
    }
}

fn send(bth: Bth, extension: Extension, message: &[u8], key: CrcKey) -> Vec<u8> {
    let mut packet = vec![0xee; send_packet_bytes(message.len())];
    packet[SEND_HEADER_BYTES..][..message.len()].copy_from_slice(message);
    seal_send(&mut packet, message.len(), bth, extension, key);
    packet
}

/// A MAD of the CM's class, with any contents.
fn cm_mad(attribute: u8, contents: &[u8]) -> [u8; 256] {
    let mut mad: [u8; 256] = contents.try_into().unwrap();
    mad[..4].copy_from_slice(&[1, 7, 2, 3]);
    mad[16..18].copy_from_slice(&[0, attribute]);
    mad
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn psn_distance_holds_across_the_wrap(start: u32, distance in 0..1_i32 << 23) {
        let (start, end) = (Psn::new(start), Psn::new(start).advance(distance as u32));
        prop_assert_eq!((end.offset_from(start), start.offset_from(end)), (distance, -distance));
    }

    #[test]
    fn send_reads_back(bth in bth(Opcode::RC_SEND_ONLY), extension in extension(), message in vec(any::<u8>(), 1..99)) {
        let packet = send(bth, extension, &message, CrcKey::NONE);
        let bth = Bth { pad_bytes: (packet.len() - SEND_OVERHEAD_BYTES - message.len()) as u8, ..bth };
        let expected = Packet::Connected { bth, extension, ranges: AckRanges::default(), message: Some(&message) };
        prop_assert_eq!(Packet::parse(&packet), Ok(expected));
    }

    #[test]
    fn acknowledgement_reads_back(
        sent_bth in bth(Opcode::RC_ACKNOWLEDGE),
        sent in extension(),
        runs in vec(any::<(u16, u16)>(), 0..=255),
        padding_words in 0..9_usize,
    ) {
        let runs: Vec<_> = runs.into_iter().map(|(missing, received)| AckRange { missing, received }).collect();
        let mut packet = vec![0xee; ACK_OVERHEAD_BYTES + 4 * (runs.len() + padding_words)];
        ack_packet(&mut packet, sent_bth, 5, sent, &runs, CrcKey::NONE);
        let Ok(Packet::Connected { bth, extension, ranges, message: None }) = Packet::parse(&packet) else {
            panic!("not an acknowledgement");
        };
        prop_assert_eq!((bth, extension, ranges.iter().collect()), (sent_bth, sent, runs));
    }

    #[test]
    fn reset_reads_back(bth in bth(Opcode::RC_SEND_ONLY), packet_number: u64) {
        let packet = reset_packet(&bth, packet_number);
        prop_assert_eq!(Packet::parse(&packet), Ok(Packet::Reset { unknown: bth.destination, packet_number }));
    }

    #[test]
    fn crc_fails_for_a_changed_bit_and_for_the_other_direction(
        bth in bth(Opcode::RC_SEND_ONLY),
        id in 0..u32::MAX,
        bit in 0..8 * 48_usize,
    ) {
        let key = CrcKey::for_channel(id, id + 1);
        let mut packet = send(bth, Extension::default(), b"eight by", key);
        prop_assert!(key.verifies(&packet));
        prop_assert!(!CrcKey::for_channel(id + 1, id).verifies(&packet));
        packet[bit / 8] ^= 1 << (bit % 8);
        prop_assert!(!key.verifies(&packet));
    }

    #[test]
    fn cm_message_reads_back_or_is_refused_for_its_reason(attribute in 0x10..=0x1a_u8, contents in vec(any::<u8>(), 256)) {
        match CmMessage::parse(&cm_mad(attribute, &contents)) {
            Ok(message) => {
                let packet = mad_packet(&message.to_bytes());
                let Ok(Packet::Mad(mad)) = Packet::parse(&packet) else { panic!("not a MAD") };
                prop_assert_eq!(CmMessage::parse(mad), Ok(message));
            }
            Err(error) => prop_assert!(matches!(
                (attribute, error),
                (0x10, MadError::TransportService(1..))
                    | (0x11 | 0x12, MadError::Subject)
                    | (0x12, MadError::RejectInformation(73..))
            )),
        }
    }

    #[test]
    fn acknowledgement_cut_anywhere_is_refused(bth in bth(Opcode::RC_ACKNOWLEDGE), length in 0..ACK_OVERHEAD_BYTES + 8) {
        let mut packet = [0; ACK_OVERHEAD_BYTES + 8];
        ack_packet(&mut packet, bth, 0, Extension::default(), &[AckRange::default(); 2], CrcKey::NONE);
        let refusal = Packet::parse(&packet[..length]);
        prop_assert!(matches!(refusal, Err(ParseError::Truncated(_) | ParseError::Unaligned(_))));
    }
}

#[test]
fn send_has_the_documented_layout() {
    let bth = Bth {
        ack_request: true,
        ..Bth::new(Opcode::RC_SEND_ONLY, Qpn::new(0x111213), Psn::new(0x212223))
    };
    let extension = Extension {
        packet_number: 0x3132_3334_3536_3738,
        expected_psn: Psn::new(0x414243),
        newest_packet: 0x5152_5354,
        ack_delay_micros: 0x6162,
        congestion_marks: 0x7172,
        probed_bytes: 0x8182,
        incomplete: true,
        ..Extension::default()
    };
    let packet = send(bth, extension, b"hello", CrcKey::for_channel(1, 2));
    let (covered, crc) = packet.split_last_chunk().unwrap();
    let expected = b"\x04\x30\xff\xff\x00\x11\x12\x13\x80\x21\x22\x23\
        \x01\x01\x61\x62\x00\x41\x42\x43\x31\x32\x33\x34\x35\x36\x37\x38\x51\x52\x53\x54\x71\x72\x81\x82\
        hello\0\0\0";
    assert_eq!(covered, expected);
    let keyed = [&[0, 0, 0, 1, 0, 0, 0, 2], covered].concat();
    assert_eq!(*crc, crc32fast::hash(&keyed).to_le_bytes());
}

#[test]
fn refusal_names_the_field_at_fault() {
    let bth = Bth::new(Opcode::RC_SEND_ONLY, Qpn::new(17), Psn::new(0));
    for (offset, value, error) in [
        (0, 0x0a, ParseError::Opcode(0x0a)),
        (0, 0x11, ParseError::Syndrome(1)),
        (
            0,
            0x64,
            ParseError::NotGeneralServices {
                qpn: 17,
                q_key: 0x0100_0000,
            },
        ),
        (1, 0x02, ParseError::HeaderVersion(2)),
        (1, 0x10, ParseError::Truncated("padding")),
        (3, 0x01, ParseError::Partition(0xff01)),
        (12, 9, ParseError::TransportVersion(9)),
        (16, 1, ParseError::Truncated("acknowledgement ranges")),
    ] {
        let mut packet = send(bth, Extension::default(), b"", CrcKey::NONE);
        packet[offset] = value;
        assert_eq!(Packet::parse(&packet), Err(error));
    }
    for (offset, value, error) in [
        (0, 2, MadError::BaseVersion(2)),
        (1, 3, MadError::Class(3)),
        (3, 1, MadError::Method(1)),
        (17, 0x1b, MadError::Attribute(0x1b)),
    ] {
        let mut mad = cm_mad(0x14, &[0; 256]);
        mad[offset] = value;
        assert_eq!(CmMessage::parse(&mad), Err(error));
    }
}
