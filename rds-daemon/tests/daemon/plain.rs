//! Plain frames on the Unix socket.

use std::io::{ErrorKind, Write};
use std::net::{Shutdown, SocketAddr};
use std::thread;

use rds_sock::MAX_DATAGRAM_BYTES;

use crate::support::plain::*;
use crate::support::{Host, assert_reaches, flush, payload, recv, send, wait_until};

const PORT: u16 = 4000;
const SEND_BUFFER: u8 = 1;
const RECEIVE_BUFFER: u8 = 2;
const LINGER: u8 = 3;

#[test]
fn datagrams_of_0_bytes_to_1_mib_pass_both_ways() {
    let (near, far) = (Host::up(), Host::up());
    let (plain, other) = (PlainClient::bind(&near, PORT), far.bind(0));
    for len in [0, 1, 65_536, MAX_DATAGRAM_BYTES, 0, 7] {
        let data = payload(len as u64, len);
        plain.send(other.local_addr(), &data);
        assert!(recv(&other) == data);
        send(&other, &data, near.at(PORT));
        let id = other.id().to_bits().to_be_bytes();
        let expected = [&address(other.local_addr())[..], &id, &[0; 16], &data].concat();
        assert!(plain.expect(0, DATAGRAM) == expected);
    }
    assert_eq!(plain.ask(FLUSH, &[], FLUSHED), [0; 8]);
}

#[test]
fn frames_may_be_cut_anywhere_and_sent_ahead_of_the_bind() {
    let host = Host::up();
    let (plain, other) = (PlainClient::connect(&host), host.bind(0));
    let sending = frame(0, SEND, &datagram(other.local_addr(), b"cut"));
    for byte in [frame(0, BIND, &[0, 0]), sending.clone()].concat() {
        plain.write(&[byte]);
        // A round trip, so that the daemon reads each byte alone.
        host.info();
    }
    plain.write(&sending.repeat(3000));
    (0..3001).for_each(|_| assert_eq!(recv(&other), b"cut"));
}

#[test]
fn reports_name_the_accepted_numbers_and_precede_the_flush() {
    let (near, far) = (Host::up(), Host::up());
    let plain = PlainClient::bind(&near, PORT);
    plain.ask(SEND, &datagram(near.at(0), b""), ACCEPTED);
    assert_eq!(plain.recv(), b"");

    plain.write(
        &[
            frame(1, SEND, &datagram(far.at(9), b"x")),
            frame(2, FLUSH, &[]),
        ]
        .concat(),
    );
    let accepted = plain.expect(1, ACCEPTED);
    let report = plain.expect(0, REPORT);
    let fields = [
        &accepted[..18],
        &[1, 1],
        &accepted[18..],
        &1u64.to_be_bytes(),
        &[0; 16],
    ];
    assert_eq!(report[..52], fields.concat());
    assert!(String::from_utf8_lossy(&report[52..]).contains("no socket is bound"));
    assert_eq!(number(&plain.expect(2, FLUSHED)), 1);
    assert_eq!(number(&plain.ask(FLUSH, &[], FLUSHED)), 0);
}

#[test]
fn a_dead_host_is_escaped_by_deadline_by_not_waiting_and_by_cancel() {
    let (host, dead) = (Host::up(), Host::down());
    let plain = PlainClient::bind(&host, PORT);
    let mut fields = datagram(dead.at(9), &[0; 4096]);
    fields[23] = 5;
    plain.write(&frame(0, SEND, &fields));
    assert_eq!(plain.expect(0, REPORT)[18], 3, "expired");

    plain.set(SEND_BUFFER, 4096);
    (fields[19], fields[23]) = (1, 0);
    plain.ask(SEND, &fields, ACCEPTED);
    assert_eq!(plain.ask(SEND, &fields, ERROR)[0], WOULD_WAIT);
    (1..=16).for_each(|tag| plain.write(&frame(tag, FLUSH, &[])));
    assert_eq!(plain.ask(FLUSH, &[], ERROR)[0], LIMIT);
    plain.ask(CANCEL, &address(dead.at(9)), DONE);
    assert_eq!(plain.expect(0, REPORT)[18], 2, "cancelled");
    assert_eq!(number(&plain.expect(1, FLUSHED)), 3);
    (2..=16).for_each(|tag| assert_eq!(number(&plain.expect(tag, FLUSHED)), 0));
}

#[test]
fn a_client_that_does_not_read_holds_back_its_sender_and_loses_nothing() {
    const COUNT: u64 = 400;
    let host = Host::up();
    let (writer, reader) = (PlainClient::bind(&host, 9), PlainClient::bind(&host, PORT));
    writer.set(SEND_BUFFER, 4096);
    reader.set(RECEIVE_BUFFER, 4096);
    let to = host.at(PORT);
    thread::scope(|scope| {
        let writing = scope.spawn(|| (0..COUNT).for_each(|n| writer.send(to, &payload(n, 20_000))));
        wait_until(|| {
            let [from, to] = [9, PORT].map(|port| host.socket_info(port).unwrap());
            to.congested && from.send_queue_bytes > 0
        });
        // Its unread datagrams do not stop its own, or anybody else's.
        let other = host.bind(0);
        reader.send(other.local_addr(), b"still sending");
        assert_eq!(recv(&other), b"still sending");
        assert_reaches(&host.bind(0), &other);
        assert!(host.socket_info(9).unwrap().datagrams_sent < COUNT / 4);
        assert!(!writing.is_finished());
        (0..COUNT).for_each(|n| assert!(reader.recv() == payload(n, 20_000)));
    });
}

#[test]
fn what_was_written_before_a_close_is_delivered_though_it_had_to_wait() {
    let (near, mut far) = (Host::up(), Host::up());
    let (plain, other) = (PlainClient::bind(&near, PORT), far.bind(0));
    plain.set(SEND_BUFFER, 4096);
    far.restart_around(|_| {
        (0..20).for_each(|n| plain.send(other.local_addr(), &payload(n, 4096)));
        plain.write(&frame(1, FLUSH, &[]));
        drop(plain);
        wait_until(|| near.try_bind(PORT).is_ok());
    });
    (0..20).for_each(|n| assert!(recv(&other) == payload(n, 4096)));
}

#[test]
fn requests_of_a_closed_client_that_find_no_room_are_dropped_with_a_warning() {
    let (host, dead) = (Host::up(), Host::down());
    let plain = PlainClient::bind(&host, PORT);
    plain.set(LINGER, 0);
    // One more destination than a socket may have.
    let frames = (2..4099).flat_map(|port| frame(0, SEND, &datagram(dead.at(port), b"")));
    plain.write(&frames.collect::<Vec<_>>());
    drop(plain);
    wait_until(|| host.try_bind(PORT).is_ok());
    wait_until(|| host.log().contains("found no room within its linger time"));
}

#[test]
fn a_half_closed_client_gets_its_flush_and_then_the_port_is_free() {
    let (near, mut far) = (Host::up(), Host::up());
    let (plain, other) = (PlainClient::bind(&near, PORT), far.bind(0));
    far.restart_around(|_| {
        plain.send(other.local_addr(), b"last");
        plain.write(&frame(7, FLUSH, &[]));
        plain.0.shutdown(Shutdown::Write).unwrap();
        wait_until(|| near.socket_info(PORT).unwrap().send_queue_bytes > 0);
    });
    assert_eq!(recv(&other), b"last");
    assert_eq!(number(&plain.expect(7, FLUSHED)), 0);
    assert_eq!(plain.last_words(), (0, 3, String::new()));
    near.bind(PORT);
}

#[test]
fn a_bad_request_is_refused_and_the_connection_goes_on() {
    let host = Host::up();
    let plain = PlainClient::bind(&host, PORT);
    let mut flagged = datagram(host.at(PORT), b"");
    flagged[18] = 0x80;
    let nowhere = SocketAddr::from(([0, 0, 0, 0], 9));
    for (kind, fields, code) in [
        (63, vec![], UNSUPPORTED),
        (BIND, vec![0, 9], INVALID),
        (FLUSH, vec![0], INVALID),
        (CANCEL, vec![0; 17], INVALID),
        (SEND, flagged, UNSUPPORTED),
        (SEND, vec![0; 3], INVALID),
        (SEND, datagram(nowhere, b""), INVALID),
        (
            SEND,
            datagram(host.at(PORT), &vec![0; MAX_DATAGRAM_BYTES + 1]),
            TOO_LARGE,
        ),
        (SET, vec![SEND_BUFFER, 0, 0, 0, 0, 0, 0, 0, 1], INVALID),
        (SET, vec![9; 9], UNSUPPORTED),
        (WATCH, [&[2][..], &[0; 16]].concat(), INVALID),
        (HOLD, b"service/\x1b".to_vec(), INVALID),
        (FIND, vec![0xff], INVALID),
    ] {
        plain.write(&frame(0, kind, &fields));
        let error = plain.expect(0, ERROR);
        assert_eq!(error[0], code, "kind {kind}");
        assert!(error.len() > 10 && !error[1..].iter().any(u8::is_ascii_control));
    }
    assert_eq!(number(&plain.ask(FLUSH, &[], FLUSHED)), 4);
}

#[test]
fn a_broken_stream_is_ended_with_the_reason_after_what_came_before() {
    let host = Host::up();
    let other = host.bind(0);
    for (rubbish, code, reason) in [
        (&b"GET / HTTP/1.1"[..], INVALID, "starts with 0x47"),
        (b"P\x02\0\0\0\x01\0\0\0\0\x03", UNSUPPORTED, "version 1"),
        (
            b"P\x01\xff\xff\xff\xff\0\0\0\0",
            TOO_LARGE,
            "over the limit",
        ),
        (
            b"P\x01\0\0\0\x09\0\0\0\0\x02",
            INVALID,
            "11 bytes into a frame",
        ),
    ] {
        let plain = PlainClient::bind(&host, PORT);
        let good = frame(0, SEND, &datagram(other.local_addr(), b"before"));
        plain.write(&[&good, rubbish].concat());
        plain.0.shutdown(Shutdown::Write).unwrap();
        let (its_code, taken, text) = plain.last_words();
        assert_eq!((its_code, taken), (code, 2));
        assert!(text.contains(reason), "{text}");
        assert_eq!(recv(&other), b"before");
    }
}

#[test]
fn a_connection_that_does_not_begin_with_a_good_bind_is_ended() {
    let host = Host::up();
    let _holder = host.bind(PORT);
    for (first, code, reason) in [
        (frame(0, BIND, &PORT.to_be_bytes()), IN_USE, "held by pid"),
        (frame(0, BIND, &[0, 1]), INVALID, "reserved"),
        (frame(0, FLUSH, &[]), INVALID, "must be Bind"),
        (frame(0, SEND, &[0; 4096]), TOO_LARGE, "limit of 4096"),
    ] {
        let plain = PlainClient::connect(&host);
        plain.write(&first);
        let (its_code, taken, text) = plain.last_words();
        assert_eq!((its_code, taken), (code, 0));
        assert!(text.contains(reason), "{text}");
    }
}

#[test]
fn random_requests_harm_nobody_else() {
    let host = Host::up();
    let plain = PlainClient::bind(&host, PORT);
    let mut random = fastrand::Rng::with_seed(1);
    thread::scope(|scope| {
        let reading = scope.spawn(|| plain.last_words());
        for _ in 0..5000 {
            // No address made of these is one that an IPv4 daemon would send to.
            let fields: Vec<_> = (0..random.usize(..40)).map(|_| random.u8(..4)).collect();
            plain.write(&frame(random.u32(..2), random.u8(..12), &fields));
        }
        plain.0.shutdown(Shutdown::Write).unwrap();
        assert_eq!(reading.join().unwrap(), (0, 5001, String::new()));
    });
    assert_reaches(&host.bind(PORT), &host.bind(0));
}

#[test]
fn a_client_that_never_reads_is_not_stopped_by_reports_that_merge() {
    let host = Host::up();
    let (plain, other) = (PlainClient::bind(&host, PORT), host.bind(0));
    send(&other, &[0; MAX_DATAGRAM_BYTES], host.at(PORT));
    flush(&other);
    plain.write(&frame(0, SEND, &datagram(host.at(9), b"")).repeat(50_000));
    plain.send(other.local_addr(), b"through");
    assert_eq!(recv(&other), b"through");

    plain.write(&frame(1, FLUSH, &[]));
    let (mut reported, mut flushed) = (0, None);
    while flushed.is_none() {
        match plain.read().unwrap() {
            (_, REPORT, fields) => reported += number(&fields[28..]),
            (_, FLUSHED, fields) => flushed = Some(number(&fields)),
            _ => {}
        }
    }
    assert_eq!((reported, flushed), (50_000, Some(50_000)));
}

#[test]
fn a_client_that_never_reads_its_answers_is_freed_from_its_write_and_told_why() {
    let host = Host::up();
    let plain = PlainClient::bind(&host, PORT);
    let requests = frame(1, FIND, b"").repeat(200_000);
    let error = (&plain.0).write_all(&requests).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BrokenPipe);
    wait_until(|| host.try_bind(PORT).is_ok());
    let (code, taken, _) = plain.last_words();
    assert_eq!(code, NOT_READING);
    assert!(taken < 20_000, "{taken}");
}

#[test]
fn a_restart_ends_the_connection_and_frees_the_port_but_keeps_what_was_stored() {
    let (mut near, mut far) = (Host::killable(), Host::up());
    let (plain, other) = (PlainClient::bind(&near, PORT), far.bind(0));
    far.restart_around(|_| {
        plain.send(other.local_addr(), b"stored");
        wait_until(|| near.socket_info(PORT).unwrap().send_queue_bytes > 0);
        near.restart();
    });
    assert_eq!(plain.read(), None);
    PlainClient::bind(&near, PORT).send(other.local_addr(), b"next");
    assert_eq!([recv(&other), recv(&other)], [&b"stored"[..], b"next"]);
}

#[test]
fn a_watch_tells_of_a_closed_socket() {
    let host = Host::up();
    let (plain, unwatched, watched) = (PlainClient::bind(&host, PORT), host.bind(0), host.bind(0));
    let [first, second] = [&unwatched, &watched].map(|socket| {
        let id = socket.id().to_bits().to_be_bytes();
        [&[3][..], &address(socket.local_addr()), &id].concat()
    });
    plain.write(
        &[(WATCH, &first), (UNWATCH, &first), (WATCH, &second)]
            .map(|(kind, subject)| frame(0, kind, subject))
            .concat(),
    );
    plain.send(watched.local_addr(), b"watching");
    recv(&watched);
    drop((unwatched, watched));
    let closed = std::iter::repeat_with(|| plain.expect(0, EVENT)).find(|event| event[0] == 4);
    assert_eq!(closed.unwrap()[1..], second[1..]);
}

#[test]
fn services_are_held_found_and_released() {
    let [near, far] = Host::cluster();
    let (plain, other) = (PlainClient::bind(&near, PORT), far.service("theirs"));
    plain.ask(HOLD, b"service/ours", DONE);
    send(&other, b"by name", format!("service/ours@{}", near.ip()));
    assert_eq!(plain.recv(), b"by name");

    let id = other.id().to_bits().to_be_bytes();
    for name in [
        "service/theirs".into(),
        format!("service/theirs@{}", far.ip()),
    ] {
        let found = plain.ask(FIND, name.as_bytes(), FOUND);
        assert_eq!(found, [&address(other.local_addr())[..], &id].concat());
    }
    assert_eq!(plain.ask(HOLD, b"service/theirs", ERROR)[0], IN_USE);
    plain.ask(RELEASE, b"service/ours", DONE);
    let ours = format!("service/ours@{}", near.ip());
    assert_eq!(plain.ask(FIND, ours.as_bytes(), ERROR)[0], NOT_FOUND);

    let mut pinned = datagram(other.local_addr(), b"pinned");
    pinned[24..32].copy_from_slice(&id);
    plain.write(&frame(0, SEND, &pinned));
    assert_eq!(recv(&other), b"pinned");
    pinned[31] ^= 1;
    plain.write(&frame(0, SEND, &pinned));
    assert_eq!(plain.expect(0, REPORT)[18..20], [1, 2]);
}

#[test]
fn groups_are_joined_and_sent_to() {
    let [near, far] = Host::cluster();
    let (plain, other) = (PlainClient::bind(&near, PORT), far.member("all"));
    plain.ask(HOLD, b"group/all", DONE);
    let group = plain.ask(FIND, b"group/all", FOUND);
    plain.write(&frame(
        0,
        SEND,
        &[&group[..18], &[0; 14], b"to all"].concat(),
    ));
    assert_eq!(recv(&other), b"to all");
    assert_eq!(
        plain.expect(0, DATAGRAM)[26..],
        [&group[..16], b"to all"].concat()
    );
}
