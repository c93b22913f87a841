//! Faults on the way to another host.

use std::io::Write;
use std::net::TcpListener;
use std::thread;

use rds_proto::local::SessionState;
use rds_proto::session::Rejection;
use rds_sock::{DaemonClient, Error};
use system_tests::{Diagnosis, KeyFile, Node, Process, concurrently, random_loopback, wait_until};

use super::impostor::Impostor;
use super::node_with;
use crate::{binaries, bind, node};

const TCP: [&str; 2] = ["--peer", "0.0.0.0/0=tcp"];

#[test]
fn nothing_listening_over_every_transport() {
    for (transport, port) in [
        ("udp", "UDP port 16385"),
        ("tcp", "TCP port 16385"),
        ("roce", "UDP port 4791"),
        ("linux-tcp", "TCP port 16385"),
    ] {
        let a = node_with(&["--peer", &format!("0.0.0.0/0={transport}")]);
        Diagnosis::of_way(&a, random_loopback()).is_fault("nothing_listening", port);
    }
}

#[test]
fn wrong_key_or_key_on_one_side_only() {
    let keys = [(); 2].map(|()| KeyFile::generate(&binaries()));
    let over = |transport: &[&str]| {
        let [a, b] = (keys.each_ref()).map(|key| node_with(&[transport, &key.args()].concat()));
        let plain = node_with(transport);
        let is = |from: &Node, to: &Node, words: &str| {
            Diagnosis::of_way(from, to.addr()).is_fault("wrong_key", words);
        };
        concurrently(&[
            &|| is(&a, &b, &keys[0].fingerprint()),
            &|| is(&a, &plain, "has no cluster key"),
            &|| is(&plain, &b, "this host has none"),
        ]);
    };
    concurrently(&[&|| over(&[]), &|| over(&TCP)]);
}

#[test]
fn wrong_cluster_and_no_stale_alarm_once_it_is_cured() {
    let (a, b) = (node_with(&["--cluster", "red"]), node());
    let sender = bind(&a, 0);
    sender.send_to(b"", (b.addr(), 0)).unwrap();
    wait_until("the session has failed", || {
        (a.status().sessions.iter()).any(|it| it.last_error.is_some())
    });
    Diagnosis::of_way(&a, b.addr()).is_fault("wrong_cluster", "\"red\"");
    Diagnosis::of_way(&b, a.addr()).is_fault("wrong_cluster", "this host is not");
    Diagnosis::of(&a).is_fault("wrong_cluster", &b.addr().to_string());

    let addr = b.addr();
    drop(b);
    let _cured = Node::on_loopback(&binaries(), addr, &["--cluster", "red"]);
    Diagnosis::of_way(&a, addr).is_clean();
    Diagnosis::of(&a).is_clean();
}

#[test]
fn other_version_of_the_session_or_the_transport() {
    let (newest, oldest) = (9, 8);
    let (a, newer) = (
        node(),
        Impostor::rejecting(Rejection::Version { newest, oldest }),
    );
    Diagnosis::of_way(&a, newer.addr).is_fault("version_mismatch", "session versions 8 to 9");
    let newer = Impostor::of_transport_version(7);
    Diagnosis::of_way(&a, newer.addr).is_fault("version_mismatch", "transport version 7");

    let (a, addr) = (node_with(&TCP), random_loopback());
    let listener = TcpListener::bind((addr, 16385)).unwrap();
    let answering = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"\x06RDS").unwrap();
        stream
    });
    Diagnosis::of_way(&a, addr).is_fault("version_mismatch", "transport version 6");
    answering.join().unwrap();
}

#[test]
fn host_that_answers_and_takes_no_session() {
    let (a, peer) = (node(), Impostor::answering_only_trials());
    Diagnosis::of_way(&a, peer.addr).is_clean();
    let sender = bind(&a, 0);
    sender.send_to(b"hello", (peer.addr, 4000)).unwrap();
    Diagnosis::of_way(&a, peer.addr).is_fault("session_down", "could not read the request");
}

#[test]
fn host_outside_the_allow_list_is_sent_nothing_and_one_that_has_us_outside_hangs_up() {
    let others = ["--allow", "127.0.0.1"];
    let (guarded, b) = (node_with(&others), node());
    Diagnosis::of_way(&guarded, b.addr()).is_fault("not_allowed", "--allow");
    assert_eq!(b.counter("packets_received"), 0);

    let (a, guarded) = (node_with(&TCP), node_with(&[TCP, others].concat()));
    Diagnosis::of_way(&a, guarded.addr()).is_fault("call_refused", "without a word");
}

#[test]
fn alternate_address_and_one_that_is_no_hosts() {
    let alternate = random_loopback().to_string();
    let (a, b) = (node(), node_with(&["--addr", &alternate]));
    let diagnosis = Diagnosis::of_way(&a, &alternate);
    let finding = diagnosis.is_fault("alternate_address", &b.addr().to_string());
    assert_eq!(finding["command"], format!("rds-cli doctor {}", b.addr()));
    Diagnosis::of_way(&a, "::1").is_fault("no_route", "one is IPv4 and one IPv6");
}

#[test]
fn many_bad_peers_are_summed_up_and_one_that_nothing_waits_for_is_only_advice() {
    let a = node_with(&["--down-after", "100ms"]);
    let ping = [
        "ping",
        &random_loopback().to_string(),
        "-c",
        "1",
        "-W",
        "300ms",
    ];
    Process::spawn(&mut a.cli(&ping)).finish().exits(1);
    wait_until("the ping is given up", || {
        let session = &a.status().sessions[0];
        session.state == SessionState::Down && session.queued_bytes == 0
    });
    Diagnosis::of(&a).is_advice("nothing_listening", "is closed");

    let sender = bind(&a, 0);
    for _ in 0..40 {
        sender.send_to(b"hello", (random_loopback(), 4000)).unwrap();
    }
    wait_until("all have sessions", || a.status().sessions.len() == 41);
    let diagnosis = Diagnosis::of(&a);
    let troubles = diagnosis.troubles();
    let (rest, examined) = troubles.split_last().unwrap();
    assert!(examined.iter().all(|it| it["cause"] == "nothing_listening"));
    assert_eq!(
        (examined.len(), &rest["cause"]),
        (12, &"session_down".into())
    );
    assert!(rest["message"].to_string().contains("28 hosts"), "{rest}");
}

#[test]
fn user_cannot_have_hosts_examined_without_limit() {
    let (a, b) = (node_with(&["--allow", "127.0.0.1"]), random_loopback());
    let mut client = DaemonClient::connect(Some(&a.socket())).unwrap();
    assert!(matches!(client.examine(a.addr()), Err(Error::Forbidden(_))));
    let refusal = (0..1000).find_map(|_| client.examine(b).err());
    assert!(matches!(refusal, Some(Error::Exhausted(_))), "{refusal:?}");
    // The command waits its turn.
    Diagnosis::of_way(&a, b).is_fault("not_allowed", "--allow");
}
