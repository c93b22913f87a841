//! Recording the daemons' packets on a test's IPv4 network, and playing them again.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use crate::{Host, PATIENCE};

/// The daemons' default.
const UDP_PORT: u16 = 16385;
const IP_HEADER_BYTES: usize = 20;
const UDP_HEADER_BYTES: usize = 8;

/// Sees what arrives at a host, also what a [`Filter`](crate::Filter) then drops.
#[derive(Debug)]
pub struct Tap {
    socket: Socket,
    from: IpAddr,
}

impl Tap {
    pub fn start(from: &Host, to: &Host) -> Self {
        let ip = Protocol::from(i32::from((libc::ETH_P_IP as u16).to_be()));
        let socket = to.within(|| Socket::new(Domain::PACKET, Type::DGRAM, Some(ip)).unwrap());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let from = from.addr;
        Self { socket, from }
    }

    /// The UDP payload of the next packet. Those that are not taken soon may be missed.
    pub fn next_packet(&self) -> Vec<u8> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let len = (&self.socket).read(&mut buffer).expect("a packet comes");
            let source = IpAddr::from(*buffer[12..].first_chunk::<4>().unwrap());
            if i32::from(buffer[9]) == libc::IPPROTO_UDP && source == self.from {
                return buffer[IP_HEADER_BYTES + UDP_HEADER_BYTES..len].to_vec();
            }
        }
    }
}

/// Sends packets that look just like those of one host's daemon to another's.
#[derive(Debug)]
pub struct Player {
    socket: Socket,
    to: SockAddr,
}

impl Player {
    pub fn new(from: &Host, to: &Host) -> Self {
        let open = || Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP)).unwrap();
        Self {
            socket: from.within(open),
            to: SocketAddr::new(to.addr, 0).into(),
        }
    }

    pub fn play(&self, payload: &[u8]) {
        let (len, no_checksum) = ((UDP_HEADER_BYTES + payload.len()) as u16, 0);
        let header = [UDP_PORT, UDP_PORT, len, no_checksum].map(u16::to_be_bytes);
        let packet = [header.as_flattened(), payload].concat();
        self.socket.send_to(&packet, &self.to).unwrap();
    }
}
