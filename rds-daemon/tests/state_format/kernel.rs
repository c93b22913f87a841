//! The samples of Linux's dialect: a sender with two numbered messages and no acknowledgement, and a
//! receiver that has had the first.

use std::net::SocketAddr;

use rds_daemon::internal::Owner;
use rds_proto::local::record::Terms;
use rds_sock::shared::{HeapMemory, Sender, SharedMemory};

use crate::image::Image;
use crate::machine::{Machine, run_until};
use crate::{RECEIVER, SENDER, read_all, write_sample};

/// Each takes the other for a kernel.
fn start(addr: SocketAddr, sample: Option<&str>, seed: u64) -> Machine {
    Machine::start_with(
        addr,
        sample.map(Image::parse),
        seed,
        &["0.0.0.0/0=linux-roce"],
    )
}

fn assert_resumes(sender: &str, receiver: &str) {
    let (mut a, mut b) = (
        start(SENDER, Some(sender), 5),
        start(RECEIVER, Some(receiver), 6),
    );
    let (_senders_rings, receivers_rings) = (a.attach(), b.attach());
    run_until(&mut a, &mut b, |a, _| {
        a.info().sockets[0].send_queue_bytes == 0
    });
    assert_eq!(read_all(&receivers_rings).0, [&b"received"[..], b"lost"]);
    assert_eq!(b.counter("linux_duplicates_dropped"), 1);
}

#[test]
fn stores_of_format_version_1_keep_their_sessions_with_kernels() {
    assert_resumes(
        include_str!("samples/v1-kernel-sender.hex"),
        include_str!("samples/v1-kernel-receiver.hex"),
    );
}

#[test]
#[ignore = "writes the samples of a new format version"]
fn write_samples() {
    let (mut a, mut b) = (start(SENDER, None, 1), start(RECEIVER, None, 2));
    let rings = HeapMemory::default();
    let owner = Owner {
        pid: 4242,
        uid: 1000,
        token: 1,
    };
    a.node.bind(SENDER.port(), owner, rings.clone()).unwrap();
    (b.node.bind(RECEIVER.port(), owner, HeapMemory::default())).unwrap();
    // With its owner away, what comes for it stays in the store.
    let mut b = start(RECEIVER, Some(&b.stop().to_string()), 3);

    let mut sender = Sender::default();
    let mut send = |a: &mut Machine, payload: &[u8], to| {
        let permit = sender
            .reserve(&rings, to, payload.len(), Terms::NONE)
            .unwrap();
        rings.write(permit.offset, payload);
        sender.commit(&rings, permit);
        sender.publish(&rings);
        a.wake_sockets();
    };
    send(
        &mut a,
        b"opens the session",
        SocketAddr::new(RECEIVER.ip(), 8),
    );
    run_until(&mut a, &mut b, |_, b| {
        b.counter("datagrams_turned_away") == 1
    });
    (0..100).for_each(|_| run_until(&mut a, &mut b, |_, _| true));
    send(&mut a, b"received", RECEIVER);
    a.talk_to(&mut b);
    b.turn();
    send(&mut a, b"lost", RECEIVER);
    a.turn();

    let (sender, receiver) = (a.stop().to_string(), b.stop().to_string());
    assert_resumes(&sender, &receiver);
    write_sample("kernel-sender", &sender);
    write_sample("kernel-receiver", &receiver);
}
