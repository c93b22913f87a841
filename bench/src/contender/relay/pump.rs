//! The relay's process on each host, which stands where `rdsd` does.
//!
//! A frame is one GSO send: a header with a CRC, and bytes straight from the ring. The twin receives
//! it straight into its own. Neither repairs anything: they only count packets, so as never to
//! overrun a socket.

use std::convert::Infallible;
use std::io::{IoSlice, IoSliceMut};
use std::net::UdpSocket;

use anyhow::{Result, ensure};
use rustix::io::{Errno, writev};
use rustix::net::{RecvAncillaryBuffer, RecvFlags, recvmsg};

use super::ring::{Rings, Side, Spin, Wanted};
use crate::contender::Setup;
use crate::contender::udp::Link;

const HEADER_LEN: usize = size_of::<u32>() + 3 * size_of::<u16>();
const MAX_FRAME: usize = 64 << 10;

/// The counts are of the packets of frames with a payload, and wrap.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Header {
    sent_before: u16,
    received: u16,
    payload_len: u16,
}

impl Header {
    /// Its fields, and the CRC of those and `payload`.
    fn emit(self, payload: &[u8]) -> [u8; HEADER_LEN] {
        let fields = [self.sent_before, self.received, self.payload_len].map(u16::to_le_bytes);
        let mut crc = crc32fast::Hasher::new();
        crc.update(fields.as_flattened());
        crc.update(payload);
        let ([[a, b], [c, d], [e, f]], [g, h, i, j]) = (fields, crc.finalize().to_le_bytes());
        [a, b, c, d, e, f, g, h, i, j]
    }

    /// A frame is intact if this, with its payload, emits the same bytes again.
    fn parse(bytes: [u8; HEADER_LEN]) -> Self {
        let field = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        Self {
            sent_before: field(0),
            received: field(2),
            payload_len: field(4),
        }
    }

    fn send(self, socket: &UdpSocket, payload: &[u8]) -> Result<()> {
        writev(socket, &[&self.emit(payload), payload].map(IoSlice::new))?;
        Ok(())
    }
}

pub struct Pump {
    link: Link,
    rings: Rings,
    /// The header of the frame that is arriving, and how much of that frame has come. Without GRO
    /// it comes a packet at a time.
    arriving: ([u8; HEADER_LEN], usize),
    /// In packets, as are the counts below.
    window: u16,
    sent: u16,
    /// How many of those the twin has read.
    acknowledged: u16,
    received: u16,
    /// How many of those the twin was told of.
    reported: u16,
}

impl Pump {
    pub fn new(link: Link, setup: &Setup) -> Result<Self> {
        Rings::create(setup.daemon()?)?;
        Ok(Self {
            rings: Rings::open(setup.daemon()?, Side::Pump)?,
            arriving: Default::default(),
            window: (link.window / link.packet_len).try_into()?,
            link,
            sent: 0,
            acknowledged: 0,
            received: 0,
            reported: 0,
        })
    }

    pub fn run(mut self) -> Result<Infallible> {
        if self.link.socket.peer_addr().is_err() {
            self.link.accept()?;
        }
        let mut spin = Spin::new();
        loop {
            if self.transmit()? | self.receive()? {
                spin.restart();
            } else if !spin.once_more() {
                let has_room = self.rings.room(MAX_FRAME) >= MAX_FRAME;
                let wanted = Wanted {
                    unread: self.has_credit().then_some(1),
                    room: (!has_room).then_some(MAX_FRAME),
                };
                (self.rings).sleep(wanted, has_room.then_some(&self.link.socket))?;
            }
        }
    }

    /// For a full frame.
    fn has_credit(&self) -> bool {
        let in_flight = self.sent.wrapping_sub(self.acknowledged);
        in_flight + self.packets(self.link.batch_len - HEADER_LEN) <= self.window
    }

    fn packets(&self, payload_len: usize) -> u16 {
        match payload_len {
            0 => 0,
            _ => (HEADER_LEN + payload_len).div_ceil(self.link.packet_len) as u16,
        }
    }

    /// Sends one frame, if there is anything to send.
    fn transmit(&mut self) -> Result<bool> {
        let most = self.link.batch_len - HEADER_LEN;
        let len = self.rings.unread(most).min(most);
        if len == 0 || !self.has_credit() {
            return Ok(false);
        }
        let header = self.next_header(len);
        header.send(&self.link.socket, self.rings.take(len))?;
        if self.rings.unpublished_room() >= most {
            self.rings.publish()?;
        }
        Ok(true)
    }

    /// Reads the socket once, if there is room for a frame.
    fn receive(&mut self) -> Result<bool> {
        if self.rings.room(MAX_FRAME) < MAX_FRAME {
            return Ok(false);
        }
        let (bytes, arrived) = &mut self.arriving;
        let (in_header, in_payload) =
            (HEADER_LEN.min(*arrived), arrived.saturating_sub(HEADER_LEN));
        let payload = self.rings.vacant(MAX_FRAME);
        let mut room = [&mut bytes[in_header..], &mut payload[in_payload..]].map(IoSliceMut::new);
        let control = &mut RecvAncillaryBuffer::default();
        *arrived += match recvmsg(&self.link.socket, &mut room, control, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return Ok(false),
            received => received?.bytes,
        };
        let header = Header::parse(*bytes);
        let len = usize::from(header.payload_len);
        if *arrived < HEADER_LEN + len {
            return Ok(true);
        }
        ensure!(
            std::mem::take(arrived) == HEADER_LEN + len
                && header.sent_before == self.received
                && header.emit(&payload[..len]) == *bytes,
            "the link lost, reordered or damaged a packet, which the relay cannot repair"
        );
        self.rings.commit(len);
        self.rings.publish()?;
        self.acknowledged = header.received;
        self.received = self.received.wrapping_add(self.packets(len));
        if self.received.wrapping_sub(self.reported) >= self.window / 4 {
            self.next_header(0).send(&self.link.socket, &[])?;
        }
        Ok(true)
    }

    /// Every frame also serves as a report.
    fn next_header(&mut self, payload_len: usize) -> Header {
        let sent_before = self.sent;
        self.sent = self.sent.wrapping_add(self.packets(payload_len));
        self.reported = self.received;
        Header {
            sent_before,
            received: self.received,
            payload_len: payload_len as u16,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contender::Pattern;

    const HEADER: Header = Header {
        sent_before: 0,
        received: 0,
        payload_len: 5,
    };

    /// What a pump passes on of these packets.
    fn passed_on(packets: &[&[u8]]) -> Result<Vec<u8>> {
        let dir = tempfile::tempdir()?;
        let setup = Setup {
            daemon: Some(dir.path().join("relay")),
            ..Setup::new(Pattern::Stream, ([127, 0, 0, 1], 0).into(), 5)
        };
        let mut pump = Pump::new(Link::listen(&setup)?, &setup)?;
        let twin = UdpSocket::bind("127.0.0.1:0")?;
        for packet in packets {
            twin.send_to(packet, pump.link.socket.local_addr()?)?;
            while !pump.receive()? {}
        }
        let mut rings = Rings::open(setup.daemon()?, Side::Application)?;
        let len = rings.unread(1);
        Ok(rings.take(len).to_vec())
    }

    #[test]
    fn a_frame_is_passed_on_once_all_its_packets_have_come() {
        let first = [&HEADER.emit(b"hello")[..], b"he"].concat();
        assert_eq!(passed_on(&[&first]).unwrap(), b"");
        assert_eq!(passed_on(&[&first, b"l", b"lo"]).unwrap(), b"hello");
    }

    #[test]
    fn a_damaged_or_repeated_frame_is_refused() {
        let frame = [&HEADER.emit(b"hello")[..], b"hello"].concat();
        let damaged = [&HEADER.emit(b"hello")[..], b"hellO"].concat();
        assert!(passed_on(&[&damaged]).is_err());
        assert!(passed_on(&[&frame, &frame]).is_err());
    }
}
