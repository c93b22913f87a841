//! A store whose checksums hold, but whose contents no daemon could have written, is refused.

use std::sync::mpsc;

use rds_daemon::internal::{Damage, StoreMemory};

use crate::image::{Image, LentImage};
use crate::machine::Machine;
use crate::{RECEIVER, SENDER, forgery};

const SOCKET: u8 = 2;
const FLOW: u8 = 3;
const SESSION: u8 = 4;
const PARTIAL: u8 = 5;
const WATCH: u8 = 6;
const FANOUT: u8 = 11;

/// Opens a sample after `spoil` has had it, and its checksums have been mended.
fn open(sample: &str, spoil: impl FnOnce(&mut LentImage)) -> Result<(), Damage> {
    let path = format!("tests/state_format/samples/v1-{sample}.hex");
    let image = Image::parse(&std::fs::read_to_string(path).unwrap());
    let mut file = LentImage(image, mpsc::channel().0);
    spoil(&mut file);
    forgery::mend(&mut file);
    let addr = if sample.ends_with("sender") {
        SENDER
    } else {
        RECEIVER
    };
    Machine::try_start(addr, Some(std::mem::take(&mut file.0)), 5, &[]).map(drop)
}

/// The bodies of the records of one kind.
fn records(file: &LentImage, kind: u8) -> Vec<std::ops::Range<usize>> {
    let mut records = forgery::records(file);
    records.retain(|body| file.bytes(body.clone())[0] == kind);
    records
}

fn add(bytes: &mut [u8], at: usize, amount: i8) {
    bytes[at] = bytes[at].wrapping_add_signed(amount);
}

#[test]
fn mending_alone_leaves_a_store_sound() {
    for sample in ["sender", "receiver", "group-sender", "kernel-sender"] {
        assert_eq!(open(sample, |_| {}), Ok(()), "{sample}");
    }
}

#[test]
fn record_with_an_impossible_number_is_refused() {
    const IMPOSSIBLE: &str = "a record has an impossible value";
    const SOCKET_MISFIT: &str = "a socket's flows do not add up";
    const FLOW_MISFIT: &str = "a flow's datagrams do not add up";
    for (field, sample, kind, at, amount, why) in [
        ("send ring's head", "sender", SOCKET, 52, 1, IMPOSSIBLE),
        ("receive ring's tail", "sender", SOCKET, 60, 4, IMPOSSIBLE),
        ("report ring's tail", "sender", SOCKET, 85, -1, IMPOSSIBLE),
        ("datagrams accepted", "sender", SOCKET, 117, -1, IMPOSSIBLE),
        ("bytes settled", "sender", SOCKET, 133, 1, SOCKET_MISFIT),
        ("bytes delivered", "receiver", SOCKET, 149, -1, IMPOSSIBLE),
        ("flow's id", "sender", FLOW, 1, -1, IMPOSSIBLE),
        ("next count", "sender", FLOW, 87, 1, IMPOSSIBLE),
        ("next position", "sender", FLOW, 86, 1, FLOW_MISFIT),
        ("rest of a datagram", "sender", FLOW, 98, 1, FLOW_MISFIT),
        ("offset received", "receiver", SESSION, 81, -1, IMPOSSIBLE),
        (
            "end of the refusals",
            "receiver",
            SESSION,
            104,
            1,
            IMPOSSIBLE,
        ),
        ("datagram's length", "receiver", PARTIAL, 24, 1, IMPOSSIBLE),
        (
            "bytes released",
            "group-sender",
            FANOUT,
            58,
            1,
            SOCKET_MISFIT,
        ),
        (
            "group's route",
            "group-sender",
            FANOUT,
            10,
            1,
            "a group's flow has no route",
        ),
    ] {
        let opened = open(sample, |file| {
            let body = records(file, kind).remove(0);
            add(file.bytes_mut(body), at, amount);
        });
        assert_eq!(opened, Err(Damage::Broken(why)), "{field}");
    }
}

#[test]
fn watch_whose_socket_is_closed_or_missing_is_refused() {
    const CLOSED: usize = 43;
    for (kind, at) in [(SOCKET, CLOSED), (WATCH, 1)] {
        let opened = open("receiver", |file| {
            for body in records(file, kind) {
                file.bytes_mut(body)[at] ^= 1;
            }
        });
        assert_eq!(opened, Err(Damage::Broken("a watch has no socket")));
    }
}

#[test]
fn two_records_about_one_thing_are_refused() {
    let opened = open("sender", |file| {
        let flows = records(file, FLOW);
        let id = file.bytes(flows[0].clone())[1..9].to_vec();
        file.bytes_mut(flows[1].clone())[1..9].copy_from_slice(&id);
    });
    assert_eq!(
        opened,
        Err(Damage::Broken("two records are about one thing"))
    );
}

/// The newest bytes of a queue have no checksum, so this needs no forger.
#[test]
fn logged_message_that_is_no_datagram_of_its_flow_is_refused() {
    let spoil_first_entry = |spoil: fn(&mut [u8])| {
        open("kernel-sender", |file| {
            let mut queues = forgery::queued_bytes(file).into_iter();
            let log = queues.find(|queue| queue.len().is_multiple_of(40)).unwrap();
            spoil(file.bytes_mut(log));
        })
    };
    let shorter = spoil_first_entry(|entry| add(entry, 35, -1));
    assert_eq!(
        shorter,
        Err(Damage::Broken("a flow's datagrams do not add up"))
    );
    let flowless = spoil_first_entry(|entry| entry[8..16].fill(0));
    assert_eq!(
        flowless,
        Err(Damage::Broken("a logged message does not fit its flow"))
    );
}
