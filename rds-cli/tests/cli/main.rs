//! Both binaries, run as a user runs them, on loopback addresses and with no privilege.

mod bench;
mod daemon;
mod demo;
mod errors;
mod info;
mod ping;
mod recv;
mod restart;
mod send;

use std::net::SocketAddr;
use std::process::Command;
use std::thread;

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};
use system_tests::{Binaries, Node, PATIENCE, random_loopback};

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

/// `rds-cli` with no daemon, and no way to stray to the user's own.
fn cli(args: &[&str]) -> Command {
    let mut command = Command::new(binaries().cli);
    command
        .env("RDS_SOCKET", "/nonexistent/rds.sock")
        .args(args);
    command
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
    let socket = bind(node, port);
    thread::spawn(move || -> Result<(), rds_sock::Error> {
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        loop {
            let (len, from) = socket.recv_from(&mut buffer)?;
            socket.send_to(&buffer[..len], from)?;
        }
    });
}
