//! Faults of this host.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use rds_sock::DaemonClient;
use serde_json::json;
use system_tests::{
    Diagnosis, Node, Signal, Sizes, Stream, random_loopback, wait_for_cluster, wait_until,
};

use super::node_with;
use crate::{binaries, bind, cli, joining, name_of, node, private_file};

fn wait_until_congested(node: &Node) {
    wait_until("a port is congested", || {
        node.status().sockets.iter().any(|socket| socket.congested)
    });
}

#[test]
fn daemon_that_is_missing_killed_or_paused() {
    Diagnosis::by(cli(&[]), None).is_fault("no_daemon", "/nonexistent/rds.sock");

    let mut a = node();
    a.daemon.kill();
    Diagnosis::of(&a).is_fault("no_daemon", "stale socket");

    a.restart();
    a.daemon.signal(Signal::STOP);
    let diagnosis = Diagnosis::of_way(&a, random_loopback());
    let command = format!("sudo kill -CONT {}", a.daemon.pid());
    assert_eq!(
        diagnosis.is_fault("daemon_stuck", "paused")["command"],
        command
    );
    a.daemon.signal(Signal::CONT);
    Diagnosis::of(&a).is_clean();
}

#[test]
fn daemon_of_another_local_protocol() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rds.sock");
    let listener = UnixListener::bind(&path).unwrap();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; 8]).unwrap();
        stream.write_all(&[9, 0, 0, 0, 0, 0, 0, 0]).unwrap();
    });
    Diagnosis::by(cli(&["--socket", name_of(&path)]), None)
        .is_fault("version_mismatch", "local protocol version 9");
}

fn node_with_quota(quota: &str) -> Node {
    let uid = rustix::process::geteuid().as_raw();
    let config = private_file(format!("[quota.user.{uid}]\n{quota}"));
    node_with(&["--config", name_of(&config)])
}

#[test]
fn user_at_its_quota_of_sockets_and_past_it() {
    let a = node_with_quota("sockets = 3");
    let mut witness = DaemonClient::connect(Some(&a.socket())).unwrap();
    let mut settle = |count| {
        wait_until("earlier callers have gone", || {
            witness.info().unwrap().users[0].sockets == count
        })
    };
    settle(1);
    let _first = bind(&a, 0);
    Diagnosis::of(&a).is_clean();
    settle(2);
    let _second = bind(&a, 0);
    Diagnosis::of(&a).is_fault("user_at_quota", "quota of 3 sockets");
    settle(3);
    let _callers = [(); 8].map(|()| UnixStream::connect(a.socket()).unwrap());
    Diagnosis::of(&a).is_fault("daemon_busy", "quota of 3 sockets");
}

#[test]
fn user_at_its_quota_of_memory() {
    let a = node_with_quota("memory = '1 MiB'");
    let reader = bind(&a, 0);
    let _sender = a.overfill(reader.local_addr());
    wait_until("the user waits", || a.status().users[0].waiting);
    Diagnosis::of(&a).is_fault("user_at_quota", "memory quota of 1 MiB");
}

#[test]
fn congested_port_is_named_at_both_ends_and_its_owner_at_its_own() {
    let (a, b) = (node(), node());
    let reader = b.listen(&["recv", "4000"]);
    reader.signal(Signal::STOP);
    let _sender = a.overfill((b.addr(), 4000).into());
    wait_until_congested(&b);
    let ask_far = |host: Option<String>| {
        let diagnosis = Diagnosis::by(a.cli(&[]), host.as_deref());
        let far = diagnosis.is_fault("congested_port", "port 4000 on");
        let peer = json!(b.addr());
        assert_eq!([&far["peer"], &far["run_on"]], [&peer, &peer]);
    };
    thread::scope(|scope| {
        scope.spawn(|| ask_far(None));
        scope.spawn(|| ask_far(Some(b.addr().to_string())));
        let diagnosis = Diagnosis::of(&b);
        let near = diagnosis.is_fault("congested_port", "is not reading");
        let uid = rustix::process::geteuid().as_raw();
        assert_eq!(
            json!([near["port"], near["pid"], near["process"], near["uid"]]),
            json!([4000, reader.pid(), "rds-cli", uid])
        );
    });
}

#[test]
fn port_that_is_read_again_is_clean_at_once() {
    let (a, b) = (node(), node());
    let stream = Stream::unread(&a, &b, Sizes::Exactly(8000), 64 << 10);
    wait_until_congested(&b);
    stream.sink.resume();
    Diagnosis::of_way(&a, b.addr()).is_clean();
    Diagnosis::of(&b).is_clean();
    stream.finish();
}

#[test]
fn no_master_is_a_fault_of_the_host_and_only_advice_on_the_way_to_another() {
    let seed = random_loopback();
    let (a, b) = (joining(seed, &[]), node());
    thread::scope(|scope| {
        scope.spawn(|| _ = Diagnosis::of_way(&a, b.addr()).is_advice("no_master", "services"));
        let verdicts = [["advice", "nothing_listening"], ["fault", "no_master"]];
        let diagnosis = Diagnosis::of(&a);
        let troubles = diagnosis.troubles().into_iter();
        assert_eq!(
            Vec::from_iter(
                troubles.map(|it| [&it["severity"], &it["cause"]].map(|it| it.as_str().unwrap()))
            ),
            verdicts
        );
    });
    let master = Node::on_loopback(&binaries(), seed, &["--priority", "15"]);
    wait_for_cluster(&[&master, &a], &master);
    Diagnosis::of(&a).is_clean();
}

#[test]
fn a_host_to_join_that_is_kept_out_is_a_fault_though_each_side_has_a_master() {
    let addrs = [random_loopback(), random_loopback()];
    let [first, second] = addrs.map(|addr| addr.to_string());
    let start = |addr, cluster| {
        let args = ["--join", &first, "--join", &second, "--cluster", cluster];
        Node::on_loopback(&binaries(), addr, &args)
    };
    let (a, b) = (start(addrs[0], "blue"), start(addrs[1], "green"));
    wait_until("it is a master", || a.status().master.is_some());
    Diagnosis::of(&a).is_fault("wrong_cluster", &second);
    assert_eq!(a.info()["missing_seeds"], json!([second]));

    drop(b);
    Diagnosis::of(&a).is_advice("nothing_listening", &second);
    let _b = start(addrs[1], "blue");
    wait_until("they join", || a.status().missing_seeds.is_empty());
}
