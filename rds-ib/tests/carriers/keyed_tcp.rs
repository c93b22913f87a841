//! The `tcp` transport under a cluster key, with a relay that records, replays and changes its bytes.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::Duration;

use rds_ib::{ChannelId, CloseReason, KeyFault};

use crate::host::*;
use crate::relay::{Change, Recording, Relay};
use crate::tcp_limits::allow_many_descriptors;

const ALL: &[&str] = &["127.0.0.0/8=tcp"];
/// Where a callee listens when the relay has its usual port.
const HIDDEN_PORT: u16 = 16399;
/// As `docs/tcp.md` has them.
const CALL_BYTES: usize = 92;
const ANSWER_BYTES: usize = 57;
const EMPTY_FRAME_BYTES: usize = 21;
const MESSAGES: [&[u8]; 2] = [b"debit forty", b"credit forty"];

fn start(ip: IpAddr, keys: &[u8]) -> Host {
    Host::keyed(ip, PORT, ALL, keys)
}

fn pair(callers: &[u8], callees: &[u8]) -> [Host; 2] {
    let [caller, callee] = addresses();
    [start(caller, callers), start(callee, callees)]
}

fn relayed() -> ([Host; 2], Relay) {
    let [caller, callee] = addresses();
    let hosts = [
        start(caller, &[1]),
        Host::keyed(callee, HIDDEN_PORT, ALL, &[1]),
    ];
    (
        hosts,
        Relay::new((callee, PORT), caller, (callee, HIDDEN_PORT)),
    )
}

/// What came of a conversation, for the caller and the callee.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    received: [Vec<Vec<u8>>; 2],
    closed: [Option<CloseReason>; 2],
}

/// The caller sends its message, the callee answers with its own, and the caller disconnects.
fn converse(hosts: &mut [Host; 2]) -> Outcome {
    let mut ids = [Some(hosts[0].connect(hosts[1].ip, SERVICE)), None];
    let mut outcome = Outcome::default();
    let is_over = |hosts: &[Host]| {
        (hosts.iter()).all(|host| host.counter("tcp_connections") == 0 && host.seen.is_empty())
    };
    let has_mail = |host: &Host, id: Option<_>| id.is_some_and(|id| !host.received(id).is_empty());
    while !is_over(hosts) {
        run_until(hosts, |hosts| {
            let has_news = |(host, id): (&Host, _)| !host.seen.is_empty() || has_mail(host, id);
            is_over(hosts) || hosts.iter().zip(ids).any(has_news)
        });
        for (side, host) in hosts.iter_mut().enumerate() {
            match host.seen.pop_front() {
                Some(Seen::Request(id, _, service, data)) => {
                    assert_eq!((service, data), (SERVICE, [7; _]));
                    ids[1] = Some(id);
                    host.hca.accept(now(), id);
                }
                Some(Seen::Established(id)) if side == 0 => {
                    host.channel(id).unsent.push_back(MESSAGES[0].into());
                }
                Some(Seen::Closed(_, reason)) => outcome.closed[side] = Some(reason),
                _ => {}
            }
            if let Some(id) = ids[side].filter(|_| has_mail(host, ids[side])) {
                outcome.received[side].append(&mut host.channel(id).received);
                match side {
                    0 => host.hca.disconnect(now(), id),
                    _ => host.channel(id).unsent.push_back(MESSAGES[1].into()),
                }
            }
        }
    }
    outcome
}

fn whole() -> Outcome {
    Outcome {
        received: [vec![MESSAGES[1].into()], vec![MESSAGES[0].into()]],
        closed: [None, Some(CloseReason::Disconnected)],
    }
}

fn record(hosts: &mut [Host; 2], relay: &Relay) -> Recording {
    let recording = relay.pass(None);
    assert_eq!(converse(hosts), whole());
    recording
}

/// Sends `bytes` to the second host from the first one's address. Returns all of the reply.
fn reply_to(hosts: &mut [Host; 2], bytes: &[u8], counter: &str) -> Vec<u8> {
    let before = hosts[1].counter(counter);
    let mut stream = dial(hosts[0].ip, (hosts[1].ip, HIDDEN_PORT));
    stream.write_all(bytes).unwrap();
    run_until(hosts, |hosts| hosts[1].counter(counter) > before);
    let mut reply = Vec::new();
    let _ = stream.read_to_end(&mut reply);
    reply
}

#[test]
fn nothing_that_the_consumer_gives_is_readable_on_the_link() {
    let (mut hosts, relay) = relayed();
    let hosts = &mut hosts;
    let mut recordings = vec![record(hosts, &relay), relay.pass(None)];
    let near = hosts[0].connect(hosts[1].ip, SERVICE);
    let far = next_request(hosts, 1);
    hosts[1].hca.reject(now(), far, &[9; _]);
    assert_eq!(
        next(hosts, 0),
        Seen::Closed(near, CloseReason::Rejected([9; _]))
    );
    recordings.push(relay.pass(None));
    hosts[1].answer = Some((5, [2; _]));
    let callee = hosts[1].ip;
    let id = hosts[0]
        .hca
        .look_up(now(), callee, SERVICE, &[1; _])
        .unwrap();
    assert_eq!(next(hosts, 0), Seen::LookedUp(id, Some((Some(5), [2; _]))));

    let service = SERVICE.0.to_be_bytes();
    let texts = [
        MESSAGES[0],
        MESSAGES[1],
        &service,
        &[7; 8],
        &[9; 8],
        &[1; 8],
        &[2; 8],
    ];
    for bytes in recordings.iter().flat_map(|it| [it.of(0), it.of(1)]) {
        assert!(bytes.starts_with(b"\x01RDK") && bytes.len() > ANSWER_BYTES);
        for text in texts {
            assert!(!bytes.windows(text.len()).any(|window| window == text));
        }
    }
}

#[test]
fn a_changed_bit_anywhere_ends_the_connection_and_nothing_false_is_told() {
    let (mut hosts, relay) = relayed();
    let recording = record(&mut hosts, &relay);
    // The tag for the caller's second key, which the callee has no need of.
    let unread = CALL_BYTES - 16..CALL_BYTES;
    for side in [0, 1] {
        for at in (0..recording.of(side).len()).filter(|at| side == 1 || !unread.contains(at)) {
            let change = Change::Flip(side, at, 1 << (at % 8));
            relay.pass(Some(change));
            let outcome = converse(&mut hosts);
            assert_ne!(
                outcome.closed[1],
                Some(CloseReason::Disconnected),
                "{change:?}"
            );
            for (received, sent) in outcome.received.iter().zip(whole().received) {
                assert!(sent.starts_with(received), "{change:?}");
            }
        }
    }
    assert!(hosts.iter().all(|host| host.counter("tcp_bad_tags") > 50));
    assert_eq!(hosts[1].counter("tcp_handshakes_timed_out"), 0);
    record(&mut hosts, &relay);
}

#[test]
fn a_connection_that_is_cut_is_not_taken_for_the_peers_goodbye() {
    let (mut hosts, relay) = relayed();
    let goodbye = record(&mut hosts, &relay).of(0).len() - EMPTY_FRAME_BYTES;
    relay.pass(Some(Change::Cut(0, goodbye)));
    let closed = [None, Some(CloseReason::Io(ErrorKind::UnexpectedEof))];
    assert_eq!(converse(&mut hosts), Outcome { closed, ..whole() });
    assert_eq!(hosts[1].counter("tcp_ends_without_close"), 1);
}

#[test]
fn a_recorded_caller_never_reaches_the_consumer_and_gets_less_than_it_sent() {
    let (mut hosts, relay) = relayed();
    let hosts = &mut hosts;
    let conversation = record(hosts, &relay).of(0);
    let lookup = relay.pass(None);
    hosts[1].answer = Some((5, [2; _]));
    let callee = hosts[1].ip;
    hosts[0]
        .hca
        .look_up(now(), callee, SERVICE, &[1; _])
        .unwrap();
    assert!(matches!(next(hosts, 0), Seen::LookedUp(_, Some(_))));
    hosts[1].seen.clear();
    relay.pass(None);
    let bystander = open(hosts, 0, 1);

    let call = &conversation[..CALL_BYTES];
    let mut stranger = noise(1, CALL_BYTES);
    stranger[..4].copy_from_slice(&call[..4]);
    for (bytes, counter, most) in [
        (&conversation[..], "tcp_bad_tags", ANSWER_BYTES),
        (&lookup.of(0), "tcp_bad_tags", ANSWER_BYTES),
        (
            &[call, &[0, 1, 0, !1]].concat(),
            "tcp_oversized_frames",
            ANSWER_BYTES,
        ),
        (&[&call[..60], &[0; 32]].concat(), "tcp_bad_tags", 0),
        (&stranger, "tcp_unknown_keys", 5),
        (b"\x01RDS", "tcp_missing_keys", 4),
        (b"\x02RDK", "tcp_wrong_versions", 4),
        (call, "tcp_handshakes_timed_out", ANSWER_BYTES),
    ] {
        let reply = reply_to(hosts, bytes, counter);
        assert!(reply.len() <= most && most <= bytes.len(), "{counter}");
    }
    assert_eq!(hosts[1].seen, []);
    assert_eq!(hosts[1].counter("tcp_half_open"), 0);
    assert_carries(hosts, 1, bystander);
}

#[test]
fn a_recorded_callee_is_told_nothing_but_the_call() {
    let (mut hosts, relay) = relayed();
    let answer = record(&mut hosts, &relay).of(1);
    drop(relay);
    let callee = hosts[1].ip;
    // The relay's thread lets go of the port when both sides have closed.
    let listener = loop {
        match TcpListener::bind((callee, PORT)) {
            Ok(listener) => break listener,
            Err(_) => std::thread::yield_now(),
        }
    };
    let id = hosts[0].connect(callee, SERVICE);
    let before = hosts[0].counter("tcp_bytes_sent");
    run_until(&mut hosts, |hosts| {
        hosts[0].counter("tcp_bytes_sent") > before
    });
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(&answer).unwrap();
    let closed = next(&mut hosts, 0);
    assert!(matches!(closed, Seen::Closed(ended, CloseReason::Violation(_)) if ended == id));
    assert_eq!(
        hosts[0].counter("tcp_bytes_sent") - before,
        CALL_BYTES as u64
    );
}

#[test]
fn a_call_cannot_be_passed_on_from_another_address_or_to_one() {
    let [caller, callee, other, absent] = addresses();
    let hosts = &mut [
        start(caller, &[1]),
        Host::keyed(callee, HIDDEN_PORT, ALL, &[1]),
    ];
    for (dialled, source) in [(callee, other), (absent, caller)] {
        let relay = Relay::new((dialled, PORT), source, (callee, HIDDEN_PORT));
        relay.pass(None);
        let id = hosts[0].connect(dialled, SERVICE);
        assert_eq!(
            next(hosts, 0),
            Seen::Closed(id, CloseReason::Key(KeyFault::OtherHost))
        );
    }
    assert_eq!(hosts[1].counter("tcp_wrong_nodes"), 2);
    assert_eq!(hosts[1].seen, []);
}

#[test]
fn hosts_without_a_common_key_are_told_why_and_hear_nothing() {
    for (callers, callees, fault, counter) in [
        (
            &[1, 2][..],
            &[3, 4][..],
            KeyFault::Unknown,
            "tcp_unknown_keys",
        ),
        (&[], &[1], KeyFault::Required, "tcp_missing_keys"),
        (&[1], &[], KeyFault::Absent, "tcp_missing_keys"),
    ] {
        let hosts = &mut pair(callers, callees);
        let callee = hosts[1].ip;
        let id = hosts[0].connect(callee, SERVICE);
        assert_eq!(next(hosts, 0), Seen::Closed(id, CloseReason::Key(fault)));
        hosts[0]
            .hca
            .look_up(now(), callee, SERVICE, &[1; _])
            .unwrap();
        run_until(hosts, |hosts| {
            hosts.iter().all(|host| host.counter(counter) >= 2)
        });
        assert!(hosts.iter().all(|host| host.seen.is_empty()));
    }
}

#[track_caller]
fn open_with(hosts: &mut [Host], number: u8) -> [ChannelId; 2] {
    let ends = open(hosts, 0, 1);
    for (host, id) in hosts.iter().zip(ends) {
        assert_eq!(
            host.hca.channel_stats(id).unwrap().key,
            Some(key(number).id())
        );
    }
    ends
}

#[test]
fn a_channel_has_the_callers_first_key_that_both_have_and_closes_when_that_is_removed() {
    let hosts = &mut pair(&[2, 1], &[1]);
    let old = open_with(hosts, 1);
    hosts[1].hca.rotate(&[1, 2]);
    let new = open_with(hosts, 2);
    assert_carries(hosts, 1, old);

    hosts[0]
        .channel(old[0])
        .unsent
        .push_back(b"too late".into());
    hosts[1].hca.rotate(&[2]);
    assert_eq!(
        next(hosts, 1),
        Seen::Closed(old[1], CloseReason::Key(KeyFault::Removed))
    );
    assert!(matches!(next(hosts, 0), Seen::Closed(id, _) if id == old[0]));
    assert!(hosts[1].received(old[1]).is_empty());
    assert_eq!(hosts[1].counter("tcp_channels_revoked"), 1);
    assert_carries(hosts, 1, new);
}

#[test]
fn a_key_that_is_removed_during_a_handshake_opens_nothing() {
    for side in [0, 1] {
        let hosts = &mut pair(&[1], &[1]);
        let id = hosts[0].connect(hosts[1].ip, SERVICE);
        run_until(&mut hosts[..1], |hosts| {
            hosts[0].counter("tcp_bytes_sent") > 0
        });
        run_until(&mut hosts[1..], |hosts| {
            hosts[0].counter("tcp_bytes_sent") > 0
        });
        hosts[side].hca.rotate(&[2]);
        let reason = [CloseReason::Key(KeyFault::Removed), CloseReason::NoAnswer][side];
        assert_eq!(next(hosts, 0), Seen::Closed(id, reason));
        run_until(hosts, |hosts| hosts[1].counter("tcp_connections") == 0);
        assert_eq!(hosts[1].seen, []);
    }
}

#[test]
fn an_old_channel_replaces_its_key_and_carries_on() {
    let hosts = &mut pair(&[1], &[1]);
    let [near, far] = open(hosts, 0, 1);
    for minutes in [1, 3, 6] {
        let mut unsent = 1;
        let later = now() + Duration::from_secs(60 * minutes);
        (hosts[0].hca).send(later, near, &mut |_| std::mem::take(&mut unsent));
    }
    run_until(hosts, |hosts| hosts[1].received(far).len() == 3);
    assert_eq!(hosts[0].counter("tcp_rekeys"), 2);
}

#[test]
fn strangers_displace_only_each_other() {
    allow_many_descriptors();
    let hosts = &mut pair(&[1], &[1]);
    // Time stands still, so that nobody can time out.
    let frozen = now();
    let near = hosts[0].connect(hosts[1].ip, SERVICE);
    run_until(&mut hosts[..1], |hosts| {
        hosts[0].counter("tcp_bytes_sent") > 0
    });
    run_until(&mut hosts[1..], |hosts| {
        hosts[0].counter("tcp_bytes_sent") > 0
    });
    let mut strangers: Vec<TcpStream> = Vec::new();
    while hosts[1].counter("tcp_half_open_displaced") < 10 {
        assert!(strangers.len() < 2000);
        strangers.push(dial(hosts[0].ip, (hosts[1].ip, PORT)));
        hosts[1].hca.poll(frozen);
        assert!(hosts[1].hca.next_event(frozen).is_none());
    }
    assert_eq!(hosts[1].counter("tcp_half_open"), 1024 + 1);
    assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0);
    hosts[0].hca.disconnect(now(), near);
    let ends = open(hosts, 0, 1);
    assert_carries(hosts, 1, ends);
}
