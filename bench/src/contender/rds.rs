//! rds: `send_to` and `recv_from`, through a daemon on each host.

use std::net::SocketAddr;

use anyhow::Result;
use rds_sock::RdsSocket;

use super::{Setup, Socket};

pub struct Rds {
    socket: RdsSocket,
    peer: SocketAddr,
    buffer: Vec<u8>,
}

/// Binds `port`, or any if it is 0, at this host's daemon.
pub fn bind(setup: &Setup, port: u16) -> Result<RdsSocket> {
    Ok(RdsSocket::bind_at(setup.daemon()?, port)?)
}

impl Rds {
    fn open(setup: &Setup, port: u16) -> Result<Self> {
        Ok(Self {
            socket: bind(setup, port)?,
            peer: setup.server,
            buffer: vec![0; setup.size],
        })
    }
}

impl Socket for Rds {
    fn listen(setup: &Setup) -> Result<Self> {
        Self::open(setup, setup.server.port())
    }

    fn connect(setup: &Setup) -> Result<Self> {
        Self::open(setup, 0)
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        self.socket.send_to(datagram, self.peer)?;
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        let (len, from) = self.socket.recv_from(&mut self.buffer)?;
        self.peer = from;
        Ok(&self.buffer[..len])
    }
}
