//! What daemons must be able to do over any transport that a rule names.

use std::thread;

use rds_sock::{Event, MAX_DATAGRAM_BYTES};

use crate::support::*;

pub fn with_rules(rules: &[&str]) -> Host {
    let mut host = Host::down();
    host.config.peers = rules.iter().map(|rule| rule.parse().unwrap()).collect();
    host
}

/// With this rule a daemon has no socket of the `udp` transport at all.
pub fn for_all(transport: &str) -> String {
    format!("0.0.0.0/0={transport}")
}

pub fn started<const N: usize>(transport: &str) -> [Host; N] {
    let mut hosts = [(); N].map(|()| with_rules(&[&for_all(transport)]));
    hosts.iter_mut().for_each(Host::start);
    hosts
}

pub fn exchange_every_size([here, there]: &[Host; 2]) {
    let (a, b) = (here.bind(7), there.bind(7));
    for len in [0, 1, 9_000, 16_383, 16_384, 70_000, MAX_DATAGRAM_BYTES] {
        for (from, to) in [(&a, &b), (&b, &a)] {
            let bytes = payload(len as u64, len);
            send(from, &bytes, to.local_addr());
            assert!(recv(to) == bytes, "{len}");
            flush(from);
        }
    }
    assert_eq!(here.counter("peer_protocol_errors"), 0);
}

pub fn stream_across_restarts(transport: &str) {
    const DATAGRAMS: u64 = 6_000;
    let mut hosts = started::<2>(transport);
    let (sender, receiver) = (hosts[0].bind(7), hosts[1].bind(7));
    let datagram = |number: u64| payload(number, (number * 37 % 20_000) as usize);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..DATAGRAMS {
                send(&sender, &datagram(number), receiver.local_addr());
            }
            flush(&sender);
        });
        for number in 0..DATAGRAMS {
            if number % 1000 == 500 {
                hosts[(number / 1000 % 2) as usize].restart();
            }
            assert!(recv(&receiver) == datagram(number), "{number}");
        }
    });
    assert_reaches(&sender, &receiver);
}

/// `counter` is one that the transport's traffic moves.
pub fn run_a_cluster_with_one_member_on(transport: &str, counter: &str) {
    let mut remote = with_rules(&[&for_all(transport)]);
    let rule = format!("{}={transport}", remote.ip());
    let (mut master, mut near) = (with_rules(&[&rule]), with_rules(&[&rule]));
    master.config.priority = 15;
    let seed = master.ip().to_string();
    for host in [&mut master, &mut near, &mut remote] {
        host.config.join = vec![seed.clone()];
        host.start();
    }
    wait_until(|| master.nodes_up().len() == 3);

    let (server, client) = (remote.service("ledger"), near.bind(0));
    send(&client, b"by name", "service/ledger");
    assert_eq!(recv(&server), b"by name");
    let members = [&master, &remote].map(|host| host.member("news"));
    send(&client, b"to all", "group/news");
    assert!(members.iter().all(|member| recv(member) == b"to all"));
    assert!(near.counter("packets_sent") > 0 && near.counter(counter) > 0);

    let watcher = near.bind(0);
    drop((server, members));
    wait_until(|| {
        let mut directory = near.directory();
        directory.services().unwrap().is_empty() && directory.groups().unwrap().is_empty()
    });
    watcher.watch_cluster(true).unwrap();
    let down = Event::NodeDown(remote.ip());
    remote.stop();
    wait_until(|| next_event(&watcher) == down);
}

pub fn look_up_a_name_without_a_cluster(transport: &str) {
    let [here, there] = started(transport);
    let (server, client) = (there.service("ledger"), here.bind(0));
    send(
        &client,
        b"hello",
        format!("service/ledger@{}", there.ip()).as_str(),
    );
    assert_eq!(recv(&server), b"hello");
    assert!(there.counter(&format!("{transport}_lookups_answered")) > 0);
}
