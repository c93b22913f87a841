//! Stores that earlier versions wrote must still open. `samples/` has three pairs for each format
//! version: nodes stopped in mid-stream, which between them hold every kind of record and of queue.
//!
//! A kept sample is never changed. A new format version adds its own, by
//! `cargo test -p rds-daemon --test state_format -- --ignored`, and renames `new-*` after the version.

mod cluster;
mod damage;
#[allow(dead_code, reason = "the fuzzers use the rest")]
mod forgery;
mod image;
mod kernel;
mod machine;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rds_daemon::internal::Owner;
use rds_ib::Time;
use rds_proto::local::record::{Subject, Terms};
use rds_sock::shared::{HeapMemory, Input, Receiver, Sender, SharedMemory};
use rds_sock::{Event, Fate, Refusal, SocketId};

use self::image::Image;
use self::machine::{Machine, run_until};

const SENDER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 9);
const RECEIVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)), 7);
const UNBOUND: SocketAddr = SocketAddr::new(RECEIVER.ip(), 8);

const REFUSED_DATAGRAMS: u64 = 40;
const REFUSED_BYTES: usize = 8000;

/// Mostly zeros, which take no room in a sample.
fn large_payload() -> Vec<u8> {
    let mut payload = vec![0; 500_000];
    for (byte, mark) in payload.iter_mut().step_by(10_000).zip(1..) {
        *byte = mark;
    }
    payload
}

fn read_all(memory: &HeapMemory) -> (Vec<Vec<u8>>, Vec<Event>) {
    let (mut ring, mut datagrams, mut events) = (Receiver::default(), Vec::new(), Vec::new());
    while let Some(&input) = ring.peek(memory).unwrap() {
        match input {
            Input::Datagram(datagram) => {
                assert_eq!(datagram.from, SENDER);
                let mut payload = vec![0; datagram.len];
                memory.read(datagram.offset, &mut payload);
                datagrams.push(payload);
            }
            Input::Event(event) => events.push(event),
        }
        ring.consume(memory);
    }
    (datagrams, events)
}

/// Every datagram meets the fate that it was on its way to, and the watch still stands.
fn assert_resumes(sender: &str, receiver: &str) {
    let mut a = Machine::start(SENDER, Some(Image::parse(sender)), 5);
    let mut b = Machine::start(RECEIVER, Some(Image::parse(receiver)), 6);
    let id = a.node.socket_at(SENDER.port()).unwrap();
    let (senders_rings, receivers_rings) = (a.attach(), b.attach());
    run_until(&mut a, &mut b, |a, _| {
        a.info().sockets[0].send_queue_bytes == 0
    });

    let mut reports = Sender::default();
    let fates: Vec<_> = std::iter::from_fn(|| reports.take_report(&senders_rings, None))
        .map(|report| (report.destination(), report.fate(), report.count()))
        .collect();
    let mispinned = (RECEIVER, Fate::Refused(Refusal::OtherSocket), 1);
    let unwanted = (UNBOUND, Fate::Refused(Refusal::NoSocket), REFUSED_DATAGRAMS);
    assert_eq!(fates, [mispinned, unwanted]);

    a.node.hang_up(Time::ZERO, id);
    run_until(&mut a, &mut b, |a, _| a.info().sockets.is_empty());
    for _ in 0..100 {
        run_until(&mut a, &mut b, |_, _| true);
    }
    let (datagrams, events) = read_all(&receivers_rings);
    assert!(datagrams == [&b"delivered"[..], &large_payload(), b"pinned", b"last"]);
    assert_eq!(
        events.last(),
        Some(&Event::SocketClosed { addr: SENDER, id })
    );
}

#[test]
fn stores_of_format_version_1_open_and_their_datagrams_are_delivered() {
    assert_resumes(
        include_str!("samples/v1-sender.hex"),
        include_str!("samples/v1-receiver.hex"),
    );
}

/// Two nodes whose owners are away, so that what is for them stays in the stores.
fn loaded_nodes() -> (Machine, Machine) {
    let (mut a, mut b) = (
        Machine::start(SENDER, None, 1),
        Machine::start(RECEIVER, None, 2),
    );
    let (rings, watchers_rings) = (HeapMemory::default(), HeapMemory::default());
    let owner = Owner {
        pid: 4242,
        uid: 1000,
        token: 0x0123_4567_89ab_cdef,
    };
    let (id, addr) = a.node.bind(SENDER.port(), owner, rings.clone()).unwrap();
    let (pin, _) = (b.node.bind(RECEIVER.port(), owner, watchers_rings.clone())).unwrap();
    (Sender::default().watch(&watchers_rings, Subject::Socket { addr, id }, true)).unwrap();

    let mut sender = Sender::default();
    let mut send = |payload: &[u8], to, terms| {
        let permit = sender.reserve(&rings, to, payload.len(), terms).unwrap();
        rings.write(permit.offset, payload);
        sender.commit(&rings, permit);
        sender.publish(&rings);
    };
    let (deadline, stranger) = (3_600_000_000_000, SocketId::from_bits(1));
    send(b"delivered", RECEIVER, Terms::NONE);
    send(&large_payload(), RECEIVER, Terms::NONE);
    send(b"pinned", RECEIVER, Terms { deadline, pin });
    send(
        b"mispinned",
        RECEIVER,
        Terms {
            deadline,
            pin: stranger,
        },
    );
    send(b"last", RECEIVER, Terms::NONE);
    for _ in 0..REFUSED_DATAGRAMS {
        send(&[0; REFUSED_BYTES], UNBOUND, Terms::NONE);
    }
    while a.turn() | b.turn() {}
    (
        Machine::start(SENDER, Some(a.stop()), 3),
        Machine::start(RECEIVER, Some(b.stop()), 4),
    )
}

#[test]
#[ignore = "writes the samples of a new format version"]
fn write_samples() {
    let (mut a, mut b) = loaded_nodes();
    run_until(&mut a, &mut b, |a, b| {
        let (refused, reported) = (
            b.counter("datagrams_turned_away"),
            a.counter("datagrams_refused"),
        );
        let received: u64 = b
            .info()
            .sessions
            .iter()
            .map(|session| session.received_bytes)
            .sum();
        let half_received = received > refused * REFUSED_BYTES as u64 + 64_000;
        half_received && b.counter("datagrams_delivered") == 1 && (1..refused).contains(&reported)
    });
    let (sender, receiver) = (a.stop().to_string(), b.stop().to_string());
    assert_resumes(&sender, &receiver);
    write_sample("sender", &sender);
    write_sample("receiver", &receiver);
}

fn write_sample(name: &str, text: &str) {
    let path = format!("tests/state_format/samples/new-{name}.hex");
    std::fs::write(path, text).unwrap();
}
