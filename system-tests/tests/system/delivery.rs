//! Datagrams cross a network whole, once and in order.

use std::collections::HashMap;
use std::sync::Barrier;
use std::thread;

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};
use system_tests::{
    Family, Network, Node, PATIENCE, Process, assert_same_bytes, noise, numbered_lines,
};

fn bind(node: &Node, port: u16) -> RdsSocket {
    let socket = RdsSocket::bind_at(node.socket(), port).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn million_lines_cross(mut network: Network) {
    let [a, b] = network.start_nodes();
    let lines = numbered_lines(1_000_000);
    let mut receiver = b.listen(&["recv", "4000", "--count", "1000000"]);
    Process::spawn(&mut a.cli(&["send", &b.dest(4000)]))
        .feed(&*lines)
        .finish()
        .succeeds();
    assert_same_bytes(&receiver.finish().succeeds().stdout, &lines);
}

#[test]
#[ignore = "needs root"]
fn million_lines_arrive_as_sent_over_ipv4() {
    million_lines_cross(Network::new(Family::V4));
}

#[test]
#[ignore = "needs root"]
fn million_lines_arrive_as_sent_over_ipv6() {
    million_lines_cross(Network::new(Family::V6));
}

#[test]
#[ignore = "needs root"]
fn million_lines_arrive_as_sent_without_offloads() {
    million_lines_cross(Network::new(Family::V4).without_offloads());
}

#[test]
#[ignore = "needs root"]
fn hundred_sockets_each_way_share_one_session() {
    const PORTS: std::ops::Range<u16> = 5000..5100;
    const ROUNDS: u32 = 50;
    let mut network = Network::new(Family::V4);
    let [a, b] = network.start_nodes();
    let sockets: Vec<_> = [(&a, &b), (&b, &a)]
        .into_iter()
        .flat_map(|(node, peer)| PORTS.map(move |port| (bind(node, port), peer.addr())))
        .collect();

    // Every socket sends to every port of the other host, and both hosts begin at once.
    let start = Barrier::new(sockets.len());
    thread::scope(|scope| {
        for (socket, peer) in &sockets {
            let start = &start;
            scope.spawn(move || {
                start.wait();
                for round in 0..ROUNDS {
                    for port in PORTS {
                        let text = format!("{} to {port}: {round}", socket.local_addr());
                        socket.send_to(text.as_bytes(), (*peer, port)).unwrap();
                    }
                }
                socket.flush_timeout(PATIENCE).unwrap();
            });
            scope.spawn(move || {
                let port = socket.local_addr().port();
                let (mut buffer, mut next_round) = ([0; 64], HashMap::new());
                for _ in 0..ROUNDS as usize * PORTS.len() {
                    let (len, from) = socket.recv_from(&mut buffer).unwrap();
                    let round = next_round.entry(from).or_insert(0);
                    let text = String::from_utf8_lossy(&buffer[..len]);
                    assert_eq!(text, format!("{from} to {port}: {round}"));
                    *round += 1;
                }
                assert_eq!(next_round.len(), PORTS.len());
            });
        }
    });

    for (socket, _) in &sockets {
        let extra = socket.try_recv_from(&mut [0; 64]).unwrap_err();
        assert_eq!(extra.kind(), std::io::ErrorKind::WouldBlock);
    }
    for (node, peer) in [(&a, &b), (&b, &a)] {
        let info = node.info();
        assert_eq!(info["sockets"].as_array().unwrap().len(), PORTS.len());
        assert_eq!(info["sessions"].as_array().unwrap().len(), 1);
        assert_eq!(info["sessions"][0]["peer"], peer.addr().to_string());
    }
}

/// Sends the extremes, and each size around those at which a datagram needs another packet.
fn every_size_crosses(family: Family, mtu: u32) {
    let mut network = Network::new(family).with_mtu(mtu);
    let [a, b] = network.start_nodes();
    let (sender, receiver) = (bind(&a, 0), bind(&b, 0));
    let mtu = mtu as usize;
    let extremes = [
        0,
        MAX_DATAGRAM_BYTES,
        0,
        1,
        65_535,
        65_536,
        MAX_DATAGRAM_BYTES - 1,
        0,
    ];
    let sizes = extremes.into_iter().chain(mtu - 200..=mtu);

    thread::scope(|scope| {
        scope.spawn(|| {
            for size in sizes.clone() {
                sender.send_to(&noise(size), receiver.local_addr()).unwrap();
            }
            sender.flush_timeout(PATIENCE).unwrap();
        });
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        for size in sizes.clone() {
            let (len, from) = receiver.recv_from(&mut buffer).unwrap();
            assert_eq!(from, sender.local_addr());
            assert_same_bytes(&buffer[..len], &noise(size));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn empty_to_one_mebibyte_arrives_whole_at_mtu_1500() {
    every_size_crosses(Family::V4, 1500);
}

#[test]
#[ignore = "needs root"]
fn empty_to_one_mebibyte_arrives_whole_at_mtu_9000() {
    every_size_crosses(Family::V4, 9000);
}

#[test]
#[ignore = "needs root"]
fn empty_to_one_mebibyte_arrives_whole_at_mtu_1280_over_ipv6() {
    every_size_crosses(Family::V6, 1280);
}
