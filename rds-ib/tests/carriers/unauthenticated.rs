//! Transports that cannot carry the cluster key, beside those that do.

use std::io::Read;
use std::net::IpAddr;

use rds_ib::{CloseReason, OpenError, ServiceId, Transport, subnet};

use crate::host::*;

const KEY: &[u8] = &[1];
const ALL_ON_ROCE: &str = "127.0.0.0/8=roce";

/// A keyed host whose rules name `plain` for `transport`, and `on_tcp` for `tcp`.
fn keyed(ip: IpAddr, (plain, transport): (IpAddr, &str), on_tcp: IpAddr) -> Host {
    let peers = [
        &format!("{plain}={transport}")[..],
        &format!("{on_tcp}=tcp"),
    ];
    Host::keyed(ip, PORT, &peers, KEY)
}

#[test]
fn a_peer_that_a_rule_names_is_served_and_has_no_key() {
    let [here, plain, on_udp, on_tcp] = addresses();
    let hosts = &mut [
        keyed(here, (plain, "roce"), on_tcp),
        Host::roce(plain, ALL_ON_ROCE),
        Host::keyed(on_udp, PORT, &[], KEY),
        Host::keyed(on_tcp, PORT, &[&format!("{here}=tcp")], KEY),
    ];
    for (peer, key) in [(1, None), (2, Some(key(1).id())), (3, Some(key(1).id()))] {
        let [far, near] = open(hosts, peer, 0);
        for ends in [open(hosts, 0, peer), [near, far]] {
            assert_carries(hosts, peer, ends);
            assert_eq!(hosts[0].hca.channel_stats(ends[0]).unwrap().key, key);
        }
    }
}

#[test]
fn a_keyed_address_is_neither_heard_nor_called_on_roce() {
    let [here, plain, on_udp, on_tcp] = addresses();
    for address in [on_udp, on_tcp] {
        let hosts = &mut [
            keyed(here, (plain, "roce"), on_tcp),
            Host::roce(address, ALL_ON_ROCE),
        ];
        for (from, to) in [(0, address), (1, here)] {
            hosts[from].connect(to, SERVICE);
            hosts[from]
                .hca
                .look_up(now(), to, SERVICE, &[0; _])
                .unwrap();
        }
        run_until(hosts, |hosts| {
            hosts[0].counter("roce_dropped_other_transport") >= 6
        });
        assert_eq!(hosts[0].counter("roce_packets_sent"), 0);
        assert!(
            hosts[0]
                .seen
                .iter()
                .all(|seen| matches!(seen, Seen::Closed(..)))
        );
    }
}

#[test]
fn a_keyed_address_is_not_taken_for_a_kernel() {
    let [here, kernel, on_udp, on_tcp] = addresses();
    let hosts = &mut [keyed(here, (kernel, "linux-tcp"), on_tcp)];
    let mut refused = dial(on_udp, (here, PORT));
    let mut framed = dial(on_tcp, (here, PORT));
    std::io::Write::write_all(&mut framed, &[0; 48]).unwrap();
    run_until(hosts, |hosts| {
        ["tcp_refused_other_transport", "tcp_wrong_preambles"].map(|it| hosts[0].counter(it))
            == [1, 1]
    });
    assert_eq!(
        (refused.read(&mut [0]).unwrap(), hosts[0].seen.len()),
        (0, 0)
    );
    for address in [on_udp, on_tcp] {
        assert!(hosts[0].try_connect(address, ServiceId::LINUX).is_err());
    }

    let _stream = dial(kernel, (here, PORT));
    let id = next_request(hosts, 0);
    hosts[0].hca.accept(now(), id);
    assert_eq!(hosts[0].hca.channel_stats(id).unwrap().key, None);
}

#[test]
fn a_plain_address_is_neither_heard_nor_called_on_udp_or_tcp_even_with_the_key() {
    let [here, plain, on_tcp] = addresses();
    for (rule, counter) in [
        ("udp", "dropped_other_transport"),
        ("tcp", "tcp_refused_other_transport"),
    ] {
        let hosts = &mut [
            keyed(here, (plain, "roce"), on_tcp),
            Host::keyed(plain, PORT, &[&format!("{here}={rule}")], KEY),
        ];
        for (from, to) in [(0, plain), (1, here)] {
            hosts[from].connect(to, SERVICE);
            hosts[from]
                .hca
                .look_up(now(), to, SERVICE, &[0; _])
                .unwrap();
        }
        run_until(hosts, |hosts| hosts[0].counter(counter) >= 3);
        assert_eq!(
            ["packets_sent", "tcp_bytes_sent"].map(|it| hosts[0].counter(it)),
            [0, 0]
        );
        assert_eq!(hosts[0].seen, []);
    }
}

#[test]
fn alternate_addresses_make_no_peer_into_another() {
    let [here, plain, on_udp, on_tcp] = addresses();
    let hosts = &mut [
        keyed(here, (plain, "roce"), on_tcp),
        Host::roce(plain, ALL_ON_ROCE),
        Host::keyed(on_udp, PORT, &[], KEY),
    ];
    hosts[0].hca.learn_ports(&[plain, on_udp]);
    hosts[0].hca.learn_ports(&[on_udp, plain]);
    assert_eq!(hosts[0].hca.known_ports(plain), [] as [IpAddr; 0]);
    let [near, _] = open(hosts, 0, 2);
    assert_eq!(
        hosts[0].hca.channel_stats(near).unwrap().key,
        Some(key(1).id())
    );
    assert_eq!(hosts[0].counter("roce_packets_sent"), 0);
    hosts[1].connect(here, SERVICE);
    assert!(matches!(next(hosts, 0), Seen::Request(_, from, ..) if from == plain));
}

#[test]
fn only_a_host_without_a_key_manages_its_cluster_over_roce() {
    let [here, plain, keyless, on_tcp] = addresses();
    let hosts = &mut [
        keyed(here, (plain, "roce"), on_tcp),
        Host::roce(plain, ALL_ON_ROCE),
        Host::routing(keyless, PORT, &[ALL_ON_ROCE]),
        Host::keyed(on_tcp, PORT, &[&format!("{here}=tcp")], KEY),
    ];
    (hosts.iter_mut()).for_each(|host| host.hca.listen(subnet::SERVICE));
    let id = hosts[1].connect(here, subnet::SERVICE);
    assert_eq!(next(hosts, 1), Seen::Closed(id, CloseReason::Refused(8)));
    let refusal = hosts[0].try_connect(plain, subnet::SERVICE);
    assert!(matches!(
        refusal,
        Err(OpenError::Unauthenticated {
            transport: Transport::Roce,
            ..
        })
    ));
    assert_eq!(hosts[0].seen, []);
    for (caller, callee) in [(1, 2), (2, 1), (0, 3), (3, 0)] {
        hosts[caller].connect(hosts[callee].ip, subnet::SERVICE);
        next_request(hosts, callee);
    }
}
