//! Messages arrive whole, once and in order, or the channel says that it failed.

use std::time::Duration;

use rds_ib::{CloseReason, Hca, TransmitError};
use rds_proto::mad::CmBody;
use rds_proto::roce::{Packet, Psn};

use crate::host::FULL;
use crate::network::{A, B, Faults, Network, address, kind, ms, rewrite};

#[test]
fn messages_of_every_length_arrive_whole() {
    let (mut net, a, b) = Network::connected();
    for length in 1..=1_432 {
        let before = net.stream(B, b).received_bytes;
        net.hosts[A].queue(a, 1, length);
        net.run_until(|net| net.stream(B, b).received_bytes == before + length as u64);
    }
    assert_eq!(net.hosts[A].counter("retransmissions"), 0);
}

#[test]
fn ping_pong_is_one_packet_each_way() {
    let (mut net, a, b) = Network::connected();
    net.hosts[B].stream(b).echo = true;
    for round in 1..=3 {
        net.hosts[A].queue(a, 1, 64);
        net.run_until(|net| net.stream(A, a).received == round);
    }
    net.settle();
    assert_eq!(net.trace(), "SEND> <SEND SEND> <SEND SEND> <SEND ACK>");
}

#[test]
fn idle_channel_sets_no_timer_and_holds_no_buffer() {
    let (mut net, a, b) = Network::connected();
    net.faults.loss = 0.05;
    net.hosts[A].queue(a, 2_000, FULL);
    net.settle();
    assert_eq!(net.stream(B, b).received, 2_000);
    for host in &net.hosts {
        assert_eq!(host.hca.next_deadline(), None);
        assert_eq!(
            host.counter("send_pool_bytes") + host.counter("reorder_pool_bytes"),
            0
        );
    }
}

#[test]
fn only_the_lost_packet_is_sent_again() {
    let (mut net, a, b) = Network::connected();
    net.drop_first("SEND");
    net.hosts[A].queue(a, 4, 100);
    let took = net.run_until(|net| net.stream(B, b).received == 4);
    net.settle();
    assert_eq!(net.trace(), "SEND> SEND> SEND> SEND> <ACK SEND> <ACK");
    assert_eq!(took, 3 * net.delay);
}

#[test]
fn lost_tail_is_probed_within_two_milliseconds() {
    let (mut net, a, b) = Network::connected();
    net.drop_first("SEND");
    net.hosts[A].queue(a, 1, 100);
    assert!(net.run_until(|net| net.stream(B, b).received == 1) < ms(2));
}

#[test]
fn round_trips_at_one_percent_loss_stay_within_a_few_milliseconds() {
    let (mut net, a, b) = Network::connected();
    net.faults.loss = 0.01;
    net.hosts[B].stream(b).echo = true;
    let mut round_trips: Vec<Duration> = (1..=20_000)
        .map(|round| {
            net.hosts[A].queue(a, 1, 64);
            net.run_until(|net| net.stream(A, a).received == round)
        })
        .collect();
    round_trips.sort();
    assert!(round_trips[19_980] < ms(3), "{:?}", round_trips[19_980]);
}

#[test]
fn streams_survive_heavy_loss_reordering_duplication_and_corruption_both_ways() {
    for seed in 0..40 {
        let mut net = Network::new(2, seed);
        net.delay = Duration::from_micros(50 << (seed % 8));
        let (a, b) = net.connect(A, B);
        net.faults = Faults {
            loss: 0.2,
            duplication: 0.05,
            corruption: 0.02,
            jitter: net.delay * (seed % 3) as u32,
            bottleneck: None,
        };
        net.hosts[A].queue(a, 1_000, FULL);
        net.hosts[B].queue(b, 1_000, 301);
        net.settle();
        for stream in [net.stream(A, a), net.stream(B, b)] {
            assert_eq!(
                (stream.received, stream.closed),
                (1_000, None),
                "seed {seed}"
            );
        }
        assert!(net.hosts[B].counter("dropped_bad_crc") > 0);
        assert!(net.hosts[B].counter("dropped_duplicate") > 0);
    }
}

#[test]
fn same_seed_gives_the_same_packets() {
    let run = || {
        let (mut net, a, _) = Network::connected();
        net.faults.loss = 0.1;
        net.hosts[A].queue(a, 500, FULL);
        net.settle();
        net.log
    };
    assert!(run() == run());
}

#[test]
fn reordering_alone_causes_few_retransmissions() {
    let (mut net, a, b) = Network::connected();
    net.delay = ms(1);
    net.faults.jitter = ms(1);
    net.hosts[A].queue(a, 20_000, 200);
    net.run_until(|net| net.stream(B, b).received == 20_000);
    let resent = net.hosts[A].counter("retransmissions");
    assert!(resent < 200, "{resent}");
}

#[test]
fn sequence_numbers_wrap_under_loss() {
    // A PSN is random, so look for a seed that has B expect one near the end.
    let near_the_end = |seed: &u64| {
        let mut net = Network::new(2, *seed);
        net.open(A, B);
        net.settle();
        let mut distance = 0;
        rewrite(&mut net.log[3], |message| {
            if let CmBody::Reply(reply) = message.body {
                distance = Psn::new(0).offset_from(reply.starting_psn);
            }
        });
        (100..9_000).contains(&distance)
    };
    let mut net = Network::new(2, (0..100_000).find(near_the_end).unwrap());
    let (a, b) = net.connect(A, B);
    net.faults.loss = 0.1;
    net.hosts[A].queue(a, 10_000, 20);
    net.settle();
    assert_eq!(net.stream(B, b).received, 10_000);
}

#[test]
fn silent_peer_is_given_up_after_three_seconds_and_its_buffers_freed() {
    let (mut net, a, _) = Network::connected();
    net.filter(|_| false);
    net.hosts[A].queue(a, 100, FULL);
    let took = net.run_until(|net| net.stream(A, a).closed.is_some());
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::RetriesExceeded));
    assert!((ms(3_000)..ms(3_300)).contains(&took), "{took:?}");
    assert_eq!(net.hosts[A].counter("send_pool_bytes"), 0);
}

#[test]
fn trickle_of_new_messages_does_not_hide_a_silent_peer() {
    let (mut net, a, _) = Network::connected();
    net.filter(|_| false);
    for _ in 0..33 {
        net.hosts[A].queue(a, 1, 10);
        net.run_for(ms(100));
    }
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::RetriesExceeded));
}

#[test]
fn own_pause_is_not_taken_for_the_peers_silence() {
    let (mut net, a, b) = Network::connected();
    net.filter(|_| false);
    net.hosts[A].queue(a, 1, 10);
    net.run_for(ms(2_000));
    net.paused = Some(A);
    net.run_for(ms(60_000));
    net.paused = None;
    net.filter(|_| true);
    net.settle();
    assert_eq!(
        (net.stream(B, b).received, net.stream(A, a).closed),
        (1, None)
    );
}

#[test]
fn gap_whose_sender_is_gone_does_not_hold_buffers_for_ever() {
    let (mut net, a, b) = Network::connected();
    net.drop_first("SEND");
    net.hosts[A].queue(a, 4, 100);
    net.run_until(|net| net.hosts[B].counter("reorder_pool_bytes") > 0);
    net.filter(|_| false);
    net.settle();
    assert_eq!(net.stream(B, b).closed, Some(CloseReason::RetriesExceeded));
    assert_eq!(net.hosts[B].counter("reorder_pool_bytes"), 0);
}

#[test]
fn restarted_peer_is_noticed_in_one_round_trip() {
    let (mut net, a, _) = Network::connected();
    net.restart(B);
    net.hosts[A].queue(a, 1, 10);
    net.settle();
    let reset = net.log[1].clone();
    assert_eq!(net.trace(), "SEND> <RESET");
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::Disconnected));

    let (again, _) = net.connect(A, B);
    net.inject(reset);
    net.settle();
    assert_eq!(net.stream(A, again).closed, None);
}

#[test]
fn resets_are_rate_limited() {
    let (mut net, a, _) = Network::connected();
    net.hosts[A].queue(a, 1, 10);
    net.settle();
    net.restart(B);
    for _ in 0..5_000 {
        net.inject(net.log[0].clone());
    }
    net.settle();
    assert_eq!(net.hosts[B].counter("dropped_unknown_queue_pair"), 5_000);
    assert!(net.hosts[B].counter("resets_sent") < 300);
}

#[test]
fn packet_from_another_address_is_not_taken() {
    let (mut net, a, b) = Network::connected();
    net.filter(|packet| {
        packet.from = address(7);
        true
    });
    net.hosts[A].queue(a, 1, 10);
    net.run_for(ms(1));
    assert_eq!(net.stream(B, b).received, 0);
    assert_eq!(net.hosts[B].counter("dropped_wrong_source"), 1);
}

#[test]
fn packet_of_an_earlier_channel_is_not_taken_even_with_the_right_qpn_and_psn() {
    // The same seed repeats every identifier, but for the one that the second run changes.
    let (mut earlier, a, _) = Network::connected();
    earlier.hosts[A].queue(a, 1, 10);
    earlier.settle();
    let old = earlier.log[0].clone();
    assert!(matches!(
        Packet::parse(&old.bytes),
        Ok(Packet::Connected {
            message: Some(_),
            ..
        })
    ));

    for (change, received) in [(0, 1), (1, 0)] {
        let mut net = Network::pair();
        net.filter(move |packet| {
            let from_a = packet.from == address(A);
            rewrite(packet, |cm| {
                *if from_a {
                    &mut cm.local_id
                } else {
                    &mut cm.remote_id
                } ^= change
            });
            true
        });
        let (_, b) = net.connect(A, B);
        net.inject(old.clone());
        net.settle();
        assert_eq!(net.stream(B, b).received, received);
    }
}

#[test]
fn full_socket_delays_packets_without_loss_or_spinning() {
    let (mut net, a, b) = Network::connected();
    net.hosts[A]
        .hca
        .link_mut()
        .set_send_error(Some(TransmitError::Blocked));
    net.hosts[A].queue(a, 4, FULL);
    net.turns = 0;
    net.run_for(ms(50));
    assert!(net.turns < 40, "{}", net.turns);
    net.hosts[A].hca.link_mut().set_send_error(None);
    net.settle();
    assert_eq!(net.stream(B, b).received, 4);
    // The four that waited, and one probe.
    assert_eq!(
        net.log
            .iter()
            .filter(|packet| kind(packet) == "SEND")
            .count(),
        5
    );
}

#[test]
fn socket_that_always_fails_ends_the_channel_without_spinning() {
    for error in [
        TransmitError::Blocked,
        TransmitError::Failed,
        TransmitError::OffloadFailed,
    ] {
        let (mut net, a, _) = Network::connected();
        net.hosts[A].hca.link_mut().set_send_error(Some(error));
        net.hosts[A].queue(a, 100, FULL);
        net.settle();
        assert_eq!(net.stream(A, a).closed, Some(CloseReason::RetriesExceeded));
        assert!(net.turns < 500, "{error:?}: {}", net.turns);
    }
}

#[test]
fn bulk_on_one_channel_takes_the_acknowledgement_of_another_along() {
    let (mut net, bulk, bulk_end) = Network::connected();
    let (control, control_end) = net.connect(A, B);
    net.hosts[A].queue(bulk, 500, FULL);
    net.run_until(|net| net.stream(B, bulk_end).received == 500);
    net.settle();

    for (messages, acks) in [(1, 0), (20, 1)] {
        let before = net.hosts[A].counter("acks_sent");
        net.paused = Some(A);
        net.hosts[B].queue(control_end, 1, 16);
        net.run_for(ms(1) / 10);
        net.hosts[A].queue(bulk, messages, FULL);
        net.paused = None;
        let received = net.stream(A, control).received;
        net.run_until(|net| net.stream(A, control).received > received);
        assert_eq!(net.hosts[A].counter("acks_sent") - before, acks);
        net.settle();
    }
}

#[test]
fn a_peer_that_has_become_slow_is_soon_probed_no_more() {
    let (mut net, a, _) = Network::connected();
    let mut probes_for_one = |delay| {
        net.delay = delay;
        let before = net.hosts[A].counter("tail_loss_probes");
        net.hosts[A].queue(a, 1, 64);
        net.settle();
        net.hosts[A].counter("tail_loss_probes") - before
    };
    assert_eq!(probes_for_one(ms(1) / 10), 0);
    let probes = [(); 4].map(|()| probes_for_one(ms(40)));
    assert!(probes[0] > 3 && probes[1..] == [0; 3], "{probes:?}");
}

#[test]
fn one_very_late_answer_puts_off_later_probes_only_a_little() {
    for (punctual, most) in [(1, ms(150)), (0, ms(350))] {
        let (mut net, a, b) = Network::connected();
        let usual = net.delay;
        for delay in std::iter::repeat_n(usual, punctual).chain([ms(1000)]) {
            net.delay = delay;
            net.hosts[A].queue(a, 1, 64);
            net.settle();
        }
        net.delay = usual;
        net.drop_first("SEND");
        net.hosts[A].queue(a, 1, 64);
        let took = net.run_until(|net| net.stream(B, b).received == punctual as u64 + 2);
        assert!(took < most, "{took:?}");
    }
}
