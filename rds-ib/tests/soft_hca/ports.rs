//! Nodes with several addresses: opening channels between them, and loading the alternate path.

use std::net::IpAddr;

use rds_ib::{CloseReason, Hca, MemoryPacket};
use rds_proto::mad::{CmBody, PathStatus};
use rds_proto::roce::{Packet, Qpn};

use crate::host::{FULL, SERVICE};
use crate::migration::{ALTERNATE, PRIMARY, arm, armed};
use crate::network::{A, B, Network, address, address_on, cm_message, kind, ms, rewrite};

fn two_networks() -> Network {
    Network::on_networks(&[&[0, 1], &[0, 1]], 1)
}

fn ports_of(host: usize) -> [IpAddr; 2] {
    [PRIMARY, ALTERNATE].map(|network| address_on(host, network).ip())
}

fn mig_req(packet: &MemoryPacket) -> bool {
    matches!(Packet::parse(&packet.bytes), Ok(Packet::Connected { bth, .. }) if bth.migrated)
}

#[test]
fn opening_teaches_both_sides_the_ports_and_arms_the_channel_which_then_sleeps() {
    let mut net = two_networks();
    let a = net.open(A, B);
    net.settle();
    assert!(!net.log.iter().any(mig_req));
    assert_eq!(
        net.trace(),
        "REQ> <COOKIE REQ> <REP RTU> LAP> <APR ACK> <ACK"
    );
    let b = net.last_request(B);
    assert_eq!(
        [net.in_use(A, a), net.in_use(B, b)],
        [(PRIMARY, Some(ALTERNATE)); 2]
    );
    assert_eq!(net.hosts[A].hca.known_ports(address(B).ip()), ports_of(B));
    assert_eq!(net.hosts[B].hca.known_ports(address(A).ip()), ports_of(A));
    let path = net.hosts[A].hca.resolve_path(net.now, address(B).ip());
    let alternate = path.unwrap().alternate.unwrap();
    assert_eq!(
        (alternate.local, alternate.remote),
        (ports_of(A)[1], ports_of(B)[1])
    );
}

#[test]
fn lost_lap_apr_or_first_packet_only_delays_arming() {
    for lost in ["RTU", "LAP", "APR", "ACK"] {
        let mut net = two_networks();
        net.drop_first(lost);
        let a = net.open(A, B);
        net.run_for(ms(50));
        let b = net.last_request(B);
        let states = [net.in_use(A, a), net.in_use(B, b)];
        assert_eq!(states, [(PRIMARY, Some(ALTERNATE)); 2], "{lost}");
        net.settle();
    }
}

#[test]
fn lap_that_cannot_be_loaded_is_answered_with_the_reason() {
    type Spoil = fn(&mut rds_proto::mad::LoadPath, &mut u32);
    let cases: [(Spoil, PathStatus); 6] = [
        (|_, id| *id ^= 1, PathStatus::INVALID_COMMUNICATION_ID),
        (|load, _| load.qpn = Qpn::new(2), PathStatus::INVALID_QPN),
        (
            |load, _| load.path.remote = address(9).ip(),
            PathStatus::INVALID_GID,
        ),
        (
            |load, _| load.path.local = address(9).ip(),
            PathStatus::INVALID_GID,
        ),
        (
            |load, _| (load.path.local, load.path.remote) = (address(A).ip(), address(B).ip()),
            PathStatus::SAME_AS_CURRENT,
        ),
        (|_, _| {}, PathStatus::REJECTED),
    ];
    for (spoil, status) in cases {
        let mut net = two_networks();
        net.hosts[B]
            .hca
            .link_mut()
            .set_port_routes(ALTERNATE, status != PathStatus::REJECTED);
        net.filter(move |packet| {
            rewrite(packet, |message| {
                if let CmBody::LoadPath(load) = &mut message.body {
                    spoil(load, &mut message.remote_id);
                }
            });
            true
        });
        let a = net.open(A, B);
        net.run_for(ms(1));
        let answer = cm_message(net.log.last().unwrap()).unwrap().body;
        assert!(
            matches!(answer, CmBody::PathResponse(apr) if apr.status == status),
            "{status:?}"
        );
        assert_eq!(net.in_use(A, a), (PRIMARY, None));
        net.heal();
        net.hosts[B].hca.link_mut().set_port_routes(ALTERNATE, true);
        net.settle();
        assert_eq!(net.in_use(A, a), (PRIMARY, Some(ALTERNATE)));
    }
}

#[test]
fn replay_of_an_earlier_migration_and_its_laps_moves_nothing() {
    let (mut net, a, b) = armed();
    net.darken(PRIMARY);
    net.drain((A, a), b);
    net.heal();
    net.settle();
    let recorded = std::mem::take(&mut net.log);
    assert!(recorded.iter().any(mig_req) && recorded.iter().any(|packet| kind(packet) == "LAP"));
    for packet in recorded {
        net.inject(packet);
        net.settle();
    }
    assert_eq!([net.migrations(A, a), net.migrations(B, b)], [2; 2]);
    assert_eq!(
        [net.in_use(A, a), net.in_use(B, b)],
        [(PRIMARY, Some(ALTERNATE)); 2]
    );
    assert!(net.hosts[B].counter("dropped_bad_migration") > 0);
}

#[test]
fn mig_req_is_followed_only_if_it_is_genuine_and_comes_along_the_loaded_path() {
    let (mut net, a, b) = armed();
    net.filter(|_| false);
    net.set_link(A, PRIMARY, false);
    net.run_for(ms(1));
    let genuine = net
        .log
        .iter()
        .find(|packet| mig_req(packet))
        .unwrap()
        .clone();
    type Spoil = fn(&mut MemoryPacket);
    let cases: [(Spoil, &str); 4] = [
        (|packet| packet.from = address(A), "dropped_bad_migration"),
        (|packet| packet.to = address(B), "dropped_bad_migration"),
        (
            |packet| packet.from = address_on(9, ALTERNATE),
            "dropped_wrong_source",
        ),
        (|packet| packet.bytes[24] ^= 1, "dropped_bad_crc"),
    ];
    for (spoil, counter) in cases {
        let (mut packet, before) = (genuine.clone(), net.hosts[B].counter(counter));
        spoil(&mut packet);
        net.inject(packet);
        net.run_for(ms(1));
        assert_eq!(
            (net.hosts[B].counter(counter), net.migrations(B, b)),
            (before + 1, 0)
        );
    }
    net.inject(genuine);
    net.run_for(ms(1));
    assert_eq!([net.migrations(A, a), net.migrations(B, b)], [1; 2]);
}

#[test]
fn first_connection_takes_the_alternate_if_the_primary_is_dark_either_way() {
    for deaf in [A, B] {
        let mut net = two_networks();
        net.hosts[A].hca.learn_ports(&ports_of(B));
        net.filter(move |packet| packet.to != address(deaf));
        let start = net.now;
        let (a, b) = net.connect(A, B);
        assert!(net.now - start < ms(30));
        assert_eq!(net.hosts[B].requests.len(), 1);
        assert_eq!(net.hosts[B].requests[0].1, address(A).ip());
        net.drain((B, b), a);
        assert_eq!(net.in_use(B, b), (ALTERNATE, Some(PRIMARY)));
        net.heal();
        net.settle();
        assert_eq!(net.in_use(B, b), (PRIMARY, Some(ALTERNATE)));
    }
}

#[test]
fn both_sides_open_on_one_path_when_each_hears_the_other_on_both() {
    for seed in 0..50 {
        let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], seed);
        net.hosts[A].hca.learn_ports(&ports_of(B));
        (net.faults.jitter, net.faults.loss) = (ms(60), 0.1);
        let (a, b) = net.connect(A, B);
        assert_eq!(net.in_use(A, a).0, net.in_use(B, b).0, "seed {seed}");
    }
}

#[test]
fn hosts_that_list_their_networks_in_different_orders_pair_them_rightly() {
    let (mut net, a, b) = arm(Network::on_networks(&[&[0, 1], &[1, 0]], 1));
    assert_eq!(net.hosts[B].requests[0].1, address(A).ip());
    assert_eq!(net.in_use(A, a), (1, Some(0)));
    net.darken(1);
    net.drain((A, a), b);
    assert_eq!(net.in_use(B, b), (0, Some(1)));
}

#[test]
fn one_address_against_two_has_an_alternate_where_the_networks_are_routed() {
    for (networks, double) in [([&[0][..], &[0, 1]], B), ([&[0, 1], &[0]], A)] {
        let mut net = Network::on_networks(&networks, 1);
        net.routed = true;
        let (mut net, a, b) = arm(net);
        net.filter(move |packet| ![packet.to, packet.from].contains(&address(double)));
        net.drain((A, a), b);
        assert_eq!(net.migrations(B, b), 1);
    }
}

#[test]
fn dialling_an_alternate_address_names_the_node() {
    let mut net = two_networks();
    let a = net.hosts[A].open(net.now, ports_of(B)[ALTERNATE], SERVICE);
    net.settle();
    let CmBody::Reject(rejection) = cm_message(&net.log[3]).unwrap().body else {
        panic!("not a REJ");
    };
    assert_eq!(rejection.reason.0, 12);
    assert_eq!(
        rejection.information(),
        b"\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\x00\x02\x02"
    );
    assert_eq!(
        net.stream(A, a).closed,
        Some(CloseReason::OtherAddress(address(B).ip()))
    );
    assert_eq!(net.hosts[A].hca.known_ports(address(B).ip()), ports_of(B));
    assert!(net.hosts[B].requests.is_empty());
}

#[test]
fn alternate_address_that_has_gone_to_another_node_does_not_end_the_call() {
    let mut net = Network::on_networks(&[&[0, 1], &[0], &[0, 1]], 1);
    net.hosts[A]
        .hca
        .learn_ports(&[address(B).ip(), ports_of(2)[ALTERNATE]]);
    net.drop_first("REQ");
    net.hosts[B].accepts = false;
    let a = net.open(A, B);
    net.run_for(ms(100));
    assert!(net.hosts[A].counter("dropped_wrong_node") > 0 && net.hosts[2].requests.is_empty());
    let b = net.last_request(B);
    net.hosts[B].hca.accept(net.now, b);
    net.hosts[A].queue(a, 1, FULL);
    net.run_until(|net| net.stream(B, b).received == 1);
    assert_eq!(
        net.hosts[A].hca.known_ports(address(B).ip()),
        [address(B).ip()]
    );
}

#[test]
fn request_whose_identity_its_source_could_not_have_is_dropped() {
    for claimed in ["127.0.0.1", "224.0.0.1", "0.0.0.0", "2001:db8::1"] {
        let mut net = Network::pair();
        net.filter(move |packet| {
            rewrite(packet, |message| {
                if let CmBody::Request(request) = &mut message.body {
                    request.path.local = claimed.parse().unwrap();
                    // The caller says that it has other paths, so the GID counts.
                    request.private_data[1] = 0x80;
                }
            });
            true
        });
        net.open(A, B);
        net.run_for(ms(1));
        assert_eq!(net.hosts[B].counter("dropped_malformed"), 1);
    }
}

#[test]
fn ports_that_a_node_could_not_have_are_not_learned() {
    let hca = &mut Network::pair().hosts[A].hca;
    let [node, other] = ports_of(B);
    let odd = ["127.0.0.1", "224.0.0.1", "255.255.255.255", "2001:db8::1"];
    let odd = odd.map(|address| address.parse().unwrap());
    hca.learn_ports(&[&[node, node], &odd[..], &[other]].concat());
    assert_eq!(hca.known_ports(node), [node, other]);
}

#[test]
fn path_cache_is_bounded_and_keeps_what_is_in_use() {
    let mut net = two_networks();
    let hca = &mut net.hosts[A].hca;
    hca.learn_ports(&ports_of(B));
    for number in 0..40_000_u32 {
        hca.learn_ports(&[(0x0a00_0000 + number).to_be_bytes().into()]);
        if number % 1_000 == 0 {
            hca.resolve_path(net.now, address(B).ip()).unwrap();
        }
    }
    assert_eq!(hca.known_ports(address(B).ip()), ports_of(B));
    assert_eq!(net.hosts[A].counter("nodes_in_path_cache"), 16_384);
}

#[test]
fn disconnect_reaches_the_peer_when_the_path_has_failed_unnoticed() {
    let (mut net, a, b) = armed();
    net.darken(PRIMARY);
    net.hosts[A].hca.disconnect(net.now, a);
    net.run_for(ms(1));
    assert_eq!(net.stream(B, b).closed, Some(CloseReason::Disconnected));
}

#[test]
fn hosts_behind_a_relay_know_each_other_by_its_addresses_and_never_go_round_it() {
    let mut net = Network::pair();
    let stand_in = |host: usize| address(host + 7);
    net.filter(move |packet| {
        let Some(to) = [A, B].into_iter().find(|&host| packet.to == stand_in(host)) else {
            panic!("a packet for {} went round the relay", packet.to);
        };
        (packet.from, packet.to) = (stand_in(A + B - to), address(to));
        true
    });
    let a = net.hosts[A].open(net.now, stand_in(B).ip(), SERVICE);
    net.hosts[A].queue(a, 1, FULL);
    net.settle();
    let b = net.last_request(B);
    assert_eq!(net.stream(B, b).received, 1);
    let paths = net.hosts[B].hca.paths(stand_in(A).ip(), Some(b));
    assert!(matches!(paths[..], [path] if path.active));
    assert_eq!(net.hosts[A].hca.paths(stand_in(B).ip(), Some(a)).len(), 1);
}
