//! The records in a socket's rings.

mod session_support;

use std::net::{IpAddr, SocketAddr};

use proptest::prelude::*;
use rds_proto::cluster::{Group, Name};
use rds_proto::codec::{DecodeError, Field};
use rds_proto::datagram::{Fate, SocketId};
use rds_proto::local::question::{Answer, AnswerRecord, Holding, Question, QuestionRecord};
use rds_proto::local::record::{EventRecord, Origin, ReportRecord, SendTag, Subject, Terms};
use session_support::{
    addrs, assert_golden, assert_read_or_explained, assert_round_trip, complaint, fates, ips,
    noise, seeded, socket_ids,
};

const HOST: &str = "00000000000000000000ffff c0000201";

fn send_tags(route: u16) -> [SendTag; 5] {
    [
        SendTag::Datagram { route },
        SendTag::DatagramOnTerms { route },
        SendTag::Watch,
        SendTag::Unwatch,
        SendTag::Question,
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
        assert_round_trip(ReportRecord { destination: addr, fate, first, count, member: None });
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
        assert_read_or_explained::<QuestionRecord>(&bytes);
        assert_read_or_explained::<AnswerRecord>(&bytes);
    }

    #[test]
    fn unknown_send_tag_is_refused_with_its_value(
        route: u16, kind in prop_oneof![Just(0), Just(6), 6..=0xffffu32],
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
        [0x9_0001, 0x9_0002, 3, 4, 5]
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
        member: Some(peer),
    };
    assert_golden(
        report,
        &format!(
            "20010db8000000000000000000000001 0fa0 0300 0000000000000001 0000000000000002 {HOST}"
        ),
    );
}

/// A name's 64 bytes, in hex.
fn padded(name: &str) -> String {
    format!("{name:0<128}")
}

#[test]
fn cluster_events_keep_their_bytes() {
    let node = IpAddr::from([192, 0, 2, 1]);
    let group: Group = "abc".parse().unwrap();
    let (mgid, name) = ("ff155244ba7816bf8f01cfea414140de", padded("616263"));
    assert_golden(EventRecord::NodeUp { node }, &format!("06 {HOST}"));
    assert_golden(EventRecord::NodeDown { node }, &format!("07 {HOST}"));
    assert_golden(
        EventRecord::GroupCreated { group },
        &format!("08 {mgid} {name}"),
    );
    let nameless = group.mgid().into();
    assert_golden(
        EventRecord::GroupDeleted { group: nameless },
        &format!("09 {mgid} {}", padded("")),
    );
    assert_golden(
        EventRecord::ServiceLost {
            name: group.name().unwrap(),
        },
        &format!("0a {name}"),
    );
    assert_golden(
        EventRecord::Gap {
            group: group.mgid(),
            from: node,
        },
        &format!("0b {mgid} {HOST}"),
    );
    assert_golden(
        EventRecord::GroupLost { group },
        &format!("0c {mgid} {name}"),
    );
}

#[test]
fn questions_and_answers_keep_their_bytes() {
    let addr = SocketAddr::from(([192, 0, 2, 1], 4000));
    let (name, group): (Name, Group) = ("db".parse().unwrap(), "ff12::7".parse().unwrap());
    let (db, mgid) = (padded("6462"), "ff120000000000000000000000000007");
    for (question, bytes) in [
        (
            Question::Hold {
                holding: Holding::Notices,
            },
            "01 01".into(),
        ),
        (
            Question::Release {
                holding: Holding::Service { name },
            },
            format!("02 02 {db}"),
        ),
        (
            Question::Resume {
                holding: Holding::Membership { group },
            },
            format!("03 03 {mgid} {}", padded("")),
        ),
        (Question::FindService { name }, format!("04 {db}")),
        (
            Question::FindServiceAt {
                name,
                host: addr.ip(),
            },
            format!("05 {db} {HOST}"),
        ),
        (
            Question::FindGroup {
                group: group.mgid(),
            },
            format!("06 {mgid}"),
        ),
    ] {
        assert_golden(
            QuestionRecord {
                ticket: 9,
                question,
            },
            &format!("0000000000000009 {bytes}"),
        );
    }
    for (answer, bytes) in [
        (Answer::Done, "01".into()),
        (
            Answer::Found {
                addr,
                id: SocketId::from_bits(7),
            },
            format!("02 {HOST} 0fa0 0000000000000007"),
        ),
        (Answer::NotFound, "03".into()),
        (Answer::Taken { holder: addr }, format!("04 {HOST} 0fa0")),
        (Answer::NoFreeMlid, "05".into()),
        (Answer::NoMaster, "06".into()),
        (Answer::Silence, "07".into()),
        (Answer::TooMany, "08".into()),
        (Answer::Forbidden, "09".into()),
    ] {
        let record = AnswerRecord {
            ticket: 9,
            name_changes: 2,
            answer,
        };
        assert_golden(
            record,
            &format!("0000000000000009 0000000000000002 {bytes}"),
        );
    }
}

#[test]
fn a_name_that_is_not_its_groups_is_dropped_and_one_with_control_characters_is_refused() {
    let mut bytes = "abc"
        .parse::<Group>()
        .unwrap()
        .to_bytes::<{ Group::BYTES }>();
    bytes[16] = b'x';
    assert_eq!(Group::from_bytes(&bytes).unwrap().name(), None);
    bytes[17] = 0x1b;
    assert!(Group::from_bytes(&bytes).is_err());
}
