//! Steering a daemon that runs: its log, its sessions, and what it tells systemd.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use serde_json::{Value, json};
use system_tests::{
    Node, PATIENCE, Process, Signal, Sizes, Stream, random_loopback, run, wait_until,
};

use crate::{binaries, bind, name_of, node, private_file};

fn level(node: &Node) -> String {
    run(&mut node.cli(&["log-level"])).succeeds().text()
}

#[test]
fn the_level_changes_by_command_and_by_reload_and_json_keeps_fields_apart() {
    let config = private_file("log-format = ' JSON '\nlog-level = 'Warning'");
    let mut a = Node::on_loopback(
        &binaries(),
        random_loopback(),
        &["--config", name_of(&config)],
    );
    assert_eq!(level(&a), "warn\n");
    let _unlogged = bind(&a, 7);
    let set = run(&mut a.cli(&["--json", "log-level", "DEBUG"])).succeeds();
    assert_eq!(set.json(), json!({ "level": "debug" }));
    let _logged = bind(&a, 8);
    a.daemon.wait_for_stderr("socket bound");

    fs::write(&config, "log-format = 'text'\nlog-level = 'info'").unwrap();
    assert!(a.try_reload().contains("restart can change log-format"));
    assert_eq!(level(&a), "debug\n");
    fs::write(&config, "log-format = 'json'\nlog-level = 'info'").unwrap();
    a.reload();
    wait_until("the level changes", || level(&a) == "info\n");
    run(&mut a.cli(&["log-level", "loud"])).exits(2);

    let log = a.daemon.stop(Signal::TERM).succeeds().stderr;
    let entries = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let binds = Vec::from_iter(entries.filter(|entry| entry["message"] == "socket bound"));
    let [bind] = &binds[..] else { panic!("{log}") };
    assert_eq!(
        (&bind["level"], &bind["port"]),
        (&json!("debug"), &json!(8))
    );
    assert!(bind["time"].as_str().unwrap().ends_with('Z'));
}

#[test]
fn a_failure_to_start_is_an_entry_of_a_json_log() {
    let (a, mut rdsd) = (node(), Command::new(binaries().rdsd));
    rdsd.args(["--log-format", "json", "--addr", &a.addr().to_string()]);
    let failed = run(rdsd.arg("--socket").arg(a.socket())).exits(1);
    let entry: Value = serde_json::from_str(&failed.stderr).unwrap();
    assert_eq!(entry["level"], "error");
}

#[test]
fn a_reset_opens_a_new_connection_and_loses_nothing() {
    let (a, b) = (node(), node());
    let peer = b.addr().to_string();
    (run(&mut a.cli(&["reset", &peer])).exits(1)).says(&["no session with", &peer]);
    let stream = Stream::start(&a, &b, Sizes::UpTo(3000));
    for _ in 0..3 {
        stream.wait_for_fresh_datagram();
        let before = a.session_with(&b).connections;
        run(&mut a.cli(&["reset", &peer])).succeeds();
        wait_until("it connects", || a.session_with(&b).connections > before);
    }
    stream.finish();
    assert!(a.daemon.stderr().contains("session reset by hand"));
}

#[test]
fn a_command_waits_a_moment_for_a_daemon_that_is_starting() {
    let mut a = node();
    a.daemon.kill();
    let mut recv = Process::spawn(&mut a.cli(&["recv", "4000"]));
    a.restart();
    recv.wait_for_stderr("listening on");
}

#[test]
fn systemd_hears_of_readiness_and_of_reloads_and_its_watchdog_is_fed() {
    let (directory, addr) = (tempfile::tempdir_in("/dev/shm").unwrap(), random_loopback());
    let [socket, notify] = ["rds.sock", "notify"].map(|name| directory.path().join(name));
    let systemd = UnixDatagram::bind(&notify).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = |start: &str| loop {
        let mut buffer = [0; 1024];
        let len = systemd.recv(&mut buffer).unwrap();
        if buffer[..len].starts_with(start.as_bytes()) {
            break String::from_utf8(buffer[..len].into()).unwrap();
        }
    };
    let config = private_file(format!("addr = '{addr}'"));
    let mut rdsd = Command::new(binaries().rdsd);
    rdsd.envs([("NOTIFY_SOCKET", &notify), ("RDS_SOCKET", &socket)]);
    rdsd.env("WATCHDOG_USEC", "40000")
        .env_remove("WATCHDOG_PID");
    let daemon = Process::spawn(rdsd.args(["--config", name_of(&config)]));

    let ready = format!("READY=1\nSTATUS=serving {addr}, with no key\n");
    assert_eq!(hear("READY"), ready);
    assert!(socket.exists());
    (0..3).for_each(|_| drop(hear("WATCHDOG=1")));
    fs::write(&config, "nonsense").unwrap();
    daemon.signal(Signal::HUP);
    assert!(hear("RELOADING=1").contains("MONOTONIC_USEC="));
    assert!(hear("READY").contains("STATUS=not reloaded"));
}
