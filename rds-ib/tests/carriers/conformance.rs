//! What [`rds_ib::Hca`] promises, asked of every adapter. A new one needs a line at the end.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::time::Duration;

use rds_ib::{CloseReason, SendStatus, ServiceId};

use crate::host::*;
use crate::verbs::start as start_on_a_device;

type Start = fn(IpAddr) -> Host;

const UNKNOWN: ServiceId = ServiceId(0x0200_0000_0000_0008);

fn a_request_is_told_whole_and_established_only_once_confirmed(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let near = hosts[0].connect(hosts[1].ip, SERVICE);
    let Seen::Request(far, remote, service, data) = next(hosts, 1) else {
        panic!("no request");
    };
    assert_eq!((remote, service, data), (hosts[0].ip, SERVICE, [7; _]));
    assert_eq!(hosts[1].hca.channel_stats(far), None);
    hosts[1].hca.accept(now(), far);
    run_for(&mut hosts[1..], MOMENT);
    assert_eq!(hosts[1].seen, []);
    assert_eq!(next(hosts, 0), Seen::Established(near));
    assert_eq!(next(hosts, 1), Seen::Established(far));
    assert!(hosts[0].hca.channel_stats(near).unwrap().mtu >= 1280);
    let peer = hosts[1].ip;
    let ends = hosts[0].hca.channel_stats(near).unwrap().path.unwrap();
    assert_eq!((ends.local, ends.remote), (hosts[0].ip, peer));
    let paths = hosts[0].hca.paths(peer, Some(near));
    assert!(matches!(paths[..], [path] if path.active && path.remote == peer));
}

fn a_call_given_up_is_never_established(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let near = hosts[0].connect(hosts[1].ip, SERVICE);
    let far = next_request(hosts, 1);
    hosts[0].hca.disconnect(now(), near);
    hosts[1].hca.accept(now(), far);
    assert!(matches!(next(hosts, 1), Seen::Closed(id, _) if id == far));
    assert_eq!(hosts[0].seen, []);
}

fn a_rejection_carries_its_data_and_an_unknown_service_is_refused(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let near = hosts[0].connect(hosts[1].ip, SERVICE);
    let far = next_request(hosts, 1);
    hosts[1].hca.reject(now(), far, &[9; _]);
    assert_eq!(
        next(hosts, 0),
        Seen::Closed(near, CloseReason::Rejected([9; _]))
    );
    let near = hosts[0].connect(hosts[1].ip, UNKNOWN);
    assert_eq!(next(hosts, 0), Seen::Closed(near, CloseReason::Refused(8)));
    assert_eq!(hosts[1].seen, []);
}

fn only_a_deferred_request_outlasts_the_callers_patience(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let near = hosts[0].connect(hosts[1].ip, SERVICE);
    let far = next_request(hosts, 1);
    hosts[1].hca.defer(now(), far, PATIENCE);
    let ignored = hosts[0].connect(hosts[1].ip, SERVICE);
    let forgotten = next_request(hosts, 1);
    assert_eq!(next(hosts, 0), Seen::Closed(ignored, CloseReason::NoAnswer));
    assert!(matches!(next(hosts, 1), Seen::Closed(id, _) if id == forgotten));
    hosts[1].hca.accept(now(), far);
    assert_eq!(next(hosts, 0), Seen::Established(near));
    assert_eq!(next(hosts, 1), Seen::Established(far));
}

fn messages_come_whole_once_and_in_order_both_ways(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let ends = [open(hosts, 0, 1), open(hosts, 0, 1)];
    let mut expected = Vec::new();
    for (seed, (pair, side)) in (0..).zip([(0, 0), (0, 1), (1, 0), (1, 1)]) {
        let (id, mut most) = (ends[pair][side], 0);
        hosts[side].hca.send(now(), id, &mut |buffer| {
            most = buffer.len();
            0
        });
        let mut random = fastrand::Rng::with_seed(seed);
        let lengths = [1, most]
            .into_iter()
            .chain((0..1000).map(|_| random.usize(1..=most)));
        let messages = Vec::from_iter(lengths.map(|length| noise(seed + length as u64, length)));
        hosts[side].channel(id).unsent = messages.clone().into();
        expected.push((1 - side, ends[pair][1 - side], messages));
    }
    for (side, id, messages) in expected {
        run_until(hosts, |hosts| {
            hosts[side].received(id).len() >= messages.len()
        });
        assert!(hosts[side].received(id) == messages);
    }
}

fn a_sender_is_blocked_by_a_peer_that_takes_nothing_and_resumes(start: Start) {
    const MESSAGES: usize = 30_000;
    let hosts = &mut addresses::<2>().map(start);
    let [near, far] = open(hosts, 0, 1);
    hosts[0].channel(near).unsent = vec![vec![1; 1000]; MESSAGES].into();
    run_for(&mut hosts[..1], MOMENT);
    let channel = hosts[0].channel(near);
    assert!(channel.blocked && channel.unsent.len() > MESSAGES / 2);
    run_until(hosts, |hosts| hosts[1].received(far).len() == MESSAGES);
}

fn nothing_leaves_before_a_flush(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let [near, far] = open(hosts, 0, 1);
    let [doomed, _] = open(hosts, 0, 1);
    let peer = hosts[1].ip;
    hosts[0].channel(near).unsent.push_back(b"early".into());
    hosts[0].send();
    hosts[0].connect(peer, SERVICE);
    hosts[0].hca.look_up(now(), peer, SERVICE, &[0; _]).unwrap();
    hosts[0].hca.disconnect(now(), doomed);
    run_for(&mut hosts[1..], MOMENT);
    assert!(hosts[1].seen.is_empty() && hosts[1].received(far).is_empty());
    run_until(hosts, |hosts| {
        hosts[1].seen.len() >= 3 && hosts[1].received(far) == [b"early"]
    });
}

fn a_disconnection_is_told_to_the_peer_alone_and_its_id_is_then_harmless(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let [near, far] = open(hosts, 0, 1);
    hosts[1].channel(far).unsent.push_back(b"late".into());
    hosts[0].hca.disconnect(now(), near);
    assert_eq!(next(hosts, 1), Seen::Closed(far, CloseReason::Disconnected));
    let fresh = open(hosts, 0, 1);
    assert!(fresh[0] != near && fresh[1] != far && hosts[0].received(near).is_empty());
    for (host, stale) in hosts.iter_mut().zip([near, far]) {
        host.hca.accept(now(), stale);
        host.hca.defer(now(), stale, MOMENT);
        host.hca.reject(now(), stale, &[0; _]);
        host.hca.hold(stale, true);
        host.hca.disconnect(now(), stale);
        let status = host
            .hca
            .send(now(), stale, &mut |_| panic!("a buffer was lent"));
        assert_eq!(
            (status, host.hca.channel_stats(stale)),
            (SendStatus::Blocked, None)
        );
    }
    assert_carries(hosts, 1, fresh);
}

fn a_restarted_peer_listens_at_once_and_its_old_channels_end(start: Start) {
    let mut hosts = Vec::from(addresses::<2>().map(start));
    let [near, _] = open(&mut hosts, 0, 1);
    let peer = hosts.pop().unwrap().ip;
    hosts.push(start(peer));
    hosts[0].channel(near).unsent.push_back(b"anyone?".into());
    // With a key, the end of a TCP connection is not taken for the peer's word.
    let reason = match next(&mut hosts, 0) {
        Seen::Closed(id, reason) if id == near => reason,
        other => panic!("{other:?}"),
    };
    if reason == CloseReason::Io(ErrorKind::UnexpectedEof) {
        assert_eq!(hosts[0].counter("tcp_ends_without_close"), 1);
    } else {
        assert_eq!(reason, CloseReason::Disconnected);
    }
    let fresh = open(&mut hosts, 0, 1);
    assert_carries(&mut hosts, 1, fresh);
}

fn a_peer_that_stops_ends_the_channel(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let [near, _] = open(hosts, 0, 1);
    hosts[0].channel(near).unsent = vec![vec![1; 1000]; 30_000].into();
    let closed = next(&mut hosts[..1], 0);
    assert_eq!(closed, Seen::Closed(near, CloseReason::RetriesExceeded));
}

fn a_lookup_is_answered_or_told_that_the_service_is_not_there(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let peer = hosts[1].ip;
    hosts[1].answer = Some((0xab_cdef, [2; _]));
    let id = hosts[0].hca.look_up(now(), peer, SERVICE, &[1; _]).unwrap();
    assert_eq!(
        next(hosts, 0),
        Seen::LookedUp(id, Some((Some(0xab_cdef), [2; _])))
    );
    assert!(matches!(next(hosts, 1), Seen::Lookup(_, SERVICE, data) if data == [1; _]));
    let other = hosts[0].hca.look_up(now(), peer, UNKNOWN, &[1; _]).unwrap();
    assert_ne!(other, id);
    assert_eq!(next(hosts, 0), Seen::LookedUp(other, Some((None, [0; _]))));
}

fn calls_to_nobody_end_and_a_lookup_waits_for_a_late_starter(start: Start) {
    let [here, late, nobody] = addresses();
    let mut hosts = vec![start(here)];
    let call = hosts[0].connect(nobody, SERVICE);
    let [found, lost] =
        [late, nobody].map(|to| hosts[0].hca.look_up(now(), to, SERVICE, &[1; _]).unwrap());
    run_for(&mut hosts, Duration::from_millis(20));
    hosts.push(start(late));
    hosts[1].answer = Some((5, [2; _]));
    run_until(&mut hosts, |hosts| hosts[0].seen.len() == 3);
    let seen = &hosts[0].seen;
    assert!(
        seen.iter()
            .any(|seen| matches!(seen, Seen::Closed(id, _) if *id == call))
    );
    assert!(seen.contains(&Seen::LookedUp(found, Some((Some(5), [2; _])))));
    assert!(seen.contains(&Seen::LookedUp(lost, None)));
}

fn an_idle_adapter_asks_for_no_turn(start: Start) {
    let hosts = &mut addresses::<2>().map(start);
    let ends = open(hosts, 0, 1);
    assert_carries(hosts, 1, ends);
    run_until(hosts, |hosts| {
        hosts.iter().all(|host| host.hca.next_deadline().is_none())
    });
}

macro_rules! conform {
    ($adapter:ident, $start:expr) => {
        conform!($adapter, $start, #[test], only_a_deferred_request_outlasts_the_callers_patience);
    };
    ($adapter:ident, $start:expr, $(#[$mark:meta])+, $($extra:ident)*) => {
        conform!(@all $adapter, $start, [$(#[$mark])+], $($extra)*
            a_request_is_told_whole_and_established_only_once_confirmed
            a_call_given_up_is_never_established
            a_rejection_carries_its_data_and_an_unknown_service_is_refused
            messages_come_whole_once_and_in_order_both_ways
            a_sender_is_blocked_by_a_peer_that_takes_nothing_and_resumes
            nothing_leaves_before_a_flush
            a_disconnection_is_told_to_the_peer_alone_and_its_id_is_then_harmless
            a_restarted_peer_listens_at_once_and_its_old_channels_end
            a_peer_that_stops_ends_the_channel
            a_lookup_is_answered_or_told_that_the_service_is_not_there
            calls_to_nobody_end_and_a_lookup_waits_for_a_late_starter
            an_idle_adapter_asks_for_no_turn
        );
    };
    (@all $adapter:ident, $start:expr, $marks:tt, $($test:ident)*) => {
        mod $adapter {
            use super::*;
            $(conform!(@one $marks $test, $start);)*
        }
    };
    (@one [$($mark:tt)*] $test:ident, $start:expr) => {
        $($mark)*
        fn $test() {
            super::$test($start);
        }
    };
}

conform!(soft, Host::soft);
conform!(tcp, |ip| Host::tcp(ip, "127.0.0.0/8=tcp"));
conform!(routed_to_udp, |ip| Host::routing(
    ip,
    PORT,
    &["127.0.0.1=tcp"]
));
conform!(routed_to_tcp, |ip| Host::routing(
    ip,
    PORT,
    &["127.0.0.0/8=tcp"]
));
conform!(keyed_udp, |ip| Host::keyed(ip, PORT, &[], &[1]));
conform!(keyed_tcp, |ip| Host::keyed(
    ip,
    PORT,
    &["127.0.0.0/8=tcp"],
    &[1]
));
conform!(roce, |ip| Host::roce(ip, "127.0.0.0/8=roce"));
conform!(routed_to_roce, |ip| Host::routing(
    ip,
    PORT,
    &["127.0.0.0/8=roce"]
));
// All but deferral: the kernel lets a program neither send an MRA nor learn of one.
conform!(verbs, start_on_a_device, #[test] #[ignore = "needs an RDMA device"],);
