//! Daemons with a cluster key, over `tcp`, and beside peers whose transports cannot carry it.

use rds_daemon::Daemon;
use rds_ib::{CloseReason, Key, Keyring};
use rds_proto::linux::Hello;
use rds_sock::Error;

use crate::assert_fails;
use crate::carriers::{exchange_every_size, for_all, with_rules};
use crate::support::ib_kernel::{IbKernel, Seen};
use crate::support::*;

fn key(number: u8) -> Option<Keyring> {
    Some(Keyring::new(Key::new([number; _]), None))
}

fn keyed(rules: &[&str], number: u8) -> Host {
    let mut host = with_rules(rules);
    host.config.keys = key(number);
    host
}

#[test]
fn a_cluster_with_a_key_runs_over_tcp_and_a_wrong_key_is_explained_to_both() {
    let mut hosts = [1, 1, 2].map(|number| keyed(&[&for_all("tcp")], number));
    let seed = hosts[0].ip().to_string();
    for host in &mut hosts {
        host.config.join = vec![seed.clone()];
        host.start();
    }
    let [first, second, stranger] = hosts;
    wait_until(|| {
        [&first, &stranger]
            .iter()
            .all(|host| host.log().contains("wrong key"))
    });
    wait_until(|| first.nodes_up().len() == 2);
    assert!(!first.nodes_up().contains(&stranger.ip()));
    exchange_every_size(&[first, second]);
}

#[test]
fn a_peer_on_roce_exchanges_datagrams_and_has_no_part_in_the_cluster() {
    let mut plain = with_rules(&[&for_all("roce")]);
    let rule = format!("{}=roce", plain.ip());
    let mut host = keyed(&[&rule], 1);
    (plain.config.priority, plain.config.join) =
        (15, [plain.ip(), host.ip()].map(|ip| ip.to_string()).into());
    host.start();
    plain.start();
    assert!(
        host.log()
            .contains(&format!("--peer {rule} cannot carry the cluster key"))
    );

    // It is its own seed too, so it becomes the master of a cluster of one.
    wait_until(|| plain.counter("subnet_is_master") == 1);
    let (name, member) = (plain.service("ledger"), plain.member("news"));
    assert!(host.counter("roce_rejects_sent") > 0);
    assert_eq!(host.counter("subnet_mads_received"), 0);
    assert_eq!(
        (host.nodes_up(), host.counter("subnet_is_master")),
        (vec![host.ip()], 1)
    );
    let socket = host.bind(7);
    assert_fails!(
        socket.send_to(b"", "service/ledger"),
        Error::UnknownService { .. }
    );
    assert_fails!(socket.send_to(b"", "group/news"), Error::EmptyGroup(_));

    assert_reaches(&socket, &member);
    assert_reaches(&member, &socket);
    send(
        &socket,
        b"by host",
        format!("service/ledger@{}", plain.ip()).as_str(),
    );
    assert_eq!(recv(&name), b"by host");
}

#[test]
fn joining_through_a_peer_that_cannot_have_the_key_is_refused_at_the_start() {
    for transport in ["roce", "verbs"] {
        let mut host = keyed(&[&format!("127.0.0.9={transport}")], 1);
        host.config.join = vec!["127.0.0.9".into()];
        let refusal = Daemon::start(&host.config).unwrap_err().to_string();
        let cause = format!("cannot join 127.0.0.9: its transport, {transport}, cannot carry");
        assert!(refusal.contains(&cause), "{refusal}");
    }
}

#[test]
fn a_master_from_before_the_key_is_not_called_on_roce() {
    let mut plain = with_rules(&[&for_all("roce")]);
    let mut host = with_rules(&[&format!("{}=roce", plain.ip())]);
    (plain.config.priority, host.config.join) = (15, vec![plain.ip().to_string()]);
    plain.start();
    host.start();
    wait_until(|| host.nodes_up().len() == 2);
    (host.config.keys, host.config.join) = (key(1), Vec::new());
    host.restart();
    wait_until(|| {
        host.log()
            .contains("has a transport that cannot carry the cluster key")
    });
    wait_until(|| host.counter("subnet_is_master") == 1);
    assert_eq!(host.counter("subnet_mads_received"), 0);
}

#[test]
fn a_kernel_speaks_only_under_its_own_address() {
    let (mut kernel, mut host) = IbKernel::beside_a_host();
    let mut member = keyed(&[], 1);
    host.config.keys = key(1);
    host.restart();
    member.start();
    let socket = host.bind(7);
    assert_reaches(&member.bind(5000), &socket);

    let (source, sound) = (member.ip(), kernel.hello(4, 1));
    let rejected = Seen::Closed(CloseReason::Rejected([0; _]));
    assert_eq!(kernel.call(Hello { source, ..sound }), rejected);
    kernel.connect();
    kernel.send_datagram(1, 0, 7, b"plain");
    kernel.await_acknowledgement(1);
    assert_eq!(socket.recv_from(&mut [0; 8]).unwrap(), (5, kernel.at(5000)));
}
