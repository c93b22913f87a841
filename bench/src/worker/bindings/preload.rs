//! The preload library: libc's `sendto` and `recvfrom` on an `AF_RDS` socket.

use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use socket2::{SockAddr, SockRef, Type};

use crate::contender::{Setup, Socket};

const AF_RDS: i32 = 21;

pub struct Preload {
    /// The type only lends its calls, which are libc's.
    socket: UdpSocket,
    server: SockAddr,
    buffer: Vec<u8>,
}

impl Preload {
    fn open(setup: &Setup, port: u16) -> Result<Self> {
        let socket = socket2::Socket::new(AF_RDS.into(), Type::SEQPACKET, None)?;
        socket.bind(&SocketAddr::new(setup.host, port).into())?;
        Ok(Self {
            socket: socket.into(),
            server: setup.server.into(),
            buffer: vec![0; setup.size],
        })
    }
}

impl Socket for Preload {
    fn listen(setup: &Setup) -> Result<Self> {
        Self::open(setup, setup.server.port())
    }

    fn connect(setup: &Setup) -> Result<Self> {
        Self::open(setup, 0)
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        // The standard library would add MSG_NOSIGNAL, which RDS refuses.
        SockRef::from(&self.socket).send_to(datagram, &self.server)?;
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        let (len, _) = self.socket.recv_from(&mut self.buffer)?;
        Ok(&self.buffer[..len])
    }
}
