use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::process::Command;

use system_tests::{Node, Process, Signal, random_loopback, run};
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
fn address_beyond_loopback_needs_insecure() {
    run(&mut rdsd(&directory(), &["--addr", "192.0.2.77"]))
        .exits(1)
        .says(&["--insecure"]);
}

#[test]
fn second_address_is_a_usage_error() {
    let started = run(&mut rdsd(
        &directory(),
        &["--addr", "127.9.0.1", "--addr", "127.9.0.2"],
    ));
    started.exits(2).says(&["127.9.0.2", "--addr once"]);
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
