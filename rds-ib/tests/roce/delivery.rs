//! Two adapters on a bad network.

use std::time::Duration;

use rds_ib::{CloseReason, Hca, RDMA_MESSAGE_BYTES};

use crate::host::*;
use crate::network::*;

#[test]
fn messages_come_whole_once_and_in_order_whatever_befalls_the_packets() {
    let mut faults_met = [0; 5];
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mtu = [576, 1500, 9000][seed as usize % 3];
        let mut network = Network::new([IPV4, IPV6][seed as usize % 2], [mtu; 2], seed);
        let mut share = || [0.0, 0.02, 0.1][random.usize(..3)];
        network.faults = Faults {
            loss: share(),
            duplication: share(),
            reordering: share(),
            corruption: share(),
            queue: None,
        };
        println!("seed {seed}: {:?}", network.faults);
        let channels = [network.open(), network.open()];
        let mut expected = Vec::new();
        for (ends, from) in channels.into_iter().flat_map(|ends| [(ends, 0), (ends, 1)]) {
            let edges = [1, 255, 256, 257, 1024, 4096, 4097, RDMA_MESSAGE_BYTES];
            let lengths = edges
                .into_iter()
                .chain((0..60).map(|_| random.usize(1..6000)));
            let messages = Vec::from_iter(lengths.map(|length| noise(length as u64, length)));
            network.hosts[from].stream(ends[from]).unsent = messages.clone().into();
            expected.push((1 - from, ends[1 - from], messages));
        }
        network.run_until(|hosts| {
            let is_idle = |host: &Host| host.hca.next_deadline().is_none();
            hosts.iter().all(is_idle)
        });
        for host in &network.hosts {
            assert_eq!(host.seen, []);
            host.assert_holds_no_memory();
            let names = [
                "dropped_bad_crc",
                "dropped_duplicate",
                "kept_out_of_order",
                "ack_timeouts",
                "cm_retries",
            ];
            for (sum, name) in faults_met.iter_mut().zip(names) {
                *sum += host.counter(name);
            }
        }
        for (to, id, messages) in expected {
            assert!(network.hosts[to].stream(id).received == messages);
        }
    }
    assert!(faults_met.iter().all(|&count| count > 10), "{faults_met:?}");
}

/// The share of a gigabit link that one stream's payload gets, and the share of packets repeated.
fn stream_shares(faults: Faults) -> (f64, f64) {
    const MESSAGES: usize = 1_000;
    let mut network = Network::new(IPV4, [1500; 2], 1);
    let [near, far] = network.open();
    network.faults = faults;
    network.hosts[0].stream(near).unsent = vec![vec![1; RDMA_MESSAGE_BYTES]; MESSAGES].into();
    let start = network.now;
    network.run_until(|hosts| hosts[1].stream(far).received.len() == MESSAGES);
    let bits = (8 * MESSAGES * RDMA_MESSAGE_BYTES) as f64;
    let [repeated, sent] =
        ["retransmissions", "packets_sent"].map(|it| network.hosts[0].counter(it));
    let shares = (
        bits / (network.now - start).as_nanos() as f64,
        repeated as f64 / sent as f64,
    );
    println!("{faults:?}: {shares:.3?}");
    shares
}

#[test]
fn a_stream_fills_a_clean_link_and_repeats_nothing() {
    let (goodput, repeated) = stream_shares(Faults::default());
    assert!(goodput > 0.92 && repeated == 0.0);
}

#[test]
fn a_stream_backs_off_to_what_a_short_queue_holds() {
    let queue = Some(Duration::from_micros(200));
    let (goodput, repeated) = stream_shares(Faults {
        queue,
        ..Faults::default()
    });
    assert!(goodput > 0.7 && repeated < 0.15);
}

#[test]
fn a_stream_keeps_a_third_of_the_link_under_two_percent_loss() {
    let (goodput, repeated) = stream_shares(Faults {
        loss: 0.02,
        ..Faults::default()
    });
    assert!(goodput > 0.34 && repeated < 0.25);
}

#[test]
fn a_caller_comes_down_to_the_mtu_of_the_callees_route() {
    let mut network = Network::new(IPV4, [9000, 1500], 1);
    let ends = network.open();
    assert_eq!(network.hosts[0].counter("mtu_reductions"), 2);
    for (host, id) in network.hosts.iter().zip(ends) {
        assert_eq!(host.hca.channel_stats(id).unwrap().mtu, 1024);
    }
}

#[test]
fn a_channel_ends_when_its_interface_shrinks_and_the_next_one_fits() {
    let mut network = Network::new(IPV6, [9000; 2], 1);
    let [near, far] = network.open();
    network.hosts[0].hca.link_mut().set_mtu(1500);
    network.hosts[0]
        .stream(near)
        .unsent
        .push_back(vec![1; 5000]);
    network.run_until(|hosts| !hosts[1].seen.is_empty());
    let seen = network
        .hosts
        .each_mut()
        .map(|host| host.seen.pop_front().unwrap());
    let expected = [
        Seen::Closed(near, CloseReason::MtuShrank),
        Seen::Closed(far, CloseReason::Disconnected),
    ];
    assert_eq!(seen, expected);
    let [near, _] = network.open();
    assert_eq!(network.hosts[0].hca.channel_stats(near).unwrap().mtu, 1024);
}

#[test]
fn a_partition_is_outlasted_if_short_and_frees_everything_if_long() {
    let mut network = Network::new(IPV4, [1500; 2], 1);
    let [near, far] = network.open();
    network.hosts[0].stream(near).unsent = vec![vec![1; 5000]; 200].into();
    network.faults.loss = 1.0;
    network.run_until(|hosts| hosts[0].counter("ack_timeouts") == 14);
    network.faults.loss = 0.0;
    network.run_until(|hosts| hosts[1].stream(far).received.len() == 100);
    network.faults.loss = 1.0;
    network.run_until(|hosts| hosts.iter().all(|host| host.hca.next_deadline().is_none()));
    assert_eq!(
        network.hosts[0].seen,
        [Seen::Closed(near, CloseReason::RetriesExceeded)]
    );
    network.hosts.iter().for_each(Host::assert_holds_no_memory);
}
