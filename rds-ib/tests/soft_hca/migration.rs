//! Channels between hosts on two networks, when one of them fails.

use std::time::Duration;

use rds_ib::{ChannelId, CloseReason, Hca, MemoryPacket, TransmitError};

use crate::host::FULL;
use crate::network::{A, B, Bottleneck, Network, address, address_on, kind, ms, network_of};

pub const PRIMARY: usize = 0;
pub const ALTERNATE: usize = 1;
const TARGET: Duration = ms(200);

/// Two hosts on both networks, and an armed channel from A to B.
pub fn armed() -> (Network, ChannelId, ChannelId) {
    arm(Network::on_networks(&[&[0, 1], &[0, 1]], 1))
}

pub fn arm(mut net: Network) -> (Network, ChannelId, ChannelId) {
    let (a, b) = net.connect(A, B);
    net.settle();
    net.log.clear();
    (net, a, b)
}

impl Network {
    pub fn darken(&mut self, network: usize) {
        self.filter(move |packet| network_of(packet.to.ip()) != network);
    }

    pub fn heal(&mut self) {
        self.filter(|_| true);
    }

    /// The networks of the peer's addresses that the channel uses, and has armed.
    pub fn in_use(&mut self, host: usize, channel: ChannelId) -> (usize, Option<usize>) {
        let peer = self.identity(A + B - host);
        let paths = self.hosts[host].hca.paths(peer, Some(channel));
        let active = paths.iter().find(|path| path.active).expect("it is open");
        let armed = paths.iter().find(|path| path.armed);
        let stats = self.hosts[host].hca.channel_stats(channel).unwrap();
        let ends = stats.path.map(|ends| (ends.local, ends.remote));
        assert_eq!(ends, Some((active.local, active.remote)));
        (
            network_of(active.remote),
            armed.map(|path| network_of(path.remote)),
        )
    }

    pub fn migrations(&self, host: usize, channel: ChannelId) -> u64 {
        let stats = self.hosts[host].hca.channel_stats(channel);
        stats.expect("it is open").migrations
    }

    /// Sends a message each millisecond for `span`. Returns the longest wait for one to arrive.
    pub fn trickle(&mut self, from: (usize, ChannelId), to: ChannelId, span: Duration) -> Duration {
        let received = |net: &Self| net.stream(A + B - from.0, to).received;
        let (mut longest, mut since, end) = (Duration::ZERO, self.now, self.now + span);
        while self.now < end {
            let before = received(self);
            self.hosts[from.0].queue(from.1, 1, FULL);
            self.run_for(ms(1));
            longest = longest.max(self.now - since);
            if received(self) > before {
                since = self.now;
            }
        }
        longest
    }

    /// Every message is checked as it arrives, so this shows that none is lost.
    #[track_caller]
    pub fn drain(&mut self, from: (usize, ChannelId), to: ChannelId) {
        self.hosts[from.0].queue(from.1, 1, FULL);
        self.run_for(ms(500));
        let written = self.stream(from.0, from.1).written;
        assert_eq!(self.stream(A + B - from.0, to).received, written);
    }
}

#[test]
fn twenty_failures_in_turn_each_pause_a_stream_briefly_whichever_side_sends() {
    for (delay, sender) in [(50, A), (50, B), (10_000, A), (10_000, B), (15_000, A)] {
        let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], 1);
        net.delay = Duration::from_micros(delay);
        let (mut net, a, b) = arm(net);
        let (from, to) = if sender == A {
            ((A, a), b)
        } else {
            ((B, b), a)
        };
        net.trickle(from, to, ms(100));
        let mut longest = Duration::ZERO;
        for round in 0..20 {
            let (dark, lit) = (round % 2, 1 - round % 2);
            net.darken(dark);
            longest = longest.max(net.trickle(from, to, ms(400)));
            assert_eq!([net.in_use(A, a), net.in_use(B, b)], [(lit, Some(dark)); 2]);
        }
        println!("longest pause at {delay} µs each way: {longest:?}");
        assert!(longest < TARGET);
        assert_eq!([net.migrations(A, a), net.migrations(B, b)], [20; 2]);
        net.drain(from, to);
    }
}

#[test]
fn trickle_that_never_fills_a_large_window_finds_the_failure_as_soon() {
    let (mut net, a, b) = armed();
    net.hosts[A].queue(a, 5_000, FULL);
    net.drain((A, a), b);
    net.darken(PRIMARY);
    assert!(net.trickle((A, a), b, ms(400)) < ms(60));
}

#[test]
fn path_that_fails_in_one_direction_is_left() {
    for deaf in [A, B] {
        let (mut net, a, b) = armed();
        net.filter(move |packet| packet.to != address(deaf));
        assert!(net.trickle((A, a), b, ms(400)) < TARGET);
        net.drain((A, a), b);
        net.run_for(ms(10_000));
        assert_eq!(net.in_use(B, b), (ALTERNATE, Some(PRIMARY)));
        assert_eq!(net.migrations(A, a), 1);
    }
}

#[test]
fn full_windows_both_ways_move_and_start_again_from_a_small_one() {
    let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], 1);
    net.delay = ms(5);
    let (mut net, a, b) = arm(net);
    net.hosts[A].queue(a, 12_000, FULL);
    net.hosts[B].queue(b, 12_000, FULL);
    net.run_until(|net| net.stream(B, b).received > 3_000);
    let window = |net: &Network| net.hosts[A].hca.channel_stats(a).unwrap().window_bytes;
    assert!(window(&net) > 1 << 20);
    net.darken(PRIMARY);
    net.delay = ms(1);
    net.run_until(|net| net.migrations(A, a) == 1);
    assert!(window(&net) < 20_000);
    let took = net.run_until(|net| net.stream(B, b).received + net.stream(A, a).received == 24_000);
    assert!(took < ms(100), "{took:?}");
    assert!(net.hosts[A].hca.channel_stats(a).unwrap().round_trip < ms(3));
}

#[test]
fn idle_channel_to_the_same_node_moves_with_the_busy_one() {
    let (net, a, b) = armed();
    let (mut net, idle_a, idle_b) = arm(net);
    net.darken(PRIMARY);
    net.trickle((B, b), a, TARGET);
    assert_eq!(
        [net.in_use(A, idle_a), net.in_use(B, idle_b)],
        [(ALTERNATE, Some(PRIMARY)); 2]
    );
}

#[test]
fn port_that_goes_down_is_left_at_once_and_returned_to_when_it_is_up() {
    for host in [A, B] {
        let (mut net, a, b) = armed();
        net.darken(PRIMARY);
        net.set_link(host, PRIMARY, false);
        assert!(net.trickle((A, a), b, ms(100)) <= ms(2));
        assert_eq!(net.hosts[host].counter("migrations_on_link_event"), 1);
        assert_eq!(net.in_use(A, a), (ALTERNATE, Some(PRIMARY)));
        net.heal();
        net.set_link(host, PRIMARY, true);
        assert!(net.trickle((A, a), b, ms(1_500)) <= ms(2));
        assert_eq!(net.in_use(B, b), (PRIMARY, Some(ALTERNATE)));
        net.drain((A, a), b);
    }
}

#[test]
fn send_error_starts_the_search_without_waiting_for_silence() {
    let (mut net, a, _) = armed();
    net.hosts[A].hca.link_mut().set_port_routes(PRIMARY, false);
    net.hosts[A].queue(a, 1, FULL);
    net.run_for(Duration::from_micros(100));
    assert_eq!(net.hosts[A].counter("path_searches"), 1);
    assert!(net.run_until(|net| net.migrations(A, a) == 1) < ms(45));
}

#[test]
fn port_whose_socket_stays_full_does_not_hold_up_the_other() {
    let (mut net, a, b) = armed();
    let link = net.hosts[A].hca.link_mut();
    link.set_port_send_error(PRIMARY, Some(TransmitError::Blocked));
    assert!(net.trickle((A, a), b, ms(2_000)) < TARGET);
    net.drain((A, a), b);
}

#[test]
fn channel_returns_once_the_primary_is_steady_and_then_sleeps() {
    let (mut net, a, b) = armed();
    net.darken(PRIMARY);
    net.trickle((A, a), b, ms(5_000));
    net.heal();
    net.trickle((A, a), b, ms(950));
    assert_eq!(net.in_use(A, a).0, ALTERNATE);
    assert!(net.trickle((A, a), b, ms(1_300)) <= ms(2));
    assert_eq!(
        [net.in_use(A, a), net.in_use(B, b)],
        [(PRIMARY, Some(ALTERNATE)); 2]
    );
    net.settle();
    net.drain((A, a), b);
}

#[test]
fn primary_that_flaps_must_be_steady_for_ever_longer() {
    let (mut net, a, b) = armed();
    for (round, seconds) in [1, 2, 4, 8, 16, 32, 32].into_iter().enumerate() {
        net.darken(PRIMARY);
        net.trickle((A, a), b, ms(100));
        net.heal();
        let took = net.run_until(|net| net.migrations(A, a) == 2 * (round as u64 + 1));
        assert!(
            (seconds * 1_000..seconds * 1_200).contains(&took.as_millis()),
            "{took:?}"
        );
        net.settle();
    }
    net.run_for(ms(61_000));
    net.darken(PRIMARY);
    net.trickle((A, a), b, ms(100));
    net.heal();
    assert!(net.run_until(|net| net.migrations(A, a) == 16) < ms(1_200));
}

#[test]
fn primary_that_is_never_steady_is_not_returned_to() {
    let (mut net, a, b) = armed();
    for _ in 0..10 {
        net.darken(PRIMARY);
        net.trickle((A, a), b, ms(300));
        net.heal();
        net.trickle((A, a), b, ms(700));
    }
    assert_eq!(net.migrations(A, a), 1);
}

#[test]
fn idle_channel_probes_a_failed_primary_twice_a_minute() {
    let (mut net, a, b) = armed();
    net.darken(PRIMARY);
    net.drain((A, a), b);
    net.run_for(ms(60_000));
    net.log.clear();
    let turns = net.turns;
    net.run_for(ms(600_000));
    assert_eq!(net.log.len(), 20);
    assert!(net.turns - turns < 30);
    net.heal();
    assert!(net.run_until(|net| net.migrations(A, a) == 2) < ms(32_000));
}

#[test]
fn channel_whose_peer_vanishes_before_it_is_armed_falls_silent_until_it_is_used() {
    let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], 1);
    net.filter(|packet| kind(packet) != "APR");
    let (a, b) = net.connect(A, B);
    net.run_for(ms(5));
    net.filter(|_| false);
    net.run_for(ms(120_000));
    net.log.clear();
    net.run_for(ms(600_000));
    assert_eq!(net.log.len(), 0);

    net.heal();
    net.drain((A, a), b);
    net.trickle((A, a), b, ms(2_000));
    assert_eq!(net.in_use(A, a), (PRIMARY, Some(ALTERNATE)));
}

#[test]
fn loss_on_the_primary_alone_moves_nothing() {
    for seed in 0..4 {
        let (mut net, a, b) = arm(Network::on_networks(&[&[0, 1], &[0, 1]], seed));
        let mut random = fastrand::Rng::with_seed(seed);
        net.filter(move |packet| network_of(packet.to.ip()) != PRIMARY || random.f64() > 0.2);
        // One message at a time, so that every loss is a silence.
        for count in 1..=3_000 {
            net.hosts[A].queue(a, 1, 100);
            net.run_until(|net| net.stream(B, b).received == count);
            net.settle();
        }
        assert!(net.hosts[A].counter("path_searches") > 0);
        assert_eq!(net.migrations(A, a), 0);
    }
}

#[test]
fn deep_queue_on_the_primary_moves_nothing() {
    let (mut net, a, b) = armed();
    net.faults.bottleneck = Some(Bottleneck {
        bytes_per_second: 1e6,
        queue: ms(300),
        marks_above: None,
    });
    net.hosts[A].queue(a, 5_000, FULL);
    net.run_until(|net| net.stream(B, b).received == 5_000);
    assert_eq!(net.migrations(A, a), 0);
}

#[test]
fn paused_peer_moves_nothing_even_if_it_answers_the_alternate_first() {
    for pause in [15, 60, 300, 2_000] {
        let (mut net, a, b) = armed();
        net.paused = Some(B);
        net.trickle((A, a), b, ms(pause));
        // It wakes, and is stopped again between its two sockets.
        net.hosts[B].turn(net.now);
        let sent = std::iter::from_fn(|| net.hosts[B].hca.link_mut().take_sent());
        let (early, late): (Vec<MemoryPacket>, _) =
            sent.partition(|packet| packet.to == address_on(A, ALTERNATE));
        assert!(!early.is_empty());
        early.into_iter().for_each(|packet| net.inject(packet));
        net.run_for(ms(100));
        late.into_iter().for_each(|packet| net.inject(packet));
        net.paused = None;
        net.drain((A, a), b);
        assert_eq!(net.migrations(A, a), 0);
    }
}

#[test]
fn channel_with_every_path_dark_ends_as_any_other_does() {
    let (mut net, a, _) = armed();
    net.filter(|_| false);
    net.hosts[A].queue(a, 1, FULL);
    net.settle();
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::RetriesExceeded));
}

#[test]
fn smaller_alternate_carries_small_messages_on_and_reopens_for_large_ones() {
    for narrow in [A, B] {
        for bytes in [100, FULL] {
            let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], 1);
            net.hosts[narrow]
                .hca
                .link_mut()
                .set_port_mtu(ALTERNATE, 1_000);
            let (mut net, mut a, mut b) = arm(net);
            net.darken(PRIMARY);
            net.hosts[A].queue(a, 1, bytes);
            net.run_for(ms(100));
            if bytes == FULL {
                assert_eq!(net.stream(A, a).closed, Some(CloseReason::MtuShrank));
                assert_eq!(net.stream(B, b).closed, Some(CloseReason::Disconnected));
                let start = net.now;
                (a, b) = net.connect(A, B);
                assert!(net.now - start < ms(1));
            }
            net.drain((A, a), b);
            assert_eq!(net.hosts[A].hca.channel_stats(a).unwrap().mtu, 1_000);
            net.heal();
            net.settle();
            assert_eq!(net.hosts[A].hca.channel_stats(a).unwrap().mtu, 1_500);
        }
    }
}

#[test]
fn channel_that_is_not_armed_closes_and_the_next_opens_on_the_path_that_works() {
    let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], 1);
    net.filter(|packet| kind(packet) != "LAP");
    let (a, b) = net.connect(A, B);
    net.run_for(ms(500));
    net.darken(PRIMARY);
    net.hosts[A].queue(a, 1, FULL);
    assert!(net.run_until(|net| net.stream(A, a).closed.is_some()) < ms(100));
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::PathFailed));
    let start = net.now;
    let (next, _) = net.connect(A, B);
    assert!(net.now - start < ms(1));
    assert_eq!(net.in_use(A, next).0, ALTERNATE);
    assert_eq!(net.stream(B, b).closed, Some(CloseReason::Disconnected));
}

#[test]
fn restart_of_the_peer_is_learned_along_the_alternate() {
    let (mut net, a, _) = armed();
    net.darken(PRIMARY);
    net.restart(B);
    net.hosts[A].queue(a, 1, FULL);
    assert!(net.run_until(|net| net.stream(A, a).closed.is_some()) < ms(30));
    let start = net.now;
    net.connect(A, B);
    assert!(net.now - start < ms(30));
}

#[test]
fn third_network_takes_over_and_the_channel_still_finds_its_way_home() {
    let (mut net, a, b) = arm(Network::on_networks(&[&[0, 1, 2], &[0, 1, 2]], 1));
    net.darken(0);
    net.trickle((A, a), b, TARGET);
    assert_eq!(net.in_use(A, a), (1, Some(2)));
    net.filter(|packet| network_of(packet.to.ip()) == 2);
    assert!(net.trickle((A, a), b, ms(400)) < TARGET);
    net.heal();
    net.settle();
    assert_eq!([net.in_use(A, a).0, net.in_use(B, b).0], [0, 0]);
    net.drain((A, a), b);
}

#[test]
fn streams_are_whole_through_random_failures_on_a_bad_network() {
    for seed in 0..30 {
        let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], seed);
        (net.faults.loss, net.faults.duplication, net.faults.jitter) = (0.03, 0.05, ms(2));
        let (mut net, a, b) = arm(net);
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..8 {
            // A bit for each direction of one network.
            let (network, deaf) = (random.usize(..2), random.u8(..4));
            net.filter(move |packet| {
                let is_deaf =
                    |host: usize| deaf >> host & 1 == 1 && packet.to == address_on(host, network);
                !is_deaf(A) && !is_deaf(B)
            });
            for _ in 0..random.u32(100..300) {
                net.hosts[A].queue(a, 1, 200);
                net.hosts[B].queue(b, 1, 200);
                net.run_for(ms(5));
            }
        }
        net.heal();
        net.faults.loss = 0.0;
        net.settle();
        assert_eq!(net.in_use(B, b), (PRIMARY, Some(ALTERNATE)), "seed {seed}");
        net.drain((A, a), b);
        net.drain((B, b), a);
    }
}
