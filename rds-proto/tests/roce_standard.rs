//! The formats of standard RoCEv2, against published values. `kernel_captures.rs` has Linux's packets.

use std::time::Duration;

use proptest::prelude::*;
use rds_proto::mad::IpHeader;
use rds_proto::roce::*;

fn flow(from: &str, to: &str) -> Flow {
    Flow {
        from: from.parse().unwrap(),
        to: to.parse().unwrap(),
    }
}

fn send(payload: &[u8]) -> Vec<u8> {
    let bth = Bth {
        ack_request: true,
        ..Bth::new(Opcode::RC_SEND_ONLY, Qpn::new(0x11), Psn::new(1))
    };
    let mut packet = Vec::new();
    append_request(&mut packet, bth, payload);
    packet
}

#[test]
fn a_send_is_sealed_with_the_known_icrc() {
    for (flow, icrc) in [
        (
            flow("192.0.2.1:49152", "192.0.2.2:4791"),
            [0xc7, 0x50, 0xcf, 0xc1],
        ),
        (
            flow("[2001:db8::1]:49152", "[2001:db8::2]:4791"),
            [0x13, 0x30, 0xf6, 0x02],
        ),
    ] {
        let mut packet = send(b"hello");
        flow.seal(&mut packet, 0);
        assert_eq!(packet[Bth::BYTES..], [&b"hello\0\0\0"[..], &icrc].concat());
    }
}

#[test]
fn every_flipped_bit_fails_the_icrc_except_those_that_routers_may_change() {
    for flow in [
        flow("192.0.2.1:9", "192.0.2.2:4791"),
        flow("[::1]:9", "[::2]:4791"),
    ] {
        let mut packet = send(&[7; 64]);
        flow.seal(&mut packet, 0x1234);
        for bit in 0..8 * packet.len() {
            let mut damaged = packet.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(flow.verify(&damaged).is_some(), bit / 8 == 4, "bit {bit}");
        }
    }
}

#[test]
fn rnr_timers_have_their_standard_codes() {
    for (code, micros) in [
        (1, 10),
        (2, 20),
        (3, 30),
        (5, 60),
        (10, 320),
        (22, 20_480),
        (31, 491_520),
        (0, 655_360),
    ] {
        let wait = Duration::from_micros(micros);
        let timer = RnrTimer::at_least(wait);
        let packet = acknowledge_packet(Qpn::new(1), Psn::new(2), Syndrome::NotReady(timer), 0);
        assert_eq!((packet[Bth::BYTES], timer.duration()), (0x20 + code, wait));
    }
}

#[test]
fn syndromes_have_their_standard_codes() {
    for (byte, syndrome) in [
        (0x1f, Syndrome::Ack),
        (0x60, Syndrome::SequenceError),
        (0x61, Syndrome::InvalidRequest),
        (0x62, Syndrome::RemoteAccessError),
        (0x63, Syndrome::RemoteOperationError),
    ] {
        let packet = acknowledge_packet(Qpn::new(1), Psn::new(2), syndrome, 0x0103_0405);
        assert_eq!(packet[Bth::BYTES..][..4], [byte, 3, 4, 5]);
        assert!(
            matches!(StandardPacket::parse(&packet), Ok(StandardPacket::Acknowledge(_, it)) if it == syndrome)
        );
    }
}

#[test]
fn an_mtu_is_the_largest_standard_size_that_fits() {
    let codes =
        [255, 256, 1404, 4095, 4096, 65_536].map(|bytes| PathMtu::within(bytes).map(PathMtu::code));
    assert_eq!(codes, [None, Some(1), Some(3), Some(4), Some(5), Some(5)]);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_identification_is_solved_for_at_any_length(identification: u16, length in 0..20_000_usize) {
        let (flow, mut packet) = (flow("192.0.2.1:9", "192.0.2.2:4791"), send(&vec![7; length]));
        flow.seal(&mut packet, identification);
        prop_assert_eq!(flow.verify(&packet), Some(identification));
    }

    #[test]
    fn any_bytes_are_parsed_or_refused(opcode: u8, flags in 0..16_u8, rest in prop::collection::vec(any::<u8>(), 0..40)) {
        let packet = [&[opcode, flags << 4, 0xff, 0xff][..], &rest].concat();
        if let Ok(StandardPacket::Request(_, payload)) = StandardPacket::parse(&packet) {
            prop_assert_eq!(request_bytes(payload.len()), packet.len());
        }
        prop_assert_eq!(flow("[::1]:9", "[::2]:4791").verify(&packet), None);
        let private_data: [u8; 36] = std::array::from_fn(|at| packet.get(at).copied().unwrap_or(0));
        prop_assert_eq!(IpHeader::parse(&private_data).is_some(), opcode == 0 && matches!(flags, 4 | 6));
    }
}
