//! ZeroMQ over TCP: PUSH and PULL for streams, and a DEALER at each end for round trips.
//!
//! DEALER is spared the envelope frame that REQ and REP add to every message.

use anyhow::Result;
use zmq::SocketType;

use super::{Pattern, Setup, Socket};

pub struct ZeroMq {
    socket: zmq::Socket,
    /// Receiving into a message lends the library's buffer; receiving into a slice would copy it.
    message: zmq::Message,
}

impl ZeroMq {
    fn open(setup: &Setup, stream_type: SocketType) -> Result<Self> {
        let socket_type = match setup.pattern {
            Pattern::Stream => stream_type,
            Pattern::RoundTrip => zmq::DEALER,
        };
        Ok(Self {
            socket: zmq::Context::new().socket(socket_type)?,
            message: zmq::Message::new(),
        })
    }
}

impl Socket for ZeroMq {
    fn listen(setup: &Setup) -> Result<Self> {
        let this = Self::open(setup, zmq::PULL)?;
        this.socket.bind(&format!("tcp://{}", setup.server))?;
        Ok(this)
    }

    fn connect(setup: &Setup) -> Result<Self> {
        let this = Self::open(setup, zmq::PUSH)?;
        this.socket.connect(&format!("tcp://{}", setup.server))?;
        Ok(this)
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        Ok(self.socket.send(datagram, 0)?)
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        self.socket.recv(&mut self.message, 0)?;
        Ok(&self.message)
    }

    fn note(&self) -> Result<Option<String>> {
        let (major, minor, patch) = zmq::version();
        Ok(Some(format!("ZeroMQ is libzmq {major}.{minor}.{patch}.")))
    }
}
