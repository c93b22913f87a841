//! Each peer gets the transport that its rule names, and no other.

use std::io::Read;
use std::net::{TcpStream, UdpSocket};

use rds_ib::{CloseReason, OpenError, ServiceId};

use crate::host::*;

#[test]
fn one_adapter_serves_three_transports_on_one_port() {
    let [here, udp, tcp, linux] = addresses();
    let peers = [&format!("{tcp}=tcp")[..], &format!("{linux}=linux-tcp")];
    let hosts = &mut [
        Host::routing(here, PORT, &peers),
        Host::soft(udp),
        Host::tcp(tcp, &format!("{here}=tcp")),
    ];
    for peer in [1, 2] {
        let outgoing = open(hosts, 0, peer);
        let [far, near] = open(hosts, peer, 0);
        assert_carries(hosts, peer, outgoing);
        assert_carries(hosts, peer, [near, far]);
    }
    let _stream = dial(linux, (here, PORT));
    let request = next(hosts, 0);
    assert!(matches!(request, Seen::Request(_, from, ServiceId::LINUX, _) if from == linux));
    for (peer, service) in [
        (linux, SERVICE),
        (tcp, ServiceId::LINUX),
        (udp, ServiceId::LINUX),
    ] {
        assert!(matches!(
            hosts[0].try_connect(peer, service),
            Err(OpenError::NoRoute { .. })
        ));
    }
}

#[test]
fn a_peer_on_the_wrong_transport_is_counted_and_not_heard() {
    let [here, meant_for_tcp, meant_for_udp, linux] = addresses();
    let peers = [
        &format!("{meant_for_tcp}=tcp")[..],
        &format!("{linux}=linux-tcp"),
    ];
    let hosts = &mut [
        Host::routing(here, PORT, &peers),
        Host::soft(meant_for_tcp),
        Host::tcp(meant_for_udp, &format!("{here}=tcp")),
    ];
    hosts[1].hca.look_up(now(), here, SERVICE, &[0; _]).unwrap();
    for peer in [2, 1] {
        let id = hosts[peer].connect(here, SERVICE);
        assert_eq!(next(hosts, peer), Seen::Closed(id, CloseReason::NoAnswer));
    }
    assert!(hosts[0].counter("dropped_other_transport") > 0);
    assert_eq!(hosts[0].counter("tcp_refused_other_transport"), 1);
    assert_eq!(hosts[0].seen, []);

    // With two ports, each is for one transport.
    let [apart] = addresses();
    let hosts = &mut [Host::routing(apart, 16399, &peers)];
    let streams = [
        dial(linux, (apart, 16399)),
        dial(meant_for_tcp, (apart, PORT)),
    ];
    run_until(hosts, |hosts| {
        hosts[0].counter("tcp_refused_other_transport") == 2
    });
    assert!(
        streams
            .iter()
            .all(|mut stream| stream.read(&mut [0]).unwrap() == 0)
    );
}

#[test]
fn only_the_ports_that_the_rules_call_for_are_open() {
    for (peers, open) in [
        (&[][..], [true, false, false]),
        (&["127.0.0.1=udp"], [true, false, false]),
        (&["127.0.0.1=tcp"], [true, true, false]),
        (&["127.0.0.1=linux-tcp"], [true, false, true]),
        (&["0.0.0.0/0=tcp"], [false, true, false]),
        (&["0.0.0.0/0=tcp", "127.0.0.1=udp"], [true, true, false]),
    ] {
        let [here] = addresses();
        let _host = Host::routing(here, 16399, peers);
        let [own, linux] = [16399, PORT].map(|port| TcpStream::connect((here, port)).is_ok());
        assert_eq!(
            [UdpSocket::bind((here, 16399)).is_err(), own, linux],
            open,
            "{peers:?}"
        );
    }
}
