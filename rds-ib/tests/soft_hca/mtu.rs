//! Packets fill the path, whatever it turns out to carry.

use rds_ib::{ChannelId, CloseReason, Hca};

use crate::host::FULL;
use crate::network::{A, B, Network, ms};

fn mtu(net: &Network, host: usize, channel: ChannelId) -> u32 {
    net.hosts[host].hca.channel_stats(channel).unwrap().mtu
}

#[test]
fn packets_fill_the_smaller_of_the_two_routes_up_to_the_cap() {
    for (near, far, expected) in [
        (1500, 9000, 1500),
        (9000, 1500, 1500),
        (65_536, 65_536, 9000),
    ] {
        let mut net = Network::pair();
        net.hosts[A].hca.link_mut().set_mtu(near);
        net.hosts[B].hca.link_mut().set_mtu(far);
        let (a, _) = net.connect(A, B);
        net.hosts[A].queue(a, 1, FULL);
        net.settle();
        assert_eq!(net.log[0].ip_bytes(), expected);
    }
}

#[test]
fn black_hole_ends_the_channel_and_the_next_one_finds_the_size_in_either_direction() {
    for (sender, limit) in [(A, 1300), (B, 1300), (A, 900)] {
        let mut net = Network::pair();
        let ends = |net: &mut Network| {
            let ends = <[ChannelId; 2]>::from(net.connect(A, B));
            net.hosts[sender].queue(ends[sender], 20_000, FULL);
            ends
        };
        let mut channel = ends(&mut net);
        net.run_until(|net| net.stream(1 - sender, channel[1 - sender]).received > 500);
        net.filter(move |packet| packet.ip_bytes() <= limit);
        for _ in 0..if limit < 1280 { 2 } else { 1 } {
            let took = net.run_until(|net| net.stream(sender, channel[sender]).closed.is_some());
            assert_eq!(
                net.stream(sender, channel[sender]).closed,
                Some(CloseReason::MtuShrank)
            );
            assert!(took < ms(500), "{took:?}");
            channel = ends(&mut net);
        }
        for _ in 0..40 {
            net.hosts[sender].queue(channel[sender], 1, FULL);
            net.run_for(ms(5));
        }
        assert_eq!(net.stream(1 - sender, channel[1 - sender]).received, 20_040);
        let found = mtu(&net, sender, channel[sender]) as usize;
        assert!((limit - 20..=limit).contains(&found), "{found}");
    }
}

#[test]
fn path_that_recovers_is_used_in_full_again() {
    let (mut net, a, _) = Network::connected();
    net.filter(|packet| packet.ip_bytes() <= 1280);
    net.hosts[A].queue(a, 1, FULL);
    net.settle();
    let (a, _) = net.connect(A, B);
    let send_for_seconds = |net: &mut Network, seconds| {
        for _ in 0..seconds * 10 {
            net.hosts[A].queue(a, 1, FULL);
            net.run_for(ms(100));
        }
    };
    send_for_seconds(&mut net, 5);
    assert_eq!(mtu(&net, A, a), 1280);
    net.filter(|_| true);
    send_for_seconds(&mut net, 30);
    assert_eq!(mtu(&net, A, a), 1500);
    let (next, _) = net.connect(A, B);
    assert_eq!(mtu(&net, A, next), 1500);
}

#[test]
fn interface_that_shrinks_ends_the_channel_at_once() {
    let (mut net, a, _) = Network::connected();
    net.hosts[A].hca.link_mut().set_mtu(1400);
    net.hosts[A].queue(a, 5, FULL);
    assert!(net.run_until(|net| net.stream(A, a).closed.is_some()) < ms(1));
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::MtuShrank));

    let (a, b) = net.connect(A, B);
    net.hosts[A].queue(a, 100, FULL);
    net.settle();
    assert_eq!((net.stream(B, b).received, mtu(&net, A, a)), (100, 1400));
}

#[test]
fn outage_is_not_taken_for_a_black_hole() {
    let (mut net, a, b) = Network::connected();
    net.filter(|_| false);
    net.hosts[A].queue(a, 100, FULL);
    net.run_for(ms(2_500));
    net.filter(|_| true);
    net.settle();
    assert_eq!((net.stream(B, b).received, mtu(&net, A, a)), (100, 1500));
}
