//! ZeroMQ over TCP or ipc: PUSH and PULL for streams, and a DEALER at each end for round trips.
//!
//! DEALER is spared the envelope frame that REQ and REP add to every message.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use zmq::{Mechanism, SocketType};

use super::{Pattern, Setup, Socket};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CurveKeys {
    public: [u8; 32],
    secret: [u8; 32],
}

impl CurveKeys {
    pub fn generate() -> Result<Self> {
        let pair = zmq::CurveKeyPair::new().context("this libzmq was built without CURVE")?;
        Ok(Self {
            public: pair.public_key,
            secret: pair.secret_key,
        })
    }
}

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
        if let Some(server) = &setup.curve {
            this.socket.set_curve_server(true)?;
            this.socket.set_curve_secretkey(&server.secret)?;
        }
        this.socket.bind(&setup.url())?;
        Ok(this)
    }

    fn connect(setup: &Setup) -> Result<Self> {
        let this = Self::open(setup, zmq::PUSH)?;
        if let Some(server) = &setup.curve {
            let client = CurveKeys::generate()?;
            this.socket.set_curve_serverkey(&server.public)?;
            this.socket.set_curve_publickey(&client.public)?;
            this.socket.set_curve_secretkey(&client.secret)?;
        }
        this.socket.connect(&setup.url())?;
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
        let mechanism = match self.socket.get_mechanism()? {
            Mechanism::ZMQ_CURVE => ", and its sockets' mechanism is CURVE",
            _ => "",
        };
        Ok(Some(format!(
            "ZeroMQ is libzmq {major}.{minor}.{patch}{mechanism}."
        )))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::thread;

    use super::*;

    const TEXT: &[u8] = b"a text that is easy to find";

    /// Sends a datagram through a relay, and looks for it in what passed.
    fn is_readable_on_the_link(curve: Option<CurveKeys>) -> bool {
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let at = |server| Setup {
            curve,
            ..Setup::new(Pattern::Stream, server, TEXT.len())
        };
        let mut server = ZeroMq::listen(&at(([127, 0, 0, 1], 0).into())).unwrap();
        server.socket.set_rcvtimeo(20_000).unwrap();
        let endpoint = server.socket.get_last_endpoint().unwrap().unwrap();
        let mut client = ZeroMq::connect(&at(relay.local_addr().unwrap())).unwrap();
        client.socket.set_linger(0).unwrap();
        let (near, _) = relay.accept().unwrap();
        let far = TcpStream::connect(endpoint.trim_start_matches("tcp://")).unwrap();
        let copy = |mut from: &TcpStream, mut to: &TcpStream| {
            let (mut buffer, mut passed) = ([0; 1024], Vec::new());
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                passed.extend_from_slice(&buffer[..count]);
                let _ = to.write_all(&buffer[..count]);
            }
            passed
        };
        let (received, passed) = thread::scope(|scope| {
            let sent = scope.spawn(|| copy(&near, &far));
            scope.spawn(|| copy(&far, &near));
            let received = client.send(TEXT).and_then(|()| server.recv());
            let _ = [&near, &far].map(|stream| stream.shutdown(Shutdown::Both));
            (received.map(<[u8]>::to_vec), sent.join().unwrap())
        });
        assert_eq!(received.unwrap(), TEXT);
        passed.windows(TEXT.len()).any(|window| window == TEXT)
    }

    #[test]
    fn curve_encrypts() {
        assert!(is_readable_on_the_link(None));
        assert!(!is_readable_on_the_link(Some(
            CurveKeys::generate().unwrap()
        )));
    }
}
