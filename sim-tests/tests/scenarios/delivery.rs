//! P1 to P3: once and in order, whatever the network does.

use rds_proto::datagram::{PING_PORT, SocketId};

use super::*;

/// Each size at which a datagram starts to need another packet, chunk or run, and the largest.
const SIZES: [usize; 12] = [
    0, 1, 64, 1400, 1500, 16_380, 16_381, 32_764, 32_765, 65_536, 0, MIB,
];

#[test]
fn datagrams_of_every_size_cross_both_ways() {
    let (mut cluster, a, b) = pair();
    cluster.send_all(a, cluster[b].addr, SIZES);
    cluster.send_all(b, cluster[a].addr, SIZES);
    cluster.finish();
    assert_eq!(cluster[a].lengths(), SIZES);
    assert_eq!(cluster[b].lengths(), SIZES);
}

#[test]
fn datagrams_within_a_host_need_no_packet() {
    let (mut cluster, sender, _) = pair();
    let neighbour = cluster.bind(A, PORT);
    cluster.send_all(sender, cluster[neighbour].addr, SIZES);
    cluster.finish();
    assert_eq!(cluster[neighbour].lengths(), SIZES);
    assert_eq!(cluster.network.packets, 0);
}

#[test]
fn a_simultaneous_open_leaves_one_connection() {
    let (mut cluster, a, b) = pair();
    cluster.send(a, cluster[b].addr, 10);
    cluster.send(b, cluster[a].addr, 20);
    let took = cluster.run_until(|c| c[a].lengths() == [20] && c[b].lengths() == [10]);
    assert!(took < ms(5), "{took:?}");
    cluster.finish();
    for host in [A, B] {
        assert!(cluster.counter(host, "connections_crossed") > 0);
        assert_eq!(cluster.counter(host, "connections_opened"), 1);
    }
}

#[test]
fn a_daemon_answers_pings() {
    let (mut cluster, sender, _) = pair();
    cluster.send_all(sender, cluster.addr(C, PING_PORT), [0, 56]);
    cluster.finish();
    let answer = Seen::Datagram {
        sender: SocketId::NONE,
        len: 0,
    };
    assert_eq!(cluster[sender].seen, [answer; 2]);
}

#[test]
fn a_datagram_is_delivered_once_when_its_ack_is_lost_in_a_reconnect() {
    let (mut cluster, sender, receiver) = connected_pair();
    cluster.network.cut(B, A);
    cluster.send(sender, cluster[receiver].addr, 40);
    cluster.run_until(|c| c[receiver].lengths() == [40]);
    assert!(cluster.break_channel(A));
    cluster.run_for(ms(10));
    cluster.finish();
    assert_eq!(cluster[receiver].lengths(), [40]);
    assert_eq!(fates(&cluster[sender]), []);
    assert_eq!(cluster.counter(A, "connections_opened"), 2);
}

#[test]
fn a_stream_survives_a_fifth_of_its_packets_lost_each_way() {
    let (mut cluster, sender, receiver) = pair();
    cluster.network.conditions.loss = 0.2;
    cluster.send_all(sender, cluster[receiver].addr, [1000; 1000]);
    cluster.run_until(|c| c[receiver].seen.len() == 1000);
    cluster.finish();
}

#[test]
fn a_stream_survives_a_break_every_50_ms() {
    let (mut cluster, sender, receiver) = pair();
    slow_down(&mut cluster);
    cluster.send_all(sender, cluster[receiver].addr, [100 * KIB; 40]);
    for round in 0..20 {
        cluster.run_for(ms(50));
        cluster.break_channel([A, B][round % 2]);
    }
    assert_eq!(cluster[receiver].seen.len(), 40);
    assert!(cluster.counter(A, "runs_resent") > 0);
    cluster.finish();
}

#[test]
fn a_stream_goes_on_when_packets_over_1300_bytes_vanish() {
    let (mut cluster, sender, receiver) = pair();
    cluster.send_all(sender, cluster[receiver].addr, [8 * KIB; 200]);
    cluster.run_until(|c| c[receiver].seen.len() >= 50);
    cluster.network.conditions.black_hole_above = Some(1300);
    cluster.run_until(|c| c[receiver].seen.len() == 200);
    assert!(cluster.info(A).sessions[0].mtu <= 1300);
    cluster.finish();
}

#[test]
fn traffic_moves_within_2_s_of_the_end_of_a_60_s_partition() {
    let (mut cluster, sender, receiver) = pair();
    cluster.send_all(sender, cluster[receiver].addr, [KIB; 1000]);
    cluster.run_until(|c| c[receiver].seen.len() >= 100);
    cluster.network.isolate(B);
    cluster.run_for(ms(60_000));
    assert!(cluster[receiver].seen.len() < 1000);
    cluster.network.heal();
    let took = cluster.run_until(|c| c[receiver].seen.len() == 1000);
    assert!(took < ms(2000), "{took:?}");
    cluster.finish();
}

#[test]
fn an_idle_session_sends_nothing() {
    let (mut cluster, sender, receiver) = pair();
    cluster.send_all(sender, cluster[receiver].addr, [64 * KIB; 8]);
    cluster.run_for(ms(5000));
    let packets = cluster.network.packets;
    cluster.run_for(ms(3_600_000));
    assert_eq!(cluster.network.packets, packets);
    cluster.finish();
}
