//! One scenario for each promise, on whole nodes in virtual time.
//!
//! Beyond what a test asserts, its cluster checks every datagram, report and event as it is seen, and
//! `finish` checks that each datagram had exactly one fate.

mod closing;
mod congestion;
mod delivery;
mod events;
mod fates;
mod recovery;

use std::time::Duration;

use rds_proto::datagram::Fate;
use rds_sock::Event;
use sim_tests::{Bottleneck, Client, ClientId, Cluster, Message, Seen};

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

const SOURCE_PORT: u16 = 4000;
const PORT: u16 = 5000;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Three hosts, with a sender on `A` and a receiver on `B`.
fn pair() -> (Cluster, ClientId, ClientId) {
    let mut cluster = Cluster::new(3);
    let (sender, receiver) = (cluster.bind(A, SOURCE_PORT), cluster.bind(B, PORT));
    (cluster, sender, receiver)
}

/// The same with their session up, and nothing in their records.
fn connected_pair() -> (Cluster, ClientId, ClientId) {
    let (mut cluster, sender, receiver) = pair();
    let (caller, callee) = (cluster.bind(A, 9), cluster.bind(B, 9));
    cluster.send(caller, cluster[callee].addr, 8);
    cluster.run_for(ms(50));
    (cluster, sender, receiver)
}

/// Limits each host to receiving 10 MB a second.
fn slow_down(cluster: &mut Cluster) {
    cluster.network.conditions.bottleneck = Some(Bottleneck {
        bytes_per_second: 10_000_000,
        queue: ms(8),
        ecn: true,
    });
}

fn expiring(len: usize, time_to_live: Duration) -> Message {
    Message {
        time_to_live: Some(time_to_live),
        ..len.into()
    }
}

/// Each report's fate, and how many datagrams it covers.
fn fates(client: &Client) -> Vec<(Fate, u64)> {
    let reports = client.reports.iter();
    reports
        .map(|report| (report.fate(), report.count()))
        .collect()
}

fn events(client: &Client) -> Vec<Event> {
    let event = |seen: &Seen| match *seen {
        Seen::Event(event) => Some(event),
        Seen::Datagram { .. } => None,
    };
    client.seen.iter().filter_map(event).collect()
}

fn datagram(from: &Client, len: usize) -> Seen {
    let sender = from.id;
    Seen::Datagram { sender, len }
}

fn bytes_from(receiver: &Client, from: &Client) -> usize {
    let length = |seen: &Seen| match *seen {
        Seen::Datagram { sender, len } if sender == from.id => len,
        _ => 0,
    };
    receiver.seen.iter().map(length).sum()
}
