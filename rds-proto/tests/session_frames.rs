//! The frames and the private data that two daemons exchange.

mod session_support;

use proptest::prelude::*;
use proptest::sample::select;
use rds_proto::cluster::ClusterId;
use rds_proto::datagram::{Refusal, SocketId};
use rds_proto::session::{
    ControlFrame, DataFrame, Hello, Rejection, Role, RunHeader, RunKind, ServiceInquiry,
    ServiceReply, SessionRequest, SocketWatch, run_span,
};
use session_support::{
    assert_golden, assert_read_or_explained, assert_round_trip, complaint, noise, refusals, seeded,
    socket_ids,
};

prop_compose! {
    fn run_headers()(
        kind in select(&[RunKind::Whole, RunKind::First, RunKind::Next]),
        [source_port, destination_port, body_bytes] in any::<[u16; 3]>(),
        datagram_bytes in any::<u32>(),
        source in socket_ids(),
        pin in socket_ids(),
    ) -> RunHeader {
        RunHeader { kind, source_port, destination_port, body_bytes, datagram_bytes, source, pin }
    }
}

prop_compose! {
    fn hellos()(
        (version, allowance) in any::<(u8, u32)>(),
        [incarnation, session, peer_session, received, settled, sent] in any::<[u64; 6]>(),
    ) -> Hello {
        Hello { version, incarnation, session, peer_session, received, settled, sent, allowance }
    }
}

fn header(kind: RunKind) -> RunHeader {
    RunHeader {
        kind,
        source_port: 1,
        destination_port: 2,
        body_bytes: 0x300,
        datagram_bytes: 0x4000,
        source: SocketId::from_bits(5),
        pin: SocketId::from_bits(6),
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_data_frame_round_trips(
        hello in hellos(), header in run_headers(), why in refusals(), socket in socket_ids(),
        port: u16, other_port: u16, body_bytes: u16, lane: u32, offset: u64, limit: u64,
    ) {
        let watch = SocketWatch { socket, watcher_port: port };
        for frame in [
            DataFrame::Pad,
            DataFrame::Hello { hello },
            DataFrame::Run { header },
            DataFrame::More,
            DataFrame::Void { source_port: port, destination_port: other_port, body_bytes },
            DataFrame::Ack { received: offset, settled: limit },
            DataFrame::Refused { offset, why },
            DataFrame::AckRequest { offset },
            DataFrame::OpenLane { port, lane },
            DataFrame::Want { port, limit },
            DataFrame::CloseLane { port },
            DataFrame::Watch { watch },
            DataFrame::Unwatch { watch },
            DataFrame::SocketClosed { watch },
        ] {
            assert_round_trip(frame);
        }
    }

    #[test]
    fn every_control_frame_round_trips(port: u16, lane: u32, limit: u64) {
        assert_round_trip(ControlFrame::Grant { port, lane, limit });
        assert_round_trip(ControlFrame::Probe);
        assert_round_trip(ControlFrame::Alive);
    }

    #[test]
    fn every_request_and_rejection_round_trips(newest: u8, oldest: u8, attempt: u64) {
        for role in [Role::Control, Role::Data] {
            let (newest_version, oldest_version) = (newest, oldest);
            assert_round_trip(SessionRequest { newest_version, oldest_version, role, attempt, cluster: ClusterId { bits: attempt } });
        }
        use Rejection::*;
        for rejection in [Version { newest, oldest }, Crossed, Malformed, OtherCluster] {
            assert_round_trip(rejection);
        }
    }

    #[test]
    fn any_bytes_are_read_or_refused_with_a_true_reason(bytes in noise()) {
        assert_read_or_explained::<DataFrame>(&bytes);
        assert_read_or_explained::<ControlFrame>(&bytes);
        assert_read_or_explained::<SessionRequest>(&bytes);
        assert_read_or_explained::<Rejection>(&bytes);
    }
}

#[test]
fn refusal_names_the_field_and_its_value() {
    assert_eq!(
        complaint::<DataFrame>("ff"),
        "255 is not a valid data frame type"
    );
    assert_eq!(complaint::<DataFrame>("02 00"), "0 is not a valid run kind");
    assert_eq!(
        complaint::<ControlFrame>("00"),
        "0 is not a valid control frame type"
    );
    assert_eq!(
        complaint::<SessionRequest>("01 01 09"),
        "9 is not a valid endpoint role"
    );
    assert_eq!(complaint::<Rejection>("00"), "0 is not a valid rejection");
    assert_eq!(
        complaint::<DataFrame>("07 000000"),
        "a field of 8 bytes starts 3 bytes before the end"
    );
}

#[test]
fn hello_and_runs_keep_their_bytes() {
    let hello = Hello {
        version: 1,
        incarnation: 2,
        session: 3,
        peer_session: 4,
        received: 5,
        settled: 6,
        sent: 7,
        allowance: 8,
    };
    assert_golden(
        DataFrame::Hello { hello },
        "01 01 0000000000000002 0000000000000003 0000000000000004
         0000000000000005 0000000000000006 0000000000000007 00000008",
    );
    for (kind, tag) in [
        (RunKind::Whole, "01"),
        (RunKind::First, "02"),
        (RunKind::Next, "03"),
    ] {
        let golden = format!("02 {tag} 0001 0002 0300 00004000 0000000000000005 0000000000000006");
        assert_golden(
            DataFrame::Run {
                header: header(kind),
            },
            &golden,
        );
    }
}

#[test]
fn other_data_frames_keep_their_bytes() {
    use DataFrame::*;
    let (port, offset, why) = (4000, 9, Refusal::NoSocket);
    let watch = SocketWatch {
        socket: SocketId::from_bits(7),
        watcher_port: port,
    };
    let void = Void {
        source_port: 1,
        destination_port: 2,
        body_bytes: 3,
    };
    let ack = Ack {
        received: 2,
        settled: 1,
    };
    assert_golden(Pad, "00");
    assert_golden(More, "03");
    assert_golden(void, "04 0001 0002 0003");
    assert_golden(ack, "05 0000000000000002 0000000000000001");
    assert_golden(Refused { offset, why }, "06 0000000000000009 01");
    assert_golden(AckRequest { offset }, "07 0000000000000009");
    assert_golden(OpenLane { port, lane: 1 }, "08 0fa0 00000001");
    assert_golden(Want { port, limit: 1 }, "09 0fa0 0000000000000001");
    assert_golden(CloseLane { port }, "0a 0fa0");
    assert_golden(Watch { watch }, "0b 0000000000000007 0fa0");
    assert_golden(Unwatch { watch }, "0c 0000000000000007 0fa0");
    assert_golden(SocketClosed { watch }, "0d 0000000000000007 0fa0");
}

#[test]
fn control_frames_keep_their_bytes() {
    let grant = ControlFrame::Grant {
        port: 1,
        lane: 2,
        limit: 3,
    };
    assert_golden(grant, "01 0001 00000002 0000000000000003");
    assert_golden(ControlFrame::Probe, "02");
    assert_golden(ControlFrame::Alive, "03");
}

#[test]
fn handshake_keeps_its_bytes() {
    let request = SessionRequest {
        newest_version: 4,
        oldest_version: 3,
        role: Role::Data,
        attempt: 5,
        cluster: ClusterId { bits: 6 },
    };
    assert_golden(request, "04 03 02 0000000000000005 0000000000000006");
    assert_golden(Role::Control, "01");
    assert_golden(
        Rejection::Version {
            newest: 4,
            oldest: 3,
        },
        "01 04 03",
    );
    assert_golden(Rejection::Crossed, "02");
    assert_golden(Rejection::Malformed, "03");
    assert_golden(Rejection::OtherCluster, "04");
}

#[test]
fn service_lookup_keeps_its_bytes() {
    let inquiry = ServiceInquiry {
        version: 1,
        cluster: ClusterId::of("abc".parse().unwrap()),
        name: "db".parse().unwrap(),
    };
    // SHA-256 of "abc" starts ba7816bf 8f01cfea.
    assert_golden(
        inquiry,
        &format!("01 ba7816bf8f01cfea 6462 {}", "00".repeat(62)),
    );
    let id = SocketId::from_bits(7);
    assert_golden(ServiceReply::Found { id }, "01 0000000000000007");
    assert_golden(ServiceReply::Unknown, "02");
    assert_golden(ServiceReply::Stranger, "03");
}

#[test]
fn first_fragment_pays_for_its_whole_datagram_and_the_rest_are_free() {
    assert_eq!(header(RunKind::Whole).cost(), 0x300 + 40);
    assert_eq!(header(RunKind::First).cost(), 0x4000 + 4 + 40);
    assert_eq!(header(RunKind::Next).cost(), 0);
}

#[test]
fn even_an_empty_run_moves_the_offset() {
    assert_eq!([0, u16::MAX].map(run_span), [1, 0x1_0000]);
}
