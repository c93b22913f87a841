//! Daemons that reach each other over TCP.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;

use rds_daemon::Daemon;
use rds_sock::{DaemonClient, Event, MAX_DATAGRAM_BYTES};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

/// With this rule a daemon has no UDP socket at all.
const ALL_TCP: &str = "0.0.0.0/0=tcp";

fn with_rules(rules: &[&str]) -> Host {
    let mut host = Host::down();
    host.config.peers = rules.iter().map(|rule| rule.parse().unwrap()).collect();
    host
}

fn started<const N: usize>() -> [Host; N] {
    let mut hosts = [(); N].map(|()| with_rules(&[ALL_TCP]));
    hosts.iter_mut().for_each(Host::start);
    hosts
}

#[test]
fn datagrams_of_every_size_go_both_ways_without_udp() {
    let [here, there] = started();
    assert!(UdpSocket::bind(here.at(here.config.port)).is_ok());
    let (a, b) = (here.bind(7), there.bind(7));
    for len in [0, 1, 9_000, 16_383, 16_384, 70_000, MAX_DATAGRAM_BYTES] {
        for (from, to) in [(&a, &b), (&b, &a)] {
            let bytes = payload(len as u64, len);
            send(from, &bytes, to.local_addr());
            assert!(recv(to) == bytes, "{len}");
            flush(from);
        }
    }
    assert!(here.counter("tcp_bytes_sent") > MAX_DATAGRAM_BYTES as u64);
    assert_eq!(here.counter("peer_protocol_errors"), 0);
}

#[test]
fn a_stream_is_whole_and_in_order_across_restarts_of_either_side() {
    const DATAGRAMS: u64 = 6_000;
    let mut hosts = started::<2>();
    let (sender, receiver) = (hosts[0].bind(7), hosts[1].bind(7));
    let datagram = |number: u64| payload(number, (number * 37 % 20_000) as usize);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..DATAGRAMS {
                send(&sender, &datagram(number), receiver.local_addr());
            }
            flush(&sender);
        });
        for number in 0..DATAGRAMS {
            if number % 1000 == 500 {
                hosts[(number / 1000 % 2) as usize].restart();
            }
            assert!(recv(&receiver) == datagram(number), "{number}");
        }
    });
    assert_reaches(&sender, &receiver);
}

#[test]
fn a_cluster_has_names_groups_and_news_with_one_member_on_tcp_alone() {
    let mut remote = with_rules(&[ALL_TCP]);
    let rule = format!("{}=tcp", remote.ip());
    let (mut master, mut near) = (with_rules(&[&rule]), with_rules(&[&rule]));
    master.config.priority = 15;
    let seed = master.ip().to_string();
    for host in [&mut master, &mut near, &mut remote] {
        host.config.join = vec![seed.clone()];
        host.start();
    }
    wait_until(|| master.nodes_up().len() == 3);

    let (server, client) = (remote.service("ledger"), near.bind(0));
    send(&client, b"by name", "service/ledger");
    assert_eq!(recv(&server), b"by name");
    let members = [&master, &remote].map(|host| host.member("news"));
    send(&client, b"to all", "group/news");
    assert!(members.iter().all(|member| recv(member) == b"to all"));
    assert!(near.counter("packets_sent") > 0 && near.counter("tcp_bytes_sent") > 0);

    let watcher = near.bind(0);
    drop((server, members));
    wait_until(|| {
        let mut directory = near.directory();
        directory.services().unwrap().is_empty() && directory.groups().unwrap().is_empty()
    });
    watcher.watch_cluster(true).unwrap();
    let down = Event::NodeDown(remote.ip());
    remote.stop();
    wait_until(|| next_event(&watcher) == down);
}

#[test]
fn a_name_is_looked_up_at_a_host_of_no_common_cluster() {
    let [here, there] = started();
    let (server, client) = (there.service("ledger"), here.bind(0));
    send(
        &client,
        b"hello",
        format!("service/ledger@{}", there.ip()).as_str(),
    );
    assert_eq!(recv(&server), b"hello");
    assert!(there.counter("tcp_lookups_answered") > 0);
}

#[test]
fn a_stranger_to_the_protocol_is_logged_and_harms_nobody() {
    let [here, there] = started();
    let (a, b) = (here.bind(7), there.bind(7));
    assert_reaches(&a, &b);
    let failed = here.counter("connections_failed");
    let mut stranger = TcpStream::connect(here.at(here.config.port)).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n").unwrap();
    here.await_counter("tcp_wrong_preambles", 1);
    assert!(here.log().contains("its preamble is wrong"));
    assert_reaches(&b, &a);
    assert_eq!(here.counter("connections_failed"), failed);
}

#[test]
fn without_descriptors_old_peers_are_served_and_new_ones_wait() {
    in_own_process(|| {
        let [here, there, late] = started();
        let sockets = [&here, &there, &late].map(|host| host.bind(7));
        assert_reaches(&sockets[1], &sockets[0]);
        let mut client = DaemonClient::connect(Some(here.socket_path())).unwrap();
        let mut accept_errors = || {
            let mut counters = client.info().unwrap().counters.into_iter();
            (counters.find(|counter| counter.name == "tcp_accept_errors"))
                .unwrap()
                .value
        };
        assert_eq!(accept_errors(), 0);
        let caller = rustix::net::socket(
            rustix::net::AddressFamily::INET,
            rustix::net::SocketType::STREAM,
            None,
        );
        let limit = Rlimit {
            current: Some(3),
            ..getrlimit(Resource::Nofile)
        };
        let before = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, limit).unwrap();
        assert!(File::open("/dev/null").is_err());

        rustix::net::connect(caller.as_ref().unwrap(), &here.at(here.config.port)).unwrap();
        send(&sockets[2], b"at last", here.at(7));
        wait_until(|| accept_errors() > 1);
        assert_reaches(&sockets[1], &sockets[0]);
        setrlimit(Resource::Nofile, before).unwrap();
        assert_eq!(recv(&sockets[0]), b"at last");
    });
}

#[test]
fn bad_rules_and_a_taken_port_are_refused_at_the_start() {
    let refusal = |host: &Host| Daemon::start(&host.config).unwrap_err().to_string();
    assert!(refusal(&with_rules(&["::1=tcp"])).contains("different IP versions"));
    assert!(refusal(&with_rules(&[ALL_TCP, "0.0.0.0/0=udp"])).contains("the same prefix"));
    let host = with_rules(&[ALL_TCP]);
    let _taken = TcpListener::bind(host.at(host.config.port)).unwrap();
    assert!(refusal(&host).contains("that TCP port is in use"));
}
