//! The connection manager's rules.

use std::io::ErrorKind;

use rds_ib::{
    ChannelId, CloseReason, Endpoint, Hca, MemoryPacket, OpenError, PathInfo, ServiceId,
    rds_open_rc_channel,
};
use rds_proto::mad::CmBody;
use rds_proto::roce::Qpn;

use crate::host::{HELLO, SERVICE};
use crate::network::{A, B, Network, address, cm_message, kind, ms, rewrite};

/// A's request, which B's consumer has seen and not answered.
fn requested() -> (Network, ChannelId, ChannelId) {
    let mut net = Network::pair();
    net.hosts[B].accepts = false;
    let a = net.open(A, B);
    net.run_until(|net| !net.hosts[B].requests.is_empty());
    let b = net.last_request(B);
    (net, a, b)
}

/// An open channel, and a copy of the REQ that opened it.
fn connected_with_request() -> (Network, ChannelId, MemoryPacket) {
    let mut net = Network::pair();
    let a = net.open(A, B);
    net.settle();
    let request = net.log[2].clone();
    net.log.clear();
    (net, a, request)
}

/// `request`, with the cookie that B asks for.
fn with_cookie(net: &mut Network, mut request: MemoryPacket) -> MemoryPacket {
    net.inject(request.clone());
    net.run_for(ms(1));
    let CmBody::Challenge { cookie } = cm_message(&net.log[0]).unwrap().body else {
        panic!("{}", net.trace());
    };
    net.log.clear();
    rewrite(&mut request, |message| {
        if let CmBody::Request(request) = &mut message.body {
            request.private_data[4..20].copy_from_slice(&cookie);
        }
    });
    request
}

#[test]
fn handshake_is_a_cookie_and_three_messages_and_carries_the_private_data() {
    let mut net = Network::pair();
    let a = net.open(A, B);
    net.settle();
    assert_eq!(net.trace(), "REQ> <COOKIE REQ> <REP RTU>");
    let b = net.last_request(B);
    assert_eq!(net.hosts[B].requests, [(b, address(A).ip(), HELLO)]);
    assert!(net.stream(A, a).established && net.stream(B, b).established);
}

#[test]
fn any_lost_handshake_message_is_repaired_within_30_ms() {
    for lost in ["REQ", "COOKIE", "REP", "RTU"] {
        let mut net = Network::pair();
        net.drop_first(lost);
        let start = net.now;
        net.connect(A, B);
        assert!(net.now - start < ms(30), "{lost}");
        assert_eq!(net.hosts[B].requests.len(), 1, "{lost}");
    }
}

#[test]
fn first_data_stands_in_for_a_lost_rtu() {
    let mut net = Network::pair();
    net.drop_first("RTU");
    let a = net.open(A, B);
    net.hosts[A].queue(a, 1, 10);
    net.settle();
    assert_eq!(net.trace(), "REQ> <COOKIE REQ> <REP RTU> SEND> <ACK");
    assert_eq!(net.stream(B, net.last_request(B)).received, 1);
}

#[test]
fn unanswered_request_ends_after_a_second_and_a_half() {
    let mut net = Network::pair();
    net.filter(|_| false);
    let a = net.open(A, B);
    let took = net.run_until(|net| net.stream(A, a).closed.is_some());
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::NoAnswer));
    assert!((ms(1_500)..ms(1_700)).contains(&took), "{took:?}");
    assert_eq!(net.trace(), "REQ> ".repeat(9) + "REJ>");
}

#[test]
fn rejection_carries_its_private_data_even_if_the_first_rej_is_lost() {
    let (mut net, a, b) = requested();
    net.drop_first("REJ");
    net.hosts[B].hca.reject(net.now, b, &[9; 56]);
    net.settle();
    assert_eq!(net.trace(), "REQ> <COOKIE REQ> <REJ REQ> <REJ");
    assert_eq!(
        net.stream(A, a).closed,
        Some(CloseReason::Rejected([9; 56]))
    );
    assert_eq!(net.stream(B, b).closed, None);
}

#[test]
fn service_without_a_listener_is_refused() {
    let mut net = Network::pair();
    let a = net.hosts[A].open(net.now, address(B).ip(), ServiceId(99));
    net.settle();
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::Refused(8)));
    assert!(net.hosts[B].requests.is_empty());
}

#[test]
fn deferred_request_outlasts_the_usual_patience_even_if_the_first_mra_is_lost() {
    let (mut net, a, b) = requested();
    net.drop_first("MRA");
    net.hosts[B].hca.defer(net.now, b, ms(5_000));
    net.run_for(ms(4_900));
    net.hosts[B].hca.accept(net.now, b);
    net.settle();
    assert!(net.stream(A, a).established && net.stream(B, b).established);
}

#[test]
fn deferral_cannot_hold_a_request_for_ever() {
    let (mut net, a, b) = requested();
    net.hosts[B].hca.defer(net.now, b, std::time::Duration::MAX);
    let took = net.run_until(|net| net.stream(A, a).closed.is_some());
    assert!((ms(60_000)..ms(65_000)).contains(&took), "{took:?}");
}

#[test]
fn requester_that_gives_up_ends_the_half_open_channel() {
    let (mut net, a, b) = requested();
    net.hosts[A].hca.disconnect(net.now, a);
    net.settle();
    assert_eq!(net.trace(), "REQ> <COOKIE REQ> REJ>");
    assert_eq!(net.stream(B, b).closed, Some(CloseReason::Refused(4)));
    assert_eq!(net.stream(A, a).closed, None);
}

#[test]
fn class_version_mismatch_is_rejected_with_the_version() {
    let mut net = Network::pair();
    net.filter(|packet| {
        rewrite(packet, |message| message.class_version = 3);
        true
    });
    let a = net.open(A, B);
    net.settle();
    assert_eq!(net.trace(), "REQ> <REJ");
    assert!(matches!(
        net.stream(A, a).closed,
        Some(CloseReason::VersionMismatch { theirs: 2, .. })
    ));
}

#[test]
fn transport_version_mismatch_is_rejected_in_a_request_and_in_a_reply() {
    for (altered, trace, theirs) in [
        ("REQ", "REQ> <REJ", 1),
        ("REP", "REQ> <COOKIE REQ> <REP REJ>", 7),
    ] {
        let mut net = Network::pair();
        net.filter(move |packet| {
            rewrite(packet, |message| match (&mut message.body, altered) {
                (CmBody::Request(request), "REQ") => request.private_data[0] = 7,
                (CmBody::Reply(reply), "REP") => reply.private_data[0] = 7,
                _ => {}
            });
            true
        });
        let a = net.open(A, B);
        net.settle();
        assert_eq!(net.trace(), trace);
        assert_eq!(
            net.stream(A, a).closed,
            Some(CloseReason::VersionMismatch { ours: 1, theirs })
        );
    }
}

#[test]
fn disconnect_is_repeated_until_answered_and_only_the_peer_hears_of_it() {
    let (mut net, a, b) = Network::connected();
    net.drop_first("DREP");
    net.hosts[A].hca.disconnect(net.now, a);
    net.settle();
    assert_eq!(net.trace(), "DREQ> <DREP DREQ> <DREP");
    assert_eq!(net.stream(B, b).closed, Some(CloseReason::Disconnected));
    assert_eq!(net.stream(A, a).closed, None);
}

#[test]
fn dreq_has_left_after_one_flush() {
    let (mut net, a, _) = Network::connected();
    let hca = &mut net.hosts[A].hca;
    hca.disconnect(net.now, a);
    assert_eq!(hca.link_mut().take_sent(), None);
    hca.flush(net.now);
    assert_eq!(kind(&hca.link_mut().take_sent().unwrap()), "DREQ");
}

#[test]
fn dreq_for_another_queue_pair_is_ignored() {
    let (mut net, a, b) = Network::connected();
    net.filter(|packet| {
        rewrite(packet, |message| {
            message.body = CmBody::DisconnectRequest { qpn: Qpn::new(2) }
        });
        true
    });
    net.hosts[A].hca.disconnect(net.now, a);
    net.settle();
    assert_eq!(net.stream(B, b).closed, None);
}

#[test]
fn no_event_follows_the_consumers_disconnect_even_if_already_queued() {
    let (mut net, a, b) = Network::connected();
    net.paused = Some(B);
    net.hosts[A].queue(a, 3, 10);
    net.run_for(ms(1));
    net.hosts[A].hca.disconnect(net.now, a);
    net.run_for(ms(1));
    let hca = &mut net.hosts[B].hca;
    hca.poll(net.now);
    assert!(hca.next_event(net.now).is_some());
    hca.disconnect(net.now, b);
    assert!(hca.next_event(net.now).is_none());
}

#[test]
fn duplicate_request_is_ignored_while_open_and_in_timewait_and_only_challenged_after() {
    let (mut net, a, request) = connected_with_request();
    net.inject(request.clone());
    net.settle();
    net.hosts[A].hca.disconnect(net.now, a);
    net.settle();
    net.inject(request.clone());
    net.run_for(ms(5_000));
    assert_eq!(net.trace(), "DREQ> <DREP");
    assert_eq!(net.hosts[B].requests.len(), 1);

    net.inject(request);
    net.settle();
    assert_eq!(net.trace(), "<COOKIE");
    assert_eq!(net.hosts[B].requests.len(), 1);
}

#[test]
fn new_request_for_a_queue_pair_in_use_ends_the_stale_channel() {
    let (mut net, _, mut request) = connected_with_request();
    rewrite(&mut request, |message| message.local_id ^= 1);
    let request = with_cookie(&mut net, request);
    net.inject(request);
    net.settle();
    assert!(
        matches!(cm_message(&net.log[1]).unwrap().body, CmBody::Reject(rej) if rej.reason.0 == 10)
    );
    assert_eq!(net.trace(), "<DREQ <REJ DREP>");
    assert_eq!(
        net.stream(B, net.last_request(B)).closed,
        Some(CloseReason::Disconnected)
    );
}

#[test]
fn reply_goes_to_where_the_request_came_from() {
    let (mut net, _, mut request) = connected_with_request();
    net.restart(B);
    request.from.set_port(40_000);
    let request = with_cookie(&mut net, request);
    net.inject(request.clone());
    net.run_for(ms(1));
    assert_eq!((kind(&net.log[0]), net.log[0].to), ("REP", request.from));
    let transaction = |packet| cm_message(packet).unwrap().transaction;
    assert_eq!(transaction(&net.log[0]), transaction(&request));
}

#[test]
fn flood_of_requests_that_return_cookies_is_bounded_and_does_not_lock_out_a_real_peer() {
    let (mut net, _, mut request) = connected_with_request();
    request.from.set_port(40_000);
    net.filter(|packet| packet.to.port() != 40_000);
    let mut request = with_cookie(&mut net, request);
    for guid in 0..12_000 {
        rewrite(&mut request, |message| {
            if let CmBody::Request(request) = &mut message.body {
                request.guid = guid;
            }
        });
        net.inject(request.clone());
    }
    net.run_for(ms(1));
    assert_eq!(net.hosts[B].counter("channels_half_open"), 4_096);
    assert_eq!(net.hosts[B].counter("channels_in_time_wait"), 4_096);
    let start = net.now;
    net.connect(A, B);
    assert!(net.now - start < ms(1));
}

#[test]
fn channels_beyond_the_limit_are_refused() {
    let mut net = Network::pair();
    let path = net.hosts[A]
        .hca
        .resolve_path(net.now, address(B).ip())
        .unwrap();
    let endpoint = Endpoint {
        service: SERVICE,
        private_data: HELLO,
    };
    let mut open = || rds_open_rc_channel(&mut net.hosts[A].hca, net.now, &endpoint, &path);
    assert!((0..32_768).all(|_| open().is_ok()));
    assert!(matches!(
        open(),
        Err(OpenError::TooManyChannels { limit: 32_768 })
    ));
}

#[test]
fn path_that_cannot_carry_a_channel_is_refused() {
    let mut net = Network::pair();
    let hca = &mut net.hosts[A].hca;
    let good = hca.resolve_path(net.now, address(B).ip()).unwrap();
    let to = |remote: &str| PathInfo {
        remote: remote.parse().unwrap(),
        ..good
    };
    let endpoint = Endpoint {
        service: SERVICE,
        private_data: HELLO,
    };
    let (narrow, short) = (
        PathInfo { mtu: 500, ..good },
        PathInfo {
            hop_limit: 0,
            ..good
        },
    );
    for path in [to("0.0.0.0"), to("224.0.0.1"), to("::1"), narrow, short] {
        let error = rds_open_rc_channel(hca, net.now, &endpoint, &path).unwrap_err();
        assert!(
            matches!(error, OpenError::NoRoute { cause, .. } if cause.kind() == ErrorKind::InvalidInput)
        );
    }
}
