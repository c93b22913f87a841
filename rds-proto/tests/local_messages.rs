//! The frames and messages on the Unix socket.

mod session_support;

use std::fmt::Debug;
use std::net::SocketAddr;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rds_proto::datagram::SocketId;
use rds_proto::local::{
    Counter, Denial, FrameError, FrameHeader, FrameKind, HeldPort, Info, MAX_REPLY_BYTES,
    MAX_REQUEST_BYTES, PathEnds, Reply, Request, SessionInfo, SessionState, SocketInfo, UserInfo,
    WAKE_FRAME, decode_body, encode_frame,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use session_support::{addrs, hex, ips, noise, seeded, socket_ids};

fn texts() -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..8).prop_map(String::from_iter)
}

/// Of every width, since their encoding varies with it.
fn numbers() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift)
}

prop_compose! {
    fn sockets()(
        (port, pid, uid, lingering, congested) in any::<(u16, u32, u32, bool, bool)>(),
        id in socket_ids(),
        (send_queue_bytes, receive_queue_bytes) in (numbers(), numbers()),
        (datagrams_sent, datagrams_received) in (numbers(), numbers()),
        [bytes_sent, bytes_received, receive_buffer_bytes] in any::<[u64; 3]>(),
    ) -> SocketInfo {
        SocketInfo {
            port, id, pid, uid, lingering, congested,
            send_queue_bytes, receive_queue_bytes, datagrams_sent, datagrams_received,
            bytes_sent, bytes_received, receive_buffer_bytes,
        }
    }
}

prop_compose! {
    fn sessions()(
        (peer, mtu, transport, key) in (ips(), any::<u32>(), texts(), any::<Option<u32>>()),
        state in select(&[
            SessionState::Idle, SessionState::Connecting, SessionState::Up, SessionState::Down,
        ]),
        [connections, round_trip_us, window_bytes, retransmissions] in any::<[u64; 4]>(),
        (queued_bytes, sent_bytes, received_bytes) in (numbers(), numbers(), numbers()),
        path in proptest::option::of((ips(), ips())),
        last_error in proptest::option::of(texts()),
        (is_mtu_reduced, held) in (any::<bool>(), vec(any::<(u16, u64)>(), 0..3)),
    ) -> SessionInfo {
        let held_ports = held.into_iter().map(|(port, mark)| HeldPort { port, mark }).collect();
        SessionInfo {
            peer, state, transport, key, connections, mtu, round_trip_us, window_bytes, retransmissions,
            queued_bytes, sent_bytes, received_bytes, last_error, is_mtu_reduced, held_ports,
            path: path.map(|(local, remote)| PathEnds { local, remote }),
        }
    }
}

prop_compose! {
    fn users()(
        (uid, waiting) in any::<(u32, bool)>(),
        [sockets, memory_bytes, sending_bytes, receiving_bytes] in any::<[u64; 4]>(),
        [socket_quota, memory_quota_bytes, queue_quota_bytes] in any::<[Option<u64>; 3]>(),
    ) -> UserInfo {
        UserInfo {
            uid, sockets, socket_quota, memory_bytes, memory_quota_bytes,
            sending_bytes, receiving_bytes, queue_quota_bytes, waiting,
        }
    }
}

prop_compose! {
    fn infos()(
        (addr, version, keys) in (addrs(), texts(), vec(any::<u32>(), 0..3)),
        [incarnation, store_used_bytes, store_capacity_bytes, hidden_sockets] in any::<[u64; 4]>(),
        (sockets, sessions) in (vec(sockets(), 0..3), vec(sessions(), 0..3)),
        counters in vec((texts(), numbers(), any::<bool>()), 0..3),
        (uptime_seconds, cluster, master) in (numbers(), proptest::option::of(texts()), proptest::option::of(ips())),
        users in vec(users(), 0..3),
    ) -> Info {
        let counters = counters.into_iter().map(|(name, value, is_gauge)| Counter { name, value, is_gauge }).collect();
        Info {
            addr, version, incarnation, keys, store_used_bytes, store_capacity_bytes,
            sockets, hidden_sockets, sessions, counters, users,
            missing_seeds: Vec::from_iter(master), uptime_seconds, why_masterless: cluster.clone(), cluster, master, buffers: None,
        }
    }
}

fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::new();
    encode_frame(message, &mut frame);
    frame
}

fn parse(header: &str, limit: usize) -> Result<FrameHeader, FrameError> {
    FrameHeader::parse(hex(header).try_into().unwrap(), limit)
}

/// The message reads back from its frame, and from no shorter or longer body.
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(
    message: T,
    limit: usize,
) {
    let frame = frame(&message);
    let (&header, body) = frame.split_first_chunk().unwrap();
    let header = FrameHeader::parse(header, limit).unwrap();
    assert_eq!(
        (header.kind, header.body_bytes),
        (FrameKind::Message, body.len())
    );
    assert_eq!(decode_body(body), Ok(message));
    for len in 0..body.len() {
        let cut = decode_body::<T>(&body[..len]);
        assert!(matches!(cut, Err(FrameError::Body(_))), "{cut:?}");
    }
    let followed = decode_body::<T>(&[body, &[0, 0]].concat());
    assert_eq!(followed, Err(FrameError::Body("2 bytes follow it".into())));
}

#[track_caller]
fn assert_read_or_explained<T: Serialize + DeserializeOwned + PartialEq + Debug>(body: &[u8]) {
    match decode_body::<T>(body) {
        Ok(message) => assert_round_trip(message, body.len()),
        Err(error) => assert!(matches!(error, FrameError::Body(why) if !why.is_empty())),
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_request_round_trips(port: u16, layout: u16, token: u128, id in socket_ids(), addr in addrs()) {
        assert_round_trip(Request::Reattach { id, token, layout }, MAX_REQUEST_BYTES);
        assert_round_trip(Request::Adopt { addr, layout }, MAX_REQUEST_BYTES);
        assert_round_trip(Request::Bind { port, layout }, MAX_REQUEST_BYTES);
        assert_round_trip(Request::Info, MAX_REQUEST_BYTES);
    }

    #[test]
    fn every_reply_round_trips(
        addr in addrs(), id in socket_ids(), text in texts(), info in infos(), layout: u16, pid: u32,
        token: u128,
    ) {
        for reply in [
            Reply::Bound { addr, id, layout, token },
            Reply::Denied(Denial::UnknownSocket),
            Reply::Denied(Denial::OtherAddress(addr.ip())),
            Reply::Denied(Denial::Memory(text.clone())),
            Reply::Denied(Denial::PortInUse { addr, pid, program: text.clone() }),
            Reply::Denied(Denial::PortReserved),
            Reply::Denied(Denial::Layout { oldest: layout, newest: layout, asked: 0 }),
            Reply::Denied(Denial::Exhausted(text)),
            Reply::Info(info.into()),
        ] {
            assert_round_trip(reply, MAX_REPLY_BYTES);
        }
    }

    #[test]
    fn any_body_is_read_or_refused_with_a_reason(body in noise(), len in 0..8usize) {
        assert_read_or_explained::<Request>(&body[..len.min(body.len())]);
        assert_read_or_explained::<Reply>(&body);
    }

    #[test]
    fn damaged_info_is_read_or_refused_with_a_reason(info in infos(), at: Index, byte: u8) {
        let mut body = frame(&Reply::Info(info.into())).split_off(FrameHeader::BYTES);
        *at.get_mut(&mut body) = byte;
        assert_read_or_explained::<Reply>(&body);
    }

    #[test]
    fn no_header_admits_a_body_over_the_limit(
        version in 0..3u8, kind in 0..3u8, reserved: [u8; 2], bytes in numbers(), limit in numbers(),
    ) {
        let (length, limit) = (bytes as u32, limit as u32 as usize);
        let header = [&[version, kind][..], &reserved, &length.to_be_bytes()].concat();
        let valid = version == 1 && (kind == 1 && length as usize <= limit || (kind, length) == (0, 0));
        let parsed = FrameHeader::parse(header.try_into().unwrap(), limit);
        prop_assert_eq!(parsed.ok().map(|header| header.body_bytes), valid.then_some(length as usize));
    }
}

#[test]
fn refused_header_says_what_is_wrong() {
    let too_long = |bytes, limit| Err(FrameError::TooLong { bytes, limit });
    assert_eq!(
        parse("02 ff 0000 ffffffff", 16),
        Err(FrameError::Version { theirs: 2 })
    );
    assert_eq!(parse("01 ff 0000 00000000", 16), Err(FrameError::Kind(255)));
    assert_eq!(parse("01 01 0000 00000011", 16), too_long(17, 16));
    assert_eq!(parse("01 00 0000 00000001", 16), too_long(1, 0));
}

#[test]
fn text_that_claims_exabytes_is_refused_before_it_is_allocated() {
    let refused = decode_body::<Reply>(&hex("01 03 fd 0000000000000070"));
    assert_eq!(refused, Err(FrameError::Body("LimitExceeded".into())));
}

#[test]
fn frames_keep_their_bytes() {
    let (addr, layout) = (SocketAddr::from(([192, 0, 2, 1], 4000)), 1);
    let id = SocketId::from_bits(7);
    assert_eq!(WAKE_FRAME[..], hex("01 00 0000 00000000"));
    assert_eq!(
        frame(&Request::Bind { port: 4000, layout }),
        hex("01 01 0000 00000005 00 fba00f 01")
    );
    assert_eq!(frame(&Request::Info), hex("01 01 0000 00000001 01"));
    assert_eq!(
        frame(&Reply::Bound {
            addr,
            id,
            layout,
            token: 9
        }),
        hex("01 01 0000 0000000c 00 00c0000201 fba00f 07 01 09")
    );
    assert_eq!(
        frame(&Request::Reattach {
            id,
            token: 9,
            layout
        }),
        hex("01 01 0000 00000004 02 07 09 01")
    );
    assert_eq!(
        frame(&Request::Adopt { addr, layout }),
        hex("01 01 0000 0000000a 03 00c0000201 fba00f 01")
    );
}

#[test]
fn denials_keep_their_bytes() {
    let addr = SocketAddr::from(([192, 0, 2, 1], 9));
    for (denial, golden) in [
        (
            Denial::PortInUse {
                addr,
                pid: 5,
                program: "db".into(),
            },
            "01 00 00c0000201 09 05 026462",
        ),
        (Denial::PortReserved, "01 01"),
        (
            Denial::Layout {
                oldest: 3,
                newest: 4,
                asked: 1,
            },
            "01 02 03 04 01",
        ),
        (Denial::UnknownSocket, "01 04"),
        (Denial::OtherAddress(addr.ip()), "01 05 00c0000201"),
        (Denial::Memory("db".into()), "01 06 026462"),
        (Denial::Exhausted("db".into()), "01 03 026462"),
        (Denial::Forbidden("db".into()), "01 08 026462"),
    ] {
        assert_eq!(
            frame(&Reply::Denied(denial))[FrameHeader::BYTES..],
            hex(golden)
        );
    }
}
