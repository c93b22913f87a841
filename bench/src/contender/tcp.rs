//! Plain TCP: a length before each message, `TCP_NODELAY`, one write a message, buffered reads.
//! And the same with many messages to a write, which is as little as a stream can cost.

use std::io::{IoSlice, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;

use super::framing::{self, Deframer};
use super::{Setup, Socket};

const BATCH_LEN: usize = 64 << 10;

pub struct Tcp {
    connection: Connection,
    deframer: Deframer,
}

enum Connection {
    Awaited(TcpListener),
    Open(TcpStream),
}

impl Connection {
    fn open(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self::Open(stream))
    }

    fn stream(&mut self) -> Result<&mut TcpStream> {
        match self {
            Self::Open(stream) => Ok(stream),
            Self::Awaited(listener) => {
                *self = Self::open(listener.accept()?.0)?;
                self.stream()
            }
        }
    }
}

impl Tcp {
    fn new(connection: Connection, setup: &Setup) -> Self {
        Self {
            connection,
            deframer: Deframer::new(setup.size),
        }
    }
}

impl Socket for Tcp {
    fn listen(setup: &Setup) -> Result<Self> {
        let listener = TcpListener::bind(setup.server)?;
        Ok(Self::new(Connection::Awaited(listener), setup))
    }

    fn connect(setup: &Setup) -> Result<Self> {
        let stream = TcpStream::connect(setup.server)?;
        Ok(Self::new(Connection::open(stream)?, setup))
    }

    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        let prefix = framing::prefix(datagram)?;
        let mut unsent = &mut [IoSlice::new(&prefix), IoSlice::new(datagram)][..];
        while !unsent.is_empty() {
            let written = self.connection.stream()?.write_vectored(unsent)?;
            IoSlice::advance_slices(&mut unsent, written);
        }
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        self.deframer.next(self.connection.stream()?)
    }

    fn note(&self) -> Result<Option<String>> {
        let Connection::Open(stream) = &self.connection else {
            return Ok(None);
        };
        let name = rustix::net::sockopt::tcp_congestion(stream)?;
        Ok(Some(format!("TCP's congestion control is {name}.")))
    }
}

pub struct BatchedTcp {
    tcp: Tcp,
    batch: Vec<u8>,
}

impl From<Tcp> for BatchedTcp {
    fn from(tcp: Tcp) -> Self {
        let batch = Vec::new();
        Self { tcp, batch }
    }
}

impl Socket for BatchedTcp {
    fn listen(setup: &Setup) -> Result<Self> {
        Tcp::listen(setup).map(Self::from)
    }

    fn connect(setup: &Setup) -> Result<Self> {
        Tcp::connect(setup).map(Self::from)
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        // One that fills a batch by itself is spared the copy.
        if datagram.len() >= BATCH_LEN {
            self.flush()?;
            return self.tcp.send(datagram);
        }
        self.batch.extend_from_slice(&framing::prefix(datagram)?);
        self.batch.extend_from_slice(datagram);
        if self.batch.len() >= BATCH_LEN {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.tcp.connection.stream()?.write_all(&self.batch)?;
        self.batch.clear();
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        self.tcp.recv()
    }

    fn note(&self) -> Result<Option<String>> {
        self.tcp.note()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contender::Pattern;

    fn assert_arrive_whole<S: Socket + Send + 'static>(len_of: fn(u8) -> usize) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let setup = Setup::new(Pattern::Stream, listener.local_addr().unwrap(), 100_003);
        let mut client = S::connect(&setup).unwrap();
        let mut server = Tcp::new(Connection::Awaited(listener), &setup);
        let message = move |index: u8| vec![index; len_of(index)];

        let sender = std::thread::spawn(move || {
            (0..50).try_for_each(|index| client.send(&message(index)))?;
            client.flush()
        });
        for index in 0..50 {
            assert!(server.recv().unwrap() == message(index), "{index}");
        }
        sender.join().unwrap().unwrap();
        assert!(server.recv().is_err());
    }

    #[test]
    fn messages_that_straddle_the_end_of_the_buffer_arrive_whole() {
        assert_arrive_whole::<Tcp>(|index| 100_003 - usize::from(index));
    }

    #[test]
    fn a_long_message_does_not_overtake_a_batch_and_the_last_batch_is_sent() {
        assert_arrive_whole::<BatchedTcp>(|index| [100, BATCH_LEN, 9][usize::from(index + 1) % 3]);
    }
}
