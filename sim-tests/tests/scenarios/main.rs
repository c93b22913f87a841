//! One scenario for each promise, on whole nodes in virtual time.
//!
//! Beyond what a test asserts, its cluster checks every datagram, report and event as it is seen, and
//! `finish` checks that each datagram had exactly one fate.

mod closing;
mod congestion;
mod delivery;
mod events;
mod fates;
mod groups;
mod linux;
mod masters;
mod paths;
mod quotas;
mod recovery;
mod scale;
mod services;

use std::time::Duration;

use rds_proto::cluster::{Group, Name};
use rds_proto::datagram::Fate;
use rds_sock::Event;
use sim_tests::{Bottleneck, Client, ClientId, Cluster, Message, Seen, Setup};

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const D: usize = 3;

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

/// Hosts that make one cluster, on one network.
fn joined(hosts: usize) -> Setup {
    Setup {
        hosts,
        joined: true,
        ..Setup::default()
    }
}

/// The same, with the promise that they stay in touch.
fn calm(hosts: usize) -> Setup {
    Setup {
        calm: true,
        ..joined(hosts)
    }
}

/// A cluster that has formed. Its last host is master, and each is next in line to the one after it.
fn formed(setup: Setup) -> Cluster {
    let mut cluster =
        Cluster::configured(setup, |host, config| config.subnet.priority = host as u8);
    await_master(&mut cluster, A, setup.hosts - 1);
    cluster.await_one_view();
    cluster
}

#[track_caller]
fn await_master(cluster: &mut Cluster, host: usize, master: usize) {
    let end = cluster.now() + ms(20_000);
    while cluster.master_of(host) != master {
        assert!(cluster.now() < end, "host {master} never becomes master");
        cluster.run_for(ms(100));
    }
}

/// Longer than any test.
const FOR_GOOD: Duration = Duration::from_secs(3600);

fn name() -> Name {
    "cache".parse().unwrap()
}

fn group() -> Group {
    name().into()
}

fn member(cluster: &mut Cluster, host: usize) -> ClientId {
    let member = cluster.bind(host, 0);
    cluster.join(member, group());
    member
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

/// `A` and `B` join through `C`, which is not up.
fn masterless(networks: usize) -> Cluster {
    let setup = Setup {
        networks,
        ..joined(3)
    };
    let mut cluster = Cluster::configured(setup, |_, config| drop(config.seeds.drain(..C)));
    cluster.kill(C, FOR_GOOD);
    cluster
}
