//! Daemons that reach each other over TCP.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};

use rds_daemon::Daemon;
use rds_sock::{DaemonClient, MAX_DATAGRAM_BYTES};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::carriers::*;
use crate::support::*;

#[test]
fn datagrams_of_every_size_go_both_ways_without_udp() {
    let hosts = started("tcp");
    assert!(UdpSocket::bind(hosts[0].at(hosts[0].config.port)).is_ok());
    exchange_every_size(&hosts);
    assert!(hosts[0].counter("tcp_bytes_sent") > MAX_DATAGRAM_BYTES as u64);
}

#[test]
fn a_stream_is_whole_and_in_order_across_restarts_of_either_side() {
    stream_across_restarts("tcp");
}

#[test]
fn a_cluster_has_names_groups_and_news_with_one_member_on_tcp_alone() {
    run_a_cluster_with_one_member_on("tcp", "tcp_bytes_sent");
}

#[test]
fn a_name_is_looked_up_at_a_host_of_no_common_cluster() {
    look_up_a_name_without_a_cluster("tcp");
}

#[test]
fn a_stranger_to_the_protocol_is_logged_and_harms_nobody() {
    let [here, there] = started("tcp");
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
        let [here, there, late] = started("tcp");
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
    assert!(refusal(&with_rules(&[&for_all("tcp"), "0.0.0.0/0=udp"])).contains("the same prefix"));
    let host = with_rules(&[&for_all("tcp")]);
    let _taken = TcpListener::bind(host.at(host.config.port)).unwrap();
    assert!(refusal(&host).contains("that TCP port is in use"));
}
