//! Raw channels, with plain TCP sockets in the kernel's place.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::Duration;

use rds_ib::{ChannelId, CloseReason, Event, ServiceId};
use socket2::{Domain, SockRef, Socket, Type};

use crate::host::*;

const RAW: ServiceId = ServiceId::LINUX;

/// The node's own port is another, which raw channels must ignore.
fn start(ip: IpAddr) -> [Host; 1] {
    [Host::routing(ip, 16399, &["127.0.0.0/8=linux-tcp"])]
}

pub fn accepted(hosts: &mut [Host], from: IpAddr) -> (TcpStream, ChannelId) {
    let stream = dial(from, (hosts[0].ip, PORT));
    let id = next_request(hosts, 0);
    hosts[0].hca.accept(now(), id);
    assert_eq!(next(hosts, 0), Seen::Established(id));
    (stream, id)
}

pub fn reset(stream: TcpStream) {
    SockRef::from(&stream)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
}

/// A listener whose connections take in little until they are read.
fn narrow_listener(ip: IpAddr, backlog: i32) -> TcpListener {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    socket
        .bind(&std::net::SocketAddr::new(ip, PORT).into())
        .unwrap();
    socket.listen(backlog).unwrap();
    socket.into()
}

#[test]
fn nothing_is_read_before_accept_or_while_held() {
    let [peer, here] = addresses();
    let hosts = &mut start(here);
    let mut stream = dial(peer, (here, PORT));
    stream.write_all(b"one").unwrap();
    let Seen::Request(id, remote, service, data) = next(hosts, 0) else {
        panic!("no request");
    };
    assert_eq!((remote, service, data), (peer, RAW, [0; _]));
    run_for(hosts, MOMENT);
    assert_eq!(hosts[0].counter("tcp_bytes_received"), 0);
    hosts[0].hca.accept(now(), id);
    run_until(hosts, |hosts| hosts[0].received(id).concat() == b"one");

    hosts[0].hca.hold(id, true);
    stream.write_all(b"two").unwrap();
    run_for(hosts, MOMENT);
    assert_eq!(hosts[0].received(id).concat(), b"one");
    assert_eq!(hosts[0].hca.next_deadline(), None);
    hosts[0].hca.hold(id, false);
    run_until(hosts, |hosts| hosts[0].received(id).concat() == b"onetwo");
}

#[test]
fn a_rejection_is_no_reset_though_bytes_were_sent() {
    let [peer, here] = addresses();
    let hosts = &mut start(here);
    let mut stream = dial(peer, (here, PORT));
    stream.write_all(b"unread").unwrap();
    let id = next_request(hosts, 0);
    hosts[0].hca.reject(now(), id, &[1; _]);
    run_for(hosts, MOMENT);
    assert_eq!(stream.read(&mut [0; 8]).unwrap(), 0);
    run_until(hosts, |hosts| hosts[0].counter("tcp_connections") == 0);
    assert!(stream.take_error().unwrap().is_none() && hosts[0].seen.is_empty());
}

#[test]
fn all_that_was_received_comes_before_the_close_after_a_reset() {
    for (held, writes) in [(false, false), (true, false), (true, true)] {
        let [peer, here] = addresses();
        let hosts = &mut start(here);
        let (mut stream, id) = accepted(hosts, peer);
        hosts[0].hca.hold(id, held);
        let bytes = noise(1, 10_000);
        stream.write_all(&bytes).unwrap();
        reset(stream);
        if writes {
            hosts[0].channel(id).unsent.push_back(b"too late".into());
            hosts[0].send();
            hosts[0].hca.flush(now());
        }
        assert_eq!(
            next(hosts, 0),
            Seen::Closed(id, CloseReason::Io(ErrorKind::ConnectionReset))
        );
        assert!(hosts[0].received(id).concat() == bytes);
        assert_eq!(hosts[0].channel(id).acknowledged, 0);
    }
}

#[test]
fn a_lower_peers_new_connection_waits_for_its_old_one_to_drain() {
    let [lower, here, higher] = addresses();
    let hosts = &mut start(here);
    let (mut stream, old) = accepted(hosts, lower);
    hosts[0].hca.hold(old, true);
    stream.write_all(b"last words").unwrap();
    let _new = dial(lower, (here, PORT));
    assert_eq!(next(hosts, 0), Seen::Closed(old, CloseReason::Disconnected));
    assert_eq!(hosts[0].received(old).concat(), b"last words");
    let new = next_request(hosts, 0);
    hosts[0].hca.disconnect(now(), new);

    // A higher peer's connection is a knock, and replaces nothing.
    let (mut stream, kept) = accepted(hosts, higher);
    let _knock = dial(higher, (here, PORT));
    next_request(hosts, 0);
    stream.write_all(b"still here").unwrap();
    run_until(hosts, |hosts| {
        hosts[0].received(kept).concat() == b"still here"
    });
}

/// Or its TCP could acknowledge bytes between our last read and the close.
#[test]
fn a_replaced_connection_is_shut_before_its_last_read() {
    let [lower, here] = addresses();
    let hosts = &mut start(here);
    let (mut stream, old) = accepted(hosts, lower);
    let hca = &mut hosts[0].hca;
    hca.hold(old, true);
    stream.write_all(b"last words").unwrap();
    let _new = dial(lower, (here, PORT));
    hca.poll(now());
    let event = hca.next_event(now());
    assert!(matches!(event, Some(Event::Message(..))), "{event:?}");
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_call_made_on_the_old_connections_close_does_not_hold_up_the_new_one() {
    let [lower, here] = addresses();
    let hosts = &mut start(here);
    let _old = accepted(hosts, lower);
    let _new = dial(lower, (here, PORT));
    let (host, frozen) = (&mut hosts[0], now());
    while !matches!(host.hca.next_event(frozen), Some(Event::Closed(..))) {
        assert!(now() - frozen < PATIENCE);
        host.hca.poll(frozen);
    }
    host.connect(lower, RAW);
    assert!(matches!(
        host.hca.next_event(frozen),
        Some(Event::Request { .. })
    ));
}

#[test]
fn only_what_the_peers_tcp_has_taken_is_acknowledged() {
    let [here, peer] = addresses();
    let (hosts, listener) = (&mut start(here), narrow_listener(peer, 1));
    let id = hosts[0].connect(peer, RAW);
    assert_eq!(next(hosts, 0), Seen::Established(id));
    let (mut stream, from) = listener.accept().unwrap();
    assert_eq!(from.ip(), here);

    let bytes = noise(2, 1 << 20);
    hosts[0].channel(id).unsent = bytes.chunks(64 << 10).map(Vec::from).collect();
    run_until(hosts, |hosts| hosts[0].channels[&id].acknowledged > 0);
    run_for(hosts, MOMENT);
    let taken = stream.peek(&mut vec![0; bytes.len()]).unwrap();
    assert!(hosts[0].channel(id).acknowledged <= taken as u64 && taken < bytes.len() / 4);

    let reader = std::thread::spawn(move || {
        let mut read = vec![0; 1 << 20];
        stream.read_exact(&mut read).unwrap();
        (stream, read)
    });
    run_until(hosts, |hosts| {
        hosts[0].channels[&id].acknowledged == 1 << 20
    });
    let (_stream, read) = reader.join().unwrap();
    assert!(read == bytes);
    run_until(hosts, |hosts| hosts[0].hca.next_deadline().is_none());
}

#[test]
fn the_acknowledged_count_is_brought_up_to_date_before_the_close() {
    let [peer, here] = addresses();
    let hosts = &mut start(here);
    let (mut stream, id) = accepted(hosts, peer);
    hosts[0].channel(id).unsent.push_back(b"hello".into());
    hosts[0].send();
    // A flush dated ahead keeps the periodic check from running first.
    hosts[0].hca.flush(now() + PATIENCE);
    stream.read_exact(&mut [0; 5]).unwrap();
    stream
        .write_all(b"this carries the acknowledgement")
        .unwrap();
    reset(stream);
    assert!(matches!(next(hosts, 0), Seen::Closed(..)));
    assert_eq!(hosts[0].channel(id).acknowledged, 5);
}

#[test]
fn a_call_is_refused_or_goes_unanswered() {
    let [here, peer] = addresses();
    let hosts = &mut start(here);
    let id = hosts[0].connect(peer, RAW);
    assert_eq!(
        next(hosts, 0),
        Seen::Closed(id, CloseReason::Io(ErrorKind::ConnectionRefused))
    );

    // A listener whose queue is full ignores further calls.
    let _listener = narrow_listener(peer, 0);
    let _queued = dial(here, (peer, PORT));
    let id = hosts[0].connect(peer, RAW);
    assert_eq!(next(hosts, 0), Seen::Closed(id, CloseReason::NoAnswer));
}
