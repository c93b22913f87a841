//! The relay's process on each host, which stands where `rdsd` does.
//!
//! It cuts its ring's bytes into packets that fill the MTU, each with a CRC of its own. It keeps no
//! copy and repairs nothing: it only counts packets, so as never to overrun its twin's socket.

use std::convert::Infallible;

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::ring::{Rings, Side, Spin};
use crate::contender::Setup;
use crate::contender::udp::Link;

const CRC_LEN: usize = size_of::<u32>();
const HEADER_LEN: usize = CRC_LEN + 3 * size_of::<u16>();
/// The most that one receive returns.
const MAX_BATCH: usize = 64 << 10;

/// What follows a packet's CRC. The counts are of packets with a payload, and wrap.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Header {
    sent_before: u16,
    received: u16,
    payload_len: u16,
}

impl Header {
    /// Completes a packet whose payload is in place.
    fn seal(self, packet: &mut [u8]) {
        let fields = [self.sent_before, self.received, self.payload_len].map(u16::to_le_bytes);
        packet[CRC_LEN..HEADER_LEN].copy_from_slice(fields.as_flattened());
        let crc = crc32fast::hash(&packet[CRC_LEN..]);
        packet[..CRC_LEN].copy_from_slice(&crc.to_le_bytes());
    }

    /// Takes the first packet off `batch`, and returns its header and payload.
    fn open<'a>(batch: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (crc, rest) = batch.split_first_chunk::<CRC_LEN>()?;
        let fields = rest.first_chunk::<{ HEADER_LEN - CRC_LEN }>()?;
        let field = |at: usize| u16::from_le_bytes([fields[at], fields[at + 1]]);
        let header = Self {
            sent_before: field(0),
            received: field(2),
            payload_len: field(4),
        };
        let covered;
        (covered, *batch) =
            rest.split_at_checked(fields.len() + usize::from(header.payload_len))?;
        (crc32fast::hash(covered).to_le_bytes() == *crc).then(|| (header, &covered[fields.len()..]))
    }
}

pub struct Pump {
    link: Link,
    rings: Rings,
    batch: Vec<u8>,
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
            batch: vec![0; MAX_BATCH],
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
                self.sleep()?;
            }
        }
    }

    fn sleep(&mut self) -> Result<()> {
        let has_room = |rings: &mut Rings| rings.room(MAX_BATCH) >= MAX_BATCH;
        let (may_send, may_receive) = (self.credit() > 0, has_room(&mut self.rings));
        let socket = may_receive.then_some(&self.link.socket);
        Ok(self.rings.sleep(socket, |rings| {
            may_send && rings.unread(1) > 0 || !may_receive && has_room(rings)
        })?)
    }

    fn credit(&self) -> usize {
        (self.window - self.sent.wrapping_sub(self.acknowledged)).into()
    }

    /// Sends one batch, if there is anything to send.
    fn transmit(&mut self) -> Result<bool> {
        let full_payload = self.link.packet_len - HEADER_LEN;
        let packets = self.link.batch_len / self.link.packet_len;
        let most = packets.min(self.credit()) * full_payload;
        let (mut left, mut len) = (self.rings.unread(most).min(most), 0);
        if left == 0 {
            return Ok(false);
        }
        while left > 0 {
            let payload_len = left.min(full_payload);
            let header = self.header(payload_len as u16);
            let packet = &mut self.batch[len..][..HEADER_LEN + payload_len];
            self.rings.read(&mut packet[HEADER_LEN..]);
            header.seal(packet);
            self.sent = self.sent.wrapping_add(1);
            (left, len) = (left - payload_len, len + packet.len());
        }
        self.link.socket.send(&self.batch[..len])?;
        // Sooner would wake an application that waits only for an answer.
        if self.rings.unpublished_room() >= MAX_BATCH {
            self.rings.publish()?;
        }
        Ok(true)
    }

    /// Passes one batch on, if one has come and there is room for it.
    fn receive(&mut self) -> Result<bool> {
        if self.rings.room(MAX_BATCH) < MAX_BATCH {
            return Ok(false);
        }
        let mut batch = match recv(&self.link.socket, &mut self.batch[..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return Ok(false),
            received => &self.batch[..received?.0],
        };
        let before = self.received;
        while !batch.is_empty() {
            let (header, payload) = Header::open(&mut batch).context("a packet is damaged")?;
            ensure!(
                header.sent_before == self.received,
                "the link lost or reordered a packet, which the relay cannot repair"
            );
            self.acknowledged = header.received;
            self.received = self.received.wrapping_add((!payload.is_empty()).into());
            self.rings.write(payload);
        }
        if self.received != before {
            self.rings.publish()?;
        }
        if self.received.wrapping_sub(self.reported) >= self.window / 4 {
            let mut packet = [0; HEADER_LEN];
            self.header(0).seal(&mut packet);
            self.link.socket.send(&packet)?;
        }
        Ok(true)
    }

    /// For the next packet, which also serves as a report.
    fn header(&mut self, payload_len: u16) -> Header {
        self.reported = self.received;
        Header {
            sent_before: self.sent,
            received: self.received,
            payload_len,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crc_covers_every_byte_of_a_packet() {
        let header = Header {
            sent_before: 7,
            received: 300,
            payload_len: 5,
        };
        let mut packet = [1; HEADER_LEN + 5];
        header.seal(&mut packet);
        assert_eq!(Header::open(&mut &packet[..]), Some((header, &[1; 5][..])));
        for at in 0..packet.len() {
            let mut damaged = packet;
            damaged[at] ^= 1;
            assert_eq!(Header::open(&mut &damaged[..]), None, "{at}");
        }
    }
}
