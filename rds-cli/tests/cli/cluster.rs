//! Joining, and the commands that show the cluster.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;

use serde_json::{Value, json};
use system_tests::{Node, Process, Signal, random_loopback, run, wait_for_cluster};

use crate::{binaries, cluster, joining, node};

pub fn listing(node: &Node, args: &[&str]) -> Vec<Value> {
    let listed = run(node.cli(args).arg("--json")).succeeds().json();
    listed.as_array().expect("a listing is an array").clone()
}

fn watch(node: &Node, args: &[&str]) -> Process {
    let mut watch = Process::spawn(node.cli(&["watch"]).args(args));
    watch.wait_for_stderr("watching the cluster");
    watch
}

#[test]
fn lone_node_is_its_own_master_and_says_why_its_lists_are_empty() {
    let a = node();
    let [only] = &listing(&a, &["nodes"])[..] else {
        panic!("not one node");
    };
    assert_eq!(only["addr"], a.addr().to_string());
    assert_eq!((&only["up"], &only["master"]), (&json!(true), &json!(true)));
    assert!((1..0xc000).contains(&only["lid"].as_u64().unwrap()));

    for (command, advice) in [("services", "--service NAME"), ("groups", "--group NAME")] {
        assert!(listing(&a, &[command]).is_empty());
        let text = run(&mut a.cli(&[command])).succeeds().text();
        assert!(text.starts_with("No ") && text.contains(advice), "{text}");
    }
}

#[test]
fn hosts_with_one_command_line_elect_one_master_and_get_distinct_lids() {
    let addrs = [(); 3].map(|()| random_loopback());
    let [first, second, _] = addrs.map(|addr| addr.to_string());
    let args = ["--join", &first, "--join", &second, "--cluster", "blue"];
    let nodes = addrs.map(|addr| Node::on_loopback(&binaries(), addr, &args));

    let guid = |node: &&Node| {
        let mut own = None;
        system_tests::wait_until("the node is listed", || {
            own = node.cluster().node_by_gid(node.addr()).ok().flatten();
            own.is_some()
        });
        own.unwrap().ports[0].guid
    };
    wait_for_cluster(&nodes.each_ref(), nodes.iter().min_by_key(guid).unwrap());
    let listed = listing(&nodes[2], &["nodes"]);
    let lids: BTreeSet<_> = listed.iter().map(|node| node["lid"].as_u64()).collect();
    assert_eq!(lids.len(), 3);
    assert_eq!(
        listed.iter().filter(|node| node["master"] == true).count(),
        1
    );
}

#[test]
fn seed_may_be_a_dns_name() {
    // Everybody has 127.0.0.1, so the port is what keeps this test to itself.
    let free = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = free.local_addr().unwrap().port().to_string();
    drop(free);
    let start = |addr, priority| {
        let args = [
            "--join",
            "localhost",
            "--port",
            &port,
            "--priority",
            priority,
        ];
        Node::on_loopback(&binaries(), addr, &args)
    };
    let (a, b) = (
        start(Ipv4Addr::LOCALHOST.into(), "1"),
        start(random_loopback(), "2"),
    );
    wait_for_cluster(&[&a, &b], &b);
    assert_eq!(listing(&b, &["nodes", "localhost"])[0]["addr"], "127.0.0.1");
}

#[test]
fn absent_seed_is_named_by_each_command_and_joined_when_it_comes_up() {
    let seed = random_loopback();
    let a = joining(seed, &[]);
    let asking = [
        &["nodes"][..],
        &["services"],
        &["groups"],
        &["watch"],
        &["send", "service/db", "hello"],
        &["send", "group/g", "hello"],
        &["recv", "0", "--group", "g"],
    ];
    for mut command in asking.map(|args| Process::spawn(&mut a.cli(args))) {
        let said = ["no master is reachable", &seed.to_string(), "--join"];
        let failed = command.finish().exits(1).says(&said);
        assert!(!failed.stderr.contains("listening on"), "{failed:?}");
    }

    run(&mut a.cli(&["paths", &seed.to_string()]))
        .succeeds()
        .says(&["no master"]);

    let late = Node::on_loopback(&binaries(), seed, &["--priority", "15"]);
    wait_for_cluster(&[&a, &late], &late);
}

#[test]
fn timeout_bounds_the_wait_for_a_master() {
    let a = joining(random_loopback(), &[]);
    let asking = [
        (
            &["send", "service/db", "hello"][..],
            "look-up of a name (service/db)",
        ),
        (&["send", "group/g", "hello"], "look-up of a name (group/g)"),
        (&["recv", "0", "--group", "g"], "cannot join group/g"),
        (&["watch"], "cannot watch the cluster"),
    ];
    let start = |(args, said)| {
        (
            Process::spawn(a.cli(args).args(["--timeout", "200ms"])),
            said,
        )
    };
    for (mut command, said) in asking.map(start) {
        command.finish().exits(1).says(&["timed out", said]);
    }
}

#[test]
fn signal_ends_the_wait_for_a_master() {
    let a = joining(random_loopback(), &[]);
    let mut waiting = [&["recv", "0", "--group", "g"][..], &["watch"]]
        .map(|args| Process::spawn(&mut a.cli(args)));
    system_tests::wait_until("both are bound", || a.status().sockets.len() == 2);
    for command in &mut waiting {
        assert_eq!(command.stop(Signal::TERM).stderr, "");
    }
}

#[test]
fn cluster_names_keep_hosts_apart() {
    let named = |name| ["--cluster", name, "--priority", "15"];
    let blue = Node::on_loopback(&binaries(), random_loopback(), &named("blue"));
    let member = joining(blue.addr(), &["--cluster", "blue"]);
    let strangers = [
        joining(blue.addr(), &named("green")),
        joining(blue.addr(), &[]),
    ];
    for stranger in &strangers {
        run(&mut stranger.cli(&["nodes"])).exits(1).says(&[
            "no master",
            &blue.addr().to_string(),
            "another cluster",
        ]);
    }
    wait_for_cluster(&[&blue, &member], &blue);
    assert_eq!(listing(&blue, &["nodes"]).len(), 2);
}

#[test]
fn wrong_cluster_options_are_wrong_usage() {
    for (args, advice) in [
        (["--priority", "16"], "15"),
        (["--cluster", "a b"], "cannot hold"),
        (["--join", "db1:16385"], "without a port"),
    ] {
        run(Command::new(binaries().rdsd)
            .args(["--socket", "/nonexistent/rds.sock"])
            .args(args))
        .exits(2)
        .says(&[advice]);
    }
}

#[test]
fn one_node_is_found_by_address_gid_name_or_lid() {
    let [a, b] = cluster();
    let (addr, lid) = (b.addr().to_string(), a.lids()[&b.addr()]);
    for args in [
        &["nodes", &addr][..],
        &["nodes", &format!("::ffff:{addr}")],
        &["nodes", "--lid", &lid.to_string()],
        &["nodes", "--lid", &format!("{lid:#x}")],
    ] {
        let found = listing(&a, args);
        assert_eq!(found.len(), 1);
        assert_eq!(
            (&found[0]["addr"], &found[0]["lid"]),
            (&json!(addr), &json!(lid))
        );
    }

    let table = run(&mut a.cli(&["nodes", &addr])).succeeds().text();
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..3], [&addr, &lid.to_string(), "up"]);

    // Both run on this machine, and so go by its name.
    let name = listing(&a, &["nodes"])[0]["description"].clone();
    assert!(!listing(&a, &["nodes", name.as_str().unwrap()]).is_empty());

    let stranger = random_loopback().to_string();
    for args in [&["nodes", &stranger][..], &["nodes", "--lid", "0"]] {
        run(&mut a.cli(args))
            .exits(1)
            .says(&["no node of the cluster", "hint: "]);
    }
}

#[test]
fn paths_has_both_lids_and_shows_the_path_in_use() {
    let [a, b] = cluster();
    let (host, lids) = (b.addr().to_string(), a.lids());
    run(&mut a.cli(&["ping", &host, "-c", "1"])).succeeds();
    let [path] = &listing(&a, &["paths", &host])[..] else {
        panic!("not one path");
    };
    let expected = json!({
        "local": a.addr(), "remote": host, "local_lid": lids[&a.addr()],
        "remote_lid": lids[&b.addr()], "mtu": path["mtu"], "active": true, "armed": false,
    });
    assert_eq!(*path, expected);
    assert!(path["mtu"].as_u64().unwrap() >= 1280);
    let table = run(&mut a.cli(&["paths", &host])).succeeds().text();
    assert!(
        table.contains("\nprimary") && table.ends_with("active\n"),
        "{table}"
    );
}

#[test]
fn watch_tells_each_change_at_once_in_text_and_in_json() {
    let [a, b] = cluster();
    let mut text = watch(&a, &[]);
    let mut objects = watch(&b, &["--json", "--count", "4"]);

    let mut c = joining(a.addr(), &[]);
    let addr = c.addr();
    text.wait_for_stdout("up\n");
    let mut member = c.listen(&["recv", "0", "--group", "news"]);
    text.wait_for_stdout("created\n");
    member.kill();
    text.wait_for_stdout("deleted\n");
    c.daemon.kill();
    text.wait_for_stdout("down\n");

    assert_eq!(
        text.stop(Signal::INT).succeeds().text(),
        format!("node {addr} up\ngroup news created\ngroup news deleted\nnode {addr} down\n")
    );
    let mgid = "news".parse::<rds_sock::Group>().unwrap().mgid();
    assert_eq!(
        objects.finish().succeeds().json_lines(),
        [
            json!({"type": "node_up", "addr": addr}),
            json!({"type": "group_created", "name": "news", "mgid": mgid}),
            json!({"type": "group_deleted", "name": "news", "mgid": mgid}),
            json!({"type": "node_down", "addr": addr}),
        ]
    );
    assert_eq!(listing(&b, &["nodes", &addr.to_string()])[0]["up"], false);
}

#[test]
fn watch_fails_only_if_its_time_ends_short_of_the_count() {
    let a = node();
    let quiet = watch(&a, &["--timeout", "1s"]);
    watch(&a, &["--timeout", "1s", "--count", "1"])
        .finish()
        .exits(1)
        .says(&["received 0 of 1 change", "timeout of 1s"]);
    assert_eq!({ quiet }.finish().succeeds().text(), "");
}

#[test]
fn watch_outlives_its_daemon_and_says_that_it_may_have_missed_changes() {
    let mut a = node();
    let mut watch = watch(&a, &[]);
    a.daemon.kill();
    watch.wait_for_stderr("waiting for the daemon");
    a.restart();
    watch.wait_for_stderr("may have been missed");
    let _member = a.listen(&["recv", "0", "--group", "news"]);
    watch.wait_for_stdout("group news created\n");
}
