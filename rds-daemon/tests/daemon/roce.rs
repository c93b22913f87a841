//! Daemons that reach each other over standard RoCEv2.

use std::net::UdpSocket;

use rds_daemon::Daemon;
use rds_proto::roce::UDP_PORT;

use crate::carriers::*;
use crate::support::*;

#[test]
fn datagrams_of_every_size_go_both_ways() {
    let hosts = started("roce");
    exchange_every_size(&hosts);
    assert!(hosts[0].counter("roce_packets_sent") > 256);
    assert_eq!(hosts[0].counter("roce_dropped_bad_crc"), 0);
}

#[test]
fn a_stream_is_whole_and_in_order_across_restarts_of_either_side() {
    stream_across_restarts("roce");
}

#[test]
fn a_cluster_has_names_groups_and_news_with_one_member_on_roce_alone() {
    run_a_cluster_with_one_member_on("roce", "roce_packets_sent");
}

#[test]
fn a_name_is_looked_up_at_a_host_of_no_common_cluster() {
    look_up_a_name_without_a_cluster("roce");
}

#[test]
fn stray_packets_are_counted_and_harm_nobody() {
    let [here, there] = started("roce");
    let stranger = UdpSocket::bind(there.at(0)).unwrap();
    for length in [0, 1, 16, 65_000] {
        stranger
            .send_to(&vec![0; length], here.at(UDP_PORT))
            .unwrap();
    }
    here.await_counter("roce_dropped_malformed", 4);
    assert_reaches(&there.bind(7), &here.bind(7));
}

#[test]
fn a_taken_port_is_refused_at_the_start() {
    let host = with_rules(&[&for_all("roce")]);
    let _taken = UdpSocket::bind(host.at(UDP_PORT)).unwrap();
    let refusal = Daemon::start(&host.config).unwrap_err().to_string();
    assert!(refusal.contains("4791") && refusal.contains("that UDP port is in use"));
}
