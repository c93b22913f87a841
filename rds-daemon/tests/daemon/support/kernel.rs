//! A stand-in for a Linux kernel's end of RDS over TCP, which a test drives message by message.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use rds_proto::codec::Field;
use rds_proto::linux::{Header, MAP_BYTES, PROBE_PORT, TCP_PORT, map_bit};
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::{Host, PATIENCE, eventually};

pub struct Kernel {
    pub ip: IpAddr,
    daemon: SocketAddr,
    listener: TcpListener,
}

impl Kernel {
    /// A running daemon, and a kernel with a lower or a higher address.
    pub fn beside_a_host(is_lower: bool) -> (Self, Host) {
        let (mut other, mut host) = (Host::down(), Host::down());
        if (other.ip() < host.ip()) != is_lower {
            std::mem::swap(&mut other, &mut host);
        }
        let ip = other.ip();
        host.config.peers = vec![format!("{ip}=linux-tcp").parse().unwrap()];
        host.start();
        let listener = TcpListener::bind((ip, TCP_PORT)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let daemon = host.at(TCP_PORT);
        (
            Self {
                ip,
                daemon,
                listener,
            },
            host,
        )
    }

    pub fn at(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, port)
    }

    pub fn call(&self) -> Wire {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &self.at(0)).unwrap();
        rustix::net::connect(&socket, &self.daemon).unwrap();
        Wire::new(socket.into())
    }

    #[track_caller]
    pub fn answer(&self) -> Wire {
        Wire::new(eventually(|| self.listener.accept().ok()).0)
    }

    /// The connection that carries data, made by the rules, with no port congested.
    pub fn connect(&self) -> Wire {
        let mut wire = self.call();
        if self.ip > self.daemon.ip() {
            wire = self.answer();
        }
        wire.send_map(&[]);
        wire
    }
}

pub struct Wire(pub TcpStream);

impl Wire {
    fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    pub fn send(&mut self, header: Header, payload: &[u8]) {
        let header = header.to_bytes::<{ Header::BYTES }>();
        self.0.write_all(&[&header, payload].concat()).unwrap();
    }

    pub fn send_datagram(&mut self, sequence: u64, flags: u8, port: u16, payload: &[u8]) {
        let header = Header::of_message(sequence, 5000, port, payload.len() as u32);
        self.send(Header { flags, ..header }, payload);
    }

    pub fn send_map(&mut self, congested: &[u16]) {
        let mut map = [0; MAP_BYTES];
        for (byte, mask) in congested.iter().copied().map(map_bit) {
            map[byte] |= mask;
        }
        self.send(Header::of_map(), &map);
    }

    #[track_caller]
    pub fn read(&mut self) -> (Header, Vec<u8>) {
        let mut header = [0; Header::BYTES];
        self.0.read_exact(&mut header).unwrap();
        let header = Header::from_bytes(&header).unwrap();
        let mut payload = vec![0; header.payload_bytes as usize];
        self.0.read_exact(&mut payload).unwrap();
        (header, payload)
    }

    /// The next message that is neither a map, a probe nor a probe's answer.
    #[track_caller]
    pub fn next_message(&mut self) -> (Header, Vec<u8>) {
        loop {
            let (header, payload) = self.read();
            if !header.is_map()
                && ![header.source_port, header.destination_port].contains(&PROBE_PORT)
            {
                return (header, payload);
            }
        }
    }

    /// Reads until a map says that `port` is congested, or that it is not.
    #[track_caller]
    pub fn await_map(&mut self, port: u16, congested: bool) {
        let (byte, mask) = map_bit(port);
        while !matches!(self.read(), (header, map) if header.is_map() && (map[byte] & mask != 0) == congested)
        {
        }
    }

    /// Closes it by a reset.
    pub fn reset(self) {
        sockopt::set_socket_linger(&self.0, Some(std::time::Duration::ZERO)).unwrap();
    }

    #[track_caller]
    pub fn await_end(&mut self) {
        if let Err(error) = self.0.read_to_end(&mut Vec::new()) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
    }
}
