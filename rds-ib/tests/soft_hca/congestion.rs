//! How fast a channel sends, and what it leaves for others.

use std::time::Duration;

use rds_ib::{ChannelId, Hca};

use crate::host::FULL;
use crate::network::{A, B, Bottleneck, Network, address, ms};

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
