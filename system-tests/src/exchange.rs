//! One checked datagram of each size in each direction, over any kind of socket.

use std::net::SocketAddr;

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};

use crate::assert_same_bytes;
use crate::stream::BODIES;

/// A socket in blocking calls, which panic on failure.
pub trait Datagrams {
    fn send_datagram(&self, payload: &[u8], to: SocketAddr);

    fn receive_datagram(&self, buffer: &mut [u8]) -> (usize, SocketAddr);

    /// The next datagram, which must come from `sender`.
    fn expect_from<'a>(&self, sender: SocketAddr, buffer: &'a mut [u8]) -> &'a [u8] {
        let (len, from) = self.receive_datagram(buffer);
        assert_eq!(from, sender);
        &buffer[..len]
    }
}

impl Datagrams for RdsSocket {
    fn send_datagram(&self, payload: &[u8], to: SocketAddr) {
        self.send_to(payload, to).unwrap();
    }

    fn receive_datagram(&self, buffer: &mut [u8]) -> (usize, SocketAddr) {
        self.recv_from(buffer).unwrap()
    }
}

/// When one end of an exchange sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Turn {
    First,
    Second,
}

impl Turn {
    pub fn other(self) -> Self {
        match self {
            Self::First => Self::Second,
            Self::Second => Self::First,
        }
    }

    /// The two ends send different bytes, so that an echo cannot pass.
    fn payload(self, size: usize) -> &'static [u8] {
        match self {
            Self::First => &BODIES[..size],
            Self::Second => &BODIES[BODIES.len() - size..],
        }
    }
}

/// One end's part. It checks every byte, the order and the sender.
pub fn exchange(socket: &dyn Datagrams, remote: SocketAddr, ours: Turn, sizes: &[usize]) {
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES + 1];
    for turn in [Turn::First, Turn::Second] {
        for &size in sizes {
            if turn == ours {
                socket.send_datagram(turn.payload(size), remote);
            } else {
                assert_same_bytes(socket.expect_from(remote, &mut buffer), turn.payload(size));
            }
        }
    }
}
