use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::process::Command;

use rds_sock::RdsSocket;
use system_tests::{Node, Process, Signal, random_loopback, run, wait_until};
use tempfile::TempDir;

use crate::{binaries, cli, node};

/// `rdsd` with its files in `directory`, and its socket named by the environment.
fn rdsd(directory: &TempDir, args: &[&str]) -> Command {
    let mut command = Command::new(binaries().rdsd);
    command
        .env("RDS_SOCKET", directory.path().join("rds.sock"))
        .env_remove("RDS_LOG")
        .arg("--state-dir")
        .arg(directory.path().join("state"))
        .args(args);
    command
}

fn directory() -> TempDir {
    TempDir::new_in("/dev/shm").unwrap()
}

fn start(mut rdsd: Command, directory: &TempDir) -> Process {
    let mut daemon = Process::spawn(&mut rdsd);
    daemon.wait_until("ready", |_| directory.path().join("rds.sock").exists());
    daemon
}

fn free_udp_port(addr: IpAddr) -> std::io::Result<String> {
    Ok(UdpSocket::bind((addr, 0))?.local_addr()?.port().to_string())
}

fn assert_carries_a_datagram(node: &Node) {
    let mut recv = node.listen(&["recv", "4000", "--count", "1"]);
    run(&mut node.cli(&["send", &node.dest(4000), "hello"])).succeeds();
    assert_eq!(recv.finish().succeeds().text(), "hello\n");
}

#[test]
fn signal_is_a_clean_exit_that_removes_the_socket() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut a = node();
        a.daemon.stop(signal).succeeds();
        assert!(!a.socket().exists());
    }
}

#[test]
fn stale_socket_file_is_no_obstacle() {
    let mut a = node();
    a.daemon.stop(Signal::KILL);
    assert!(a.socket().exists());
    a.restart();
    assert_carries_a_datagram(&a);
}

#[test]
fn second_daemon_on_a_socket_fails_and_leaves_the_first_alone() {
    let (a, directory) = (node(), directory());
    let socket = a.socket().display().to_string();
    let args = [
        "--addr",
        &random_loopback().to_string(),
        "--socket",
        &socket,
    ];
    run(&mut rdsd(&directory, &args))
        .exits(1)
        .says(&[&socket, "hint:"]);
    assert_carries_a_datagram(&a);
}

#[test]
fn udp_port_in_use_is_named() {
    let (a, directory) = (node(), directory());
    let second = run(&mut rdsd(&directory, &["--addr", &a.addr().to_string()]));
    second.exits(1).says(&[&a.dest(16385), "in use", "hint:"]);
    assert!(!directory.path().join("rds.sock").exists());
}

#[test]
fn address_of_no_local_interface_is_named() {
    let started = run(&mut rdsd(
        &directory(),
        &["--addr", "192.0.2.77", "--insecure"],
    ));
    started.exits(1).says(&["192.0.2.77", "this host", "hint:"]);
}

#[test]
fn address_beyond_loopback_needs_a_key_or_insecure() {
    run(&mut rdsd(&directory(), &["--addr", "192.0.2.77"]))
        .exits(1)
        .says(&[
            "hint: make a cluster key with `rds-cli keygen",
            "--insecure",
        ]);
}

#[test]
fn addresses_that_one_node_cannot_have_together_are_refused() {
    let five = "127.9.0.1 127.9.0.2 127.9.0.3 127.9.0.4 127.9.0.5";
    for (addrs, flags, words) in [
        ("127.9.0.1 127.9.0.1", &[][..], "127.9.0.1 is given twice"),
        ("127.9.0.1 ::1", &[], "different IP versions"),
        ("127.9.0.1 192.0.2.77", &[], "add --insecure"),
        (
            "127.9.0.1 192.0.2.77",
            &["--insecure"],
            "cannot reach loopback",
        ),
        (
            "192.0.2.77 192.0.2.78",
            &["--insecure"],
            "not an address of this host",
        ),
        (five, &[], "at most 4"),
    ] {
        let directory = directory();
        let mut command = rdsd(&directory, flags);
        command.args(addrs.split(' ').flat_map(|addr| ["--addr", addr]));
        run(&mut command).exits(1).says(&[words]);
    }
}

#[test]
fn default_address_is_localhost_and_the_environment_names_the_socket() {
    let (directory, port) = (
        directory(),
        free_udp_port(Ipv4Addr::LOCALHOST.into()).unwrap(),
    );
    let _daemon = start(rdsd(&directory, &["--port", &port]), &directory);
    let mut ping = cli(&["ping", "localhost", "-c", "1", "-W", "1m"]);
    let pinged = run(ping.env("RDS_SOCKET", directory.path().join("rds.sock"))).succeeds();
    assert!(pinged.text().starts_with("answer 1 from 127.0.0.1 "));
}

#[test]
fn ipv6_loopback_is_served() {
    let addr = Ipv6Addr::LOCALHOST.into();
    let Ok(port) = free_udp_port(addr) else {
        return eprintln!("not tested: this host has no ::1");
    };
    let a = Node::on_loopback(&binaries(), addr, &["--port", &port]);
    assert_carries_a_datagram(&a);
    for host in ["::1", "[::1]"] {
        run(&mut a.cli(&["ping", host, "-c", "1", "-W", "1m"])).succeeds();
    }
}

#[test]
fn log_goes_to_standard_error_without_colour_at_the_chosen_level() {
    let addr = random_loopback().to_string();
    let log_at = |level| {
        let directory = directory();
        let mut command = rdsd(&directory, &["--addr", &addr]);
        command.env("RDS_LOG", level);
        let stopped = start(command, &directory).stop(Signal::TERM).succeeds();
        assert_eq!(stopped.text(), "");
        stopped.stderr
    };
    let log = log_at("");
    assert!(
        log.contains("INFO") && log.contains(&addr) && !log.contains('\x1b'),
        "{log:?}"
    );
    assert_eq!(log_at("Error"), "");
    run(rdsd(&directory(), &["--addr", &addr]).env("RDS_LOG", "loud"))
        .exits(2)
        .says(&["loud", "debug"]);
}

#[test]
fn down_after_sets_how_long_a_peer_may_be_silent() {
    let [hasty, patient] = ["100ms", "1h"]
        .map(|time| Node::on_loopback(&binaries(), random_loopback(), &["--down-after", time]));
    let silent = format!("{}:4000", random_loopback());
    let by_default = node();
    let _senders = [&patient, &hasty, &by_default]
        .map(|node| Process::spawn(&mut node.cli(&["send", &silent, "hello"])));
    for node in [&hasty, &by_default] {
        wait_until("the peer is down", || node.counter("peers_down") == 1);
    }
    assert_eq!(patient.counter("peers_down"), 0);

    let addr = random_loopback().to_string();
    run(&mut rdsd(
        &directory(),
        &["--addr", &addr, "--down-after", "1ms"],
    ))
    .exits(1)
    .says(&["between 100 ms and an hour"]);
}

#[test]
fn low_soft_limit_on_open_files_does_not_limit_the_sockets() {
    let directory = directory();
    let socket = directory.path().join("rds.sock");
    let mut limited = Command::new("sh");
    limited
        .args(["-c", r#"ulimit -S -n 32 && exec "$@""#, "sh"])
        .arg(binaries().rdsd)
        .args(["--addr", &random_loopback().to_string(), "--socket"])
        .arg(&socket);
    let _daemon = start(limited, &directory);
    let sockets: Result<Vec<_>, _> = (0..64).map(|_| RdsSocket::bind_at(&socket, 0)).collect();
    assert_eq!(sockets.unwrap().len(), 64);
}
