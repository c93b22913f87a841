//! The records in a socket's rings.

mod session_support;

use std::net::{IpAddr, SocketAddr};

use proptest::prelude::*;
use rds_proto::codec::{DecodeError, Field};
use rds_proto::datagram::{Fate, SocketId};
use rds_proto::local::record::{EventRecord, Origin, ReportRecord, SendTag, Subject, Terms};
use session_support::{
    addrs, assert_golden, assert_read_or_explained, assert_round_trip, complaint, fates, ips,
    noise, seeded, socket_ids,
};

const HOST: &str = "00000000000000000000ffff c0000201";

fn send_tags(route: u16) -> [SendTag; 4] {
    [
        SendTag::Datagram { route },
        SendTag::DatagramOnTerms { route },
        SendTag::Watch,
        SendTag::Unwatch,
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_record_to_the_daemon_round_trips(
        peer in ips(), addr in addrs(), id in socket_ids(), deadline: u64, route: u16,
    ) {
        for tag in send_tags(route) {
            prop_assert_eq!(SendTag::from_bits(tag.to_bits()), Ok(tag));
        }
        assert_round_trip(Terms { deadline, pin: id });
        assert_round_trip(Subject::AllPeers);
        assert_round_trip(Subject::Peer { peer });
        assert_round_trip(Subject::Socket { addr, id });
    }

    #[test]
    fn every_record_from_the_daemon_round_trips(
        peer in ips(), addr in addrs(), id in socket_ids(), fate in fates(),
        datagrams: u32, first: u64, count: u64,
    ) {
        assert_round_trip(Origin { addr, id, reserved: 0, datagrams });
        assert_round_trip(ReportRecord { destination: addr, fate, first, count });
        assert_round_trip(EventRecord::PeerUp { peer });
        assert_round_trip(EventRecord::PeerDown { peer });
        assert_round_trip(EventRecord::PeerRestarted { peer });
        assert_round_trip(EventRecord::SocketClosed { addr, id });
        assert_round_trip(EventRecord::Missed);
    }

    #[test]
    fn any_bytes_are_read_or_refused_with_a_true_reason(bytes in noise()) {
        assert_read_or_explained::<Terms>(&bytes);
        assert_read_or_explained::<Subject>(&bytes);
        assert_read_or_explained::<Origin>(&bytes);
        assert_read_or_explained::<EventRecord>(&bytes);
        assert_read_or_explained::<ReportRecord>(&bytes);
    }

    #[test]
    fn unknown_send_tag_is_refused_with_its_value(
        route: u16, kind in prop_oneof![Just(0), Just(5), 5..=0xffffu32],
    ) {
        let bits = u32::from(route) << 16 | kind;
        let refusal = DecodeError::Invalid { what: "record tag", value: bits.into() };
        prop_assert_eq!(SendTag::from_bits(bits), Err(refusal));
    }
}

#[test]
fn refusal_names_the_field_and_its_value() {
    assert_eq!(complaint::<Subject>("00"), "0 is not a valid watch subject");
    assert_eq!(complaint::<EventRecord>("ff"), "255 is not a valid event");
}

#[test]
fn mapped_ipv4_address_reads_back_as_ipv4() {
    let mapped: IpAddr = "::ffff:192.0.2.1".parse().unwrap();
    assert_eq!(
        IpAddr::from_bytes(&mapped.to_bytes::<16>()),
        Ok([192, 0, 2, 1].into())
    );
}

#[test]
fn records_keep_their_bytes() {
    let addr = SocketAddr::from(([192, 0, 2, 1], 4000));
    let (peer, id) = (addr.ip(), SocketId::from_bits(7));
    let socket = format!("{HOST} 0fa0 0000000000000007");

    assert_eq!(
        send_tags(9).map(SendTag::to_bits),
        [0x9_0001, 0x9_0002, 3, 4]
    );
    assert_golden(Terms::NONE, "ffffffffffffffff 0000000000000000");
    assert_golden(Subject::AllPeers, "01");
    assert_golden(Subject::Peer { peer }, &format!("02 {HOST}"));
    assert_golden(Subject::Socket { addr, id }, &format!("03 {socket}"));

    let origin = Origin {
        addr,
        id,
        reserved: 0,
        datagrams: 3,
    };
    assert_golden(origin, &format!("{socket} 0000 00000003"));
    assert_golden(EventRecord::PeerUp { peer }, &format!("01 {HOST}"));
    assert_golden(EventRecord::PeerDown { peer }, &format!("02 {HOST}"));
    assert_golden(EventRecord::PeerRestarted { peer }, &format!("03 {HOST}"));
    assert_golden(
        EventRecord::SocketClosed { addr, id },
        &format!("04 {socket}"),
    );
    assert_golden(EventRecord::Missed, "05");

    let report = ReportRecord {
        destination: "[2001:db8::1]:4000".parse().unwrap(),
        fate: Fate::Expired,
        first: 1,
        count: 2,
    };
    assert_golden(
        report,
        "20010db8000000000000000000000001 0fa0 0300 0000000000000001 0000000000000002",
    );
}
