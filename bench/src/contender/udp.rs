//! Raw UDP, a floor: batched TCP's bytes in full GSO sends, straight between the two applications.
//!
//! There is no header and no repair. The receiver only reports how much it has read, so that the
//! sender never overruns its socket. A loss would fail the payload's check.

use std::io::{self, Read};
use std::net::UdpSocket;

use anyhow::Result;
use rustix::net::sockopt;

use super::framing::{self, Deframer};
use super::{Setup, Socket, sys};

const IP_AND_UDP_HEADERS: usize = 28;
const MAX_SEND: usize = u16::MAX as usize - IP_AND_UDP_HEADERS;
const WINDOW: usize = 1 << 20;
/// The kernel charges a socket for each packet's whole buffer.
const BUFFER_PER_BYTE: usize = 4;

/// A UDP socket with GSO and GRO.
pub struct Link {
    pub socket: UdpSocket,
    /// The payload of a packet that fills the MTU.
    pub packet_len: usize,
    /// As many full packets as one send can carry, in bytes.
    pub batch_len: usize,
    /// The bytes that may be unread at the other end, whose buffer is as large as this one's.
    pub window: usize,
}

impl Link {
    pub fn listen(setup: &Setup) -> Result<Self> {
        Self::new(UdpSocket::bind(setup.server)?, setup)
    }

    pub fn connect(setup: &Setup) -> Result<Self> {
        let socket = UdpSocket::bind((setup.host, 0))?;
        socket.connect(setup.server)?;
        Self::new(socket, setup)
    }

    fn new(socket: UdpSocket, setup: &Setup) -> Result<Self> {
        let packet_len = setup.udp_payload_len();
        sys::enable_offloads(&socket, packet_len.try_into()?)?;
        let wanted = BUFFER_PER_BYTE * WINDOW;
        sockopt::set_socket_send_buffer_size(&socket, wanted)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, wanted)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, wanted))?;
        Ok(Self {
            packet_len,
            batch_len: MAX_SEND / packet_len * packet_len,
            window: WINDOW.min(sockopt::socket_recv_buffer_size(&socket)? / BUFFER_PER_BYTE),
            socket,
        })
    }

    /// Waits for the first packet, and connects to its sender.
    pub fn accept(&self) -> io::Result<()> {
        let (_, peer) = self.socket.peek_from(&mut [0])?;
        self.socket.connect(peer)
    }
}

impl Setup {
    pub fn udp_payload_len(&self) -> usize {
        self.mtu - IP_AND_UDP_HEADERS
    }
}

/// One direction of a link, counted in bytes.
struct Stream {
    link: Link,
    /// Sent or read by this end.
    position: u64,
    /// What the receiver last reported.
    reported: u64,
}

impl Stream {
    fn write(&mut self, batch: &[u8]) -> io::Result<()> {
        self.position += batch.len() as u64;
        while self.position - self.reported > self.link.window as u64 {
            let mut report = [0; size_of::<u64>()];
            self.link.socket.recv(&mut report)?;
            self.reported = u64::from_le_bytes(report);
        }
        self.link.socket.send(batch).map(drop)
    }
}

impl Read for Stream {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        if self.position == 0 {
            self.link.accept()?;
        }
        let len = self.link.socket.recv(room)?;
        self.position += len as u64;
        if self.position - self.reported >= self.link.window as u64 / 4 {
            self.reported = self.position;
            self.link.socket.send(&self.reported.to_le_bytes())?;
        }
        Ok(len)
    }
}

pub struct Udp {
    stream: Stream,
    batch: Vec<u8>,
    deframer: Deframer,
}

impl Udp {
    fn new(link: Link, setup: &Setup) -> Self {
        Self {
            batch: Vec::with_capacity(link.batch_len),
            stream: Stream {
                link,
                position: 0,
                reported: 0,
            },
            deframer: Deframer::new(setup.size),
        }
    }

    #[inline]
    fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        let batch_len = self.stream.link.batch_len;
        while let Some((head, rest)) = bytes.split_at_checked(batch_len - self.batch.len()) {
            if self.batch.is_empty() {
                self.stream.write(head)?;
            } else {
                self.batch.extend_from_slice(head);
                self.flush()?;
            }
            bytes = rest;
        }
        self.batch.extend_from_slice(bytes);
        Ok(())
    }
}

impl Socket for Udp {
    fn listen(setup: &Setup) -> Result<Self> {
        Ok(Self::new(Link::listen(setup)?, setup))
    }

    fn connect(setup: &Setup) -> Result<Self> {
        Ok(Self::new(Link::connect(setup)?, setup))
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        self.append(&framing::prefix(datagram)?)?;
        self.append(datagram)
    }

    fn flush(&mut self) -> Result<()> {
        if !self.batch.is_empty() {
            self.stream.write(&self.batch)?;
            self.batch.clear();
        }
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        self.deframer.next(&mut self.stream)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::contender::Pattern;

    #[test]
    fn many_windows_of_messages_of_any_length_arrive_whole() {
        let mut setup = Setup::new(Pattern::Stream, ([127, 0, 0, 1], 0).into(), 300_000);
        let mut server = Udp::listen(&setup).unwrap();
        let socket = &server.stream.link.socket;
        let patience = Duration::from_secs(20);
        socket.set_read_timeout(Some(patience)).unwrap();
        setup.server = socket.local_addr().unwrap();
        let mut client = Udp::connect(&setup).unwrap();
        let message = |index: u8| vec![index; [300_000, 64_764, 9][usize::from(index) % 3]];

        let sender = std::thread::spawn(move || {
            (0..150).try_for_each(|index| client.send(&message(index)))?;
            client.flush().map(|()| client)
        });
        for index in 0..150 {
            assert!(server.recv().unwrap() == message(index), "{index}");
        }
        sender.join().unwrap().unwrap();
    }
}
