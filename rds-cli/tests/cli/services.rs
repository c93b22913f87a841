//! Sending to a name.

use std::io::Write;

use serde_json::json;
use system_tests::{Node, Process, Signal, random_loopback, run, wait_until};

use crate::cluster::listing;
use crate::{bind, cluster, echo_on, joining, node};

fn wait_until_no_service(node: &Node) {
    wait_until("the name has gone", || {
        node.cluster().services().unwrap().is_empty()
    });
}

#[test]
fn each_name_of_a_socket_is_listed_and_reaches_it_until_it_closes() {
    let [a, b, c] = cluster();
    let mut recv = b.listen(&[
        "recv",
        "4000",
        "--service",
        "db",
        "--service",
        "log",
        "--count",
        "3",
    ]);
    let listed = listing(&c, &["services"]);
    let names: Vec<_> = listed.iter().map(|service| &service["name"]).collect();
    assert_eq!(names, ["db", "log"]);
    assert_eq!(listed[0]["addr"], b.dest(4000));
    let table = run(&mut a.cli(&["services"])).succeeds().text();
    assert!(
        table.contains(&format!("\nlog      {}", b.dest(4000))),
        "{table}"
    );

    for dest in [
        "service/db",
        "service/log",
        &format!("service/db@{}", b.addr()),
    ] {
        let receipt = run(&mut c.cli(&["send", dest, "hi", "--json"]))
            .succeeds()
            .json();
        assert_eq!(receipt, json!({"to": dest, "delivered": 1, "bytes": 2}));
    }
    assert_eq!(recv.finish().succeeds().text(), "hi\nhi\nhi\n");
    wait_until_no_service(&c);
}

#[test]
fn unknown_name_says_where_it_was_looked_for() {
    let [a, b] = cluster();
    run(&mut b.cli(&["send", "service/db", "hello"]))
        .exits(1)
        .says(&[
            "unknown service",
            "in the cluster",
            "db",
            "rds-cli services",
        ]);
    run(&mut b.cli(&["send", &format!("service/db@{}", a.addr()), "hello"]))
        .exits(1)
        .says(&["unknown service", &format!("on {}", a.addr())]);
}

#[test]
fn silent_host_is_not_taken_for_an_unknown_name() {
    let host = random_loopback();
    run(&mut node().cli(&["send", &format!("service/db@{host}"), "hello"]))
        .exits(1)
        .says(&["has not been found yet", &format!("{host} does not answer")]);
}

#[test]
fn name_at_a_host_needs_no_master() {
    let absent = random_loopback();
    let (a, b) = (joining(absent, &[]), joining(absent, &[]));
    let mut recv = b.listen(&["recv", "0", "--service", "db", "--count", "1"]);
    run(&mut a.cli(&["send", &format!("service/db@{}", b.addr()), "hello"])).succeeds();
    assert_eq!(recv.finish().succeeds().text(), "hello\n");
}

#[test]
fn second_holder_is_refused_and_never_says_that_it_listens() {
    let [a, b] = cluster();
    let _first = a.listen(&["recv", "4000", "--service", "db"]);
    for node in [&a, &b] {
        let refused = run(&mut node.cli(&["recv", "0", "--service", "db"]))
            .exits(1)
            .says(&["cannot register service/db", &a.dest(4000)]);
        assert!(!refused.stderr.contains("listening on"));
    }
}

#[test]
fn stream_of_lines_waits_for_a_name_that_is_moving_and_follows_it() {
    let [a, b, c] = cluster();
    let holder = |node: &Node| node.listen(&["recv", "0", "--service", "db"]);
    let mut first = holder(&b);
    let mut send = Process::spawn(&mut a.cli(&["send", "service/db", "--timeout", "60s"]));
    let mut stdin = send.take_stdin();
    stdin.write_all(b"one\n").unwrap();
    first.wait_for_stdout("one\n");

    first.stop(Signal::TERM).succeeds();
    wait_until_no_service(&a);
    stdin.write_all(b"two\n").unwrap();
    send.wait_for_stderr("it has not been found yet");
    let mut second = holder(&c);
    stdin.write_all(b"three\n").unwrap();
    drop(stdin);
    send.finish().succeeds();
    assert_eq!(second.stop(Signal::TERM).succeeds().text(), "two\nthree\n");
}

#[test]
fn line_that_the_old_holder_refuses_is_reported_and_does_not_end_the_stream() {
    let [a, mut b] = cluster();
    let mut first = b.listen(&["recv", "4000", "--service", "db"]);
    let mut send = Process::spawn(&mut a.cli(&["send", "service/db"]));
    let mut stdin = send.take_stdin();
    stdin.write_all(b"one\n").unwrap();
    first.wait_for_stdout("one\n");

    // With its daemon stopped, the holder dies unnoticed.
    b.daemon.signal(Signal::STOP);
    first.kill();
    stdin.write_all(b"two\n").unwrap();
    send.wait_for_stderr(&format!("the host of {}", b.dest(4000)));
    b.daemon.kill();
    b.restart();
    send.wait_for_stderr("not delivered to service/db");

    wait_until_no_service(&a);
    let mut second = a.listen(&["recv", "0", "--service", "db", "--count", "1"]);
    stdin.write_all(b"three\n").unwrap();
    drop(stdin);
    assert_eq!(second.finish().succeeds().text(), "three\n");
    let cause = format!("1 datagram for service/db at {}: refused", b.dest(4000));
    send.finish()
        .exits(1)
        .says(&["1 of 3 datagrams to service/db failed", &cause]);
}

#[test]
fn reply_comes_from_whoever_has_the_name() {
    let [a, b] = cluster();
    let server = bind(&b, 0);
    server.register_service("echo").unwrap();
    echo_on(server);
    let mut send = Process::spawn(&mut a.cli(&["send", "service/echo", "--reply"])).feed("1\n2\n");
    assert_eq!(send.finish().succeeds().text(), "1\n2\n");
}

#[test]
fn bench_finds_its_server_by_name() {
    let [a, b] = cluster();
    let _server = b.listen(&["bench", "serve", "0", "--service", "bench"]);
    let args = [
        "bench",
        "pingpong",
        "service/bench",
        "--duration",
        "50ms",
        "--json",
    ];
    assert!(run(&mut a.cli(&args)).succeeds().json()["messages"].as_u64() > Some(0));
}
