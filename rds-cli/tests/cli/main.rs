//! Both binaries, run as a user runs them, on loopback addresses and with no privilege.

mod allow;
mod bench;
mod busy_poll;
mod capture;
mod cluster;
mod config;
mod control;
mod daemon;
mod demo;
mod doctor;
mod errors;
mod groups;
mod info;
mod key_file;
mod keys;
mod metrics;
mod ping;
mod recv;
mod reference;
mod restart;
mod send;
mod services;
mod terminal;
mod top;

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::thread;

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};
use system_tests::{Binaries, Finished, Node, PATIENCE, random_loopback, run, wait_for_cluster};
use tempfile::NamedTempFile;

fn binaries() -> Binaries {
    Binaries {
        rdsd: env!("CARGO_BIN_EXE_rdsd").into(),
        cli: env!("CARGO_BIN_EXE_rds-cli").into(),
    }
}

/// A daemon on an address of its own.
fn node() -> Node {
    Node::on_loopback(&binaries(), random_loopback(), &[])
}

/// A daemon that joins the cluster of `seed`, which need not be up.
fn joining(seed: IpAddr, args: &[&str]) -> Node {
    let seed = seed.to_string();
    Node::on_loopback(
        &binaries(),
        random_loopback(),
        &[&["--join", &seed], args].concat(),
    )
}

/// Daemons that all know of each other. The first is the master.
fn cluster<const N: usize>() -> [Node; N] {
    let first = Node::on_loopback(&binaries(), random_loopback(), &["--priority", "15"]);
    let (seed, mut first) = (first.addr(), Some(first));
    let nodes = std::array::from_fn(|_| first.take().unwrap_or_else(|| joining(seed, &[])));
    wait_for_cluster(&nodes.each_ref(), &nodes[0]);
    nodes
}

/// `rds-cli` with no daemon, and no way to stray to the user's own.
fn cli(args: &[&str]) -> Command {
    let mut command = Command::new(binaries().cli);
    command
        .env("RDS_SOCKET", "/nonexistent/rds.sock")
        .args(args);
    command
}

/// `rdsd --check`, which takes no address and no socket.
fn check(args: &[&str]) -> Finished {
    run(Command::new(binaries().rdsd).arg("--check").args(args))
}

/// A file that only its owner can write, whatever the umask.
fn private_file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    file
}

fn name_of(file: &impl AsRef<Path>) -> &str {
    file.as_ref().to_str().unwrap()
}

/// Delivers a datagram from one node to the other.
fn assert_reaches(from: &Node, to: &Node) {
    let (sender, receiver) = (bind(from, 0), bind(to, 0));
    sender.send_to(b"hello", receiver.local_addr()).unwrap();
    sender.flush_timeout(PATIENCE).unwrap();
    assert_eq!(receive(&receiver).0, b"hello");
}

fn bind(node: &Node, port: u16) -> RdsSocket {
    let socket = RdsSocket::bind_at(node.socket(), port).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn receive(socket: &RdsSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    let (len, from) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..len].to_vec(), from)
}

/// Delivers `datagrams` from port 5000 of `node` to its port 4000.
fn deliver(node: &Node, datagrams: &[&[u8]]) {
    let socket = bind(node, 5000);
    for datagram in datagrams {
        socket.send_to(datagram, (node.addr(), 4000)).unwrap();
    }
    socket.flush_timeout(PATIENCE).unwrap();
}

/// Answers each datagram to `port` with itself, until none has come for a long time.
fn echo(node: &Node, port: u16) {
    echo_on(bind(node, port));
}

fn echo_on(socket: RdsSocket) {
    thread::spawn(move || -> Result<(), rds_sock::Error> {
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        loop {
            let (len, from) = socket.recv_from(&mut buffer)?;
            socket.send_to(&buffer[..len], from)?;
        }
    });
}
