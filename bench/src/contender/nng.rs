//! NNG over TCP: PUSH and PULL for streams, and PAIR for round trips, which adds no header.

use anyhow::Result;
use nng::{Message, Protocol};

use super::{Pattern, Setup, Socket};

pub struct Nng {
    socket: nng::Socket,
    /// The last one received, whose buffer is lent.
    message: Message,
}

impl Nng {
    fn open(setup: &Setup, stream_protocol: Protocol) -> Result<Self> {
        let protocol = match setup.pattern {
            Pattern::Stream => stream_protocol,
            Pattern::RoundTrip => Protocol::Pair0,
        };
        Ok(Self {
            socket: nng::Socket::new(protocol)?,
            message: Message::new(),
        })
    }
}

impl Socket for Nng {
    fn listen(setup: &Setup) -> Result<Self> {
        let this = Self::open(setup, Protocol::Pull0)?;
        this.socket.listen(&setup.url())?;
        Ok(this)
    }

    fn connect(setup: &Setup) -> Result<Self> {
        let this = Self::open(setup, Protocol::Push0)?;
        this.socket.dial(&setup.url())?;
        Ok(this)
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        Ok(self.socket.send(datagram).map_err(|(_, error)| error)?)
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        self.message = self.socket.recv()?;
        Ok(&self.message)
    }
}
