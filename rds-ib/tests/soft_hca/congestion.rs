//! How fast a channel sends, and what it leaves for others.

use std::time::Duration;

use rds_ib::{ChannelId, Ecn, Hca};

use crate::host::FULL;
use crate::network::{A, B, Bottleneck, Network, address, kind, ms};

const ENDLESS: u64 = 1 << 40;
/// 100 Mbit/s.
const RATE: f64 = 12.5e6;

fn behind_bottleneck(hosts: usize, delay: Duration, queue: Duration) -> Network {
    let mut net = Network::new(hosts, 5);
    net.delay = delay;
    net.faults.bottleneck = Some(Bottleneck {
        bytes_per_second: RATE,
        queue,
        marks_above: None,
    });
    net
}

/// Starts an endless stream to B, and returns B's end.
fn flood(net: &mut Network, from: usize) -> ChannelId {
    let (near, far) = net.connect(from, B);
    net.hosts[from].queue(near, ENDLESS, FULL);
    far
}

/// The part of the bottleneck that each stream gets over `span`.
fn shares(net: &mut Network, ends: &[ChannelId], span: Duration) -> Vec<f64> {
    let before: Vec<u64> = ends
        .iter()
        .map(|&end| net.stream(B, end).received)
        .collect();
    net.run_for(span);
    let packets = ends
        .iter()
        .zip(before)
        .map(|(&end, before)| net.stream(B, end).received - before);
    packets
        .map(|packets| packets as f64 * 1500.0 / span.as_secs_f64() / RATE)
        .collect()
}

#[test]
fn stream_fills_a_long_path_and_loses_little() {
    let mut net = behind_bottleneck(2, ms(20), ms(20));
    let end = flood(&mut net, A);
    net.run_for(ms(1_000));
    let overflows = net.overflows;
    let share = shares(&mut net, &[end], ms(5_000))[0];
    assert!(share > 0.9, "{share}");
    assert!(
        net.overflows - overflows < 200,
        "{}",
        net.overflows - overflows
    );
}

#[test]
fn random_loss_without_a_queue_costs_little_throughput() {
    let mut net = behind_bottleneck(2, ms(5), ms(10));
    let end = flood(&mut net, A);
    net.faults.loss = 0.01;
    net.run_for(ms(1_000));
    // A sender that backs off at every loss gets 0.15.
    let share = shares(&mut net, &[end], ms(4_000))[0];
    assert!(share > 0.5, "{share}");
}

#[test]
fn latecomer_gets_its_share_of_a_bottleneck() {
    let mut net = behind_bottleneck(3, ms(1), ms(10));
    let first = flood(&mut net, A);
    net.run_for(ms(1_000));
    let second = flood(&mut net, 2);
    net.run_for(ms(3_000));
    let shares = shares(&mut net, &[first, second], ms(4_000));
    assert!(
        shares.iter().all(|share| (0.3..0.7).contains(share)),
        "{shares:?}"
    );
}

#[test]
fn sixteen_senders_keep_a_shallow_bottleneck_full_and_none_starves() {
    let mut net = behind_bottleneck(18, ms(1), ms(15));
    let ends: Vec<_> = (2..18).map(|host| flood(&mut net, host)).collect();
    let shares = shares(&mut net, &ends, ms(3_000));
    assert!(shares.iter().sum::<f64>() > 0.9, "{shares:?}");
    assert!(shares.iter().all(|&share| share > 0.02), "{shares:?}");
}

#[test]
fn congestion_marks_slow_the_sender_before_anything_is_lost() {
    let mut net = behind_bottleneck(2, ms(2), ms(20));
    net.faults.bottleneck.as_mut().unwrap().marks_above = Some(ms(3));
    let end = flood(&mut net, A);
    let share = shares(&mut net, &[end], ms(3_000))[0];
    assert!(share > 0.9, "{share}");
    assert_eq!(net.overflows, 0);
}

#[test]
fn queue_inside_the_sending_host_is_kept_short() {
    let mut net = behind_bottleneck(2, Duration::from_micros(50), ms(50));
    net.bottleneck_is_in_a = true;
    let end = flood(&mut net, A);
    let share = shares(&mut net, &[end], ms(2_000))[0];
    let host = &net.hosts[A];
    let stats = host
        .hca
        .channel_stats(*host.streams.keys().next().unwrap())
        .unwrap();
    assert!(
        share > 0.95 && stats.round_trip < ms(8),
        "{share} {stats:?}"
    );
}

/// Runs beside a flow that, like Linux's TCP, keeps a fixed amount in the bottleneck's queue.
fn run_beside(net: &mut Network, neighbour_bytes: usize, millis: u64) {
    for _ in 0..2 * millis {
        while net.cross_traffic_bytes() < neighbour_bytes {
            net.cross_traffic(3_000);
        }
        net.run_for(ms(1) / 2);
    }
}

#[test]
fn slow_interface_is_shared_with_a_flow_that_queues_little_or_much_whoever_starts() {
    const SLOW: f64 = RATE / 5.0;
    for (neighbour_bytes, neighbour_first) in [(15_000, false), (90_000, false), (90_000, true)] {
        let mut net = behind_bottleneck(2, Duration::from_micros(50), ms(500));
        net.faults.bottleneck.as_mut().unwrap().bytes_per_second = SLOW;
        net.bottleneck_is_in_a = true;
        let (near, far) = net.connect(A, B);
        let incumbent_bytes = if neighbour_first { neighbour_bytes } else { 0 };
        run_beside(&mut net, incumbent_bytes, 10);
        net.hosts[A].queue(near, ENDLESS, FULL);
        run_beside(&mut net, incumbent_bytes, 200);
        run_beside(&mut net, neighbour_bytes, 2_000);

        let before = net.stream(B, far).received;
        run_beside(&mut net, neighbour_bytes, 1_000);
        let share = (net.stream(B, far).received - before) as f64 * 1500.0 / SLOW;
        assert!(
            (0.3..0.7).contains(&share),
            "{share} beside {neighbour_bytes}, first: {neighbour_first}"
        );
    }
}

#[test]
fn sender_behind_a_standing_queue_sends_in_batches() {
    let mut net = behind_bottleneck(2, Duration::from_micros(50), ms(20));
    flood(&mut net, A);
    net.run_for(ms(500));
    let sent =
        |net: &Network| ["packets_sent", "send_calls"].map(|name| net.hosts[A].counter(name));
    let before = sent(&net);
    net.run_for(ms(1_000));
    let after = sent(&net);
    let batch = (after[0] - before[0]) / (after[1] - before[1]);
    assert!((24..64).contains(&batch), "{batch}");
}

#[test]
fn only_sends_are_ecn_capable() {
    let mut net = Network::pair();
    let near = net.open(A, B);
    net.hosts[A].queue(near, 1, FULL);
    net.settle();
    for packet in &net.log {
        assert_eq!(packet.ecn == Ecn::Capable, kind(packet) == "SEND");
    }
    assert_eq!(net.trace(), "REQ> <COOKIE REQ> <REP RTU> SEND> <ACK");
}

#[test]
fn path_that_drops_ecn_capable_packets_is_used_without_ecn_and_tried_again_later() {
    let mut net = Network::pair();
    net.filter(|packet| packet.ecn == Ecn::NotCapable);
    let (a, b) = net.connect(A, B);
    net.hosts[A].queue(a, 1_000, FULL);
    let took = net.run_until(|net| net.stream(B, b).received == 1_000);
    assert!(took < ms(50), "{took:?}");
    assert_eq!(net.hosts[A].counter("ecn_pauses"), 1);
    assert_eq!(net.hosts[A].counter("mtu_reductions"), 0);

    net.filter(|_| true);
    net.run_for(ms(60_000));
    net.log.clear();
    net.hosts[A].queue(a, 1, FULL);
    net.settle();
    assert_eq!(net.log[0].ecn, Ecn::Capable);
}

#[test]
fn window_is_spread_over_a_long_round_trip() {
    let mut net = behind_bottleneck(2, ms(20), ms(20));
    let (a, b) = net.connect(A, B);
    net.hosts[A].queue(a, 2_000, FULL);
    net.run_until(|net| net.stream(B, b).received == 2_000);
    net.run_for(ms(100));
    assert!(net.hosts[A].hca.channel_stats(a).unwrap().window_bytes > 200 * 1500);
    net.hosts[A].queue(a, 200, FULL);
    net.run_for(ms(2));
    let burst = net.stream(A, a).written - 2_000;
    assert!((4..100).contains(&burst), "{burst}");
}

#[test]
fn sender_that_never_fills_its_window_does_not_grow_it() {
    let (mut net, a, _) = Network::connected();
    let window = |net: &Network| net.hosts[A].hca.channel_stats(a).unwrap().window_bytes;
    let initial = window(&net);
    for _ in 0..200 {
        net.hosts[A].queue(a, 1, FULL);
        net.run_for(ms(2));
    }
    assert_eq!(window(&net), initial);
}

#[test]
fn dead_peers_that_hold_the_pool_do_not_stop_a_live_one() {
    let mut net = Network::new(3, 2);
    net.delay = ms(5);
    let (live, end) = net.connect(A, B);
    for _ in 0..8 {
        let (channel, far) = net.connect(A, 2);
        net.hosts[A].queue(channel, 8_000, FULL);
        net.run_until(|net| net.stream(2, far).received == 8_000);
    }
    net.run_for(ms(50));
    net.filter(|packet| packet.to != address(2));
    let doomed: Vec<_> = net.hosts[A]
        .streams
        .keys()
        .copied()
        .filter(|&id| id != live)
        .collect();
    for channel in doomed {
        net.hosts[A].queue(channel, ENDLESS, FULL);
    }
    net.run_for(ms(100));
    assert!(net.hosts[A].counter("send_pool_waits") > 0);
    assert!(net.hosts[A].counter("send_pool_bytes") <= 32 << 20);

    net.hosts[A].queue(live, 5_000, FULL);
    assert!(net.run_until(|net| net.stream(B, end).received == 5_000) < ms(300));
}
