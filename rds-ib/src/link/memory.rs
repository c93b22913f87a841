//! A link whose network is the caller: for tests and simulation.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use super::{Arrival, Ecn, Link, Route, Train, TransmitError, header_bytes};
use crate::limits::{MAX_ARRIVALS, MAX_TRAIN_PACKETS};

/// One UDP packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryPacket {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub ecn: Ecn,
    /// The UDP payload.
    pub bytes: Vec<u8>,
}

impl MemoryPacket {
    /// The length with IP and UDP headers, which is what an MTU limits.
    pub fn ip_bytes(&self) -> usize {
        header_bytes(self.to.ip()) + self.bytes.len()
    }
}

/// A [`Link`] that keeps what is sent until it is taken, and receives what it is given.
#[derive(Debug)]
pub struct MemoryLink {
    local: SocketAddr,
    mtu: u32,
    queued_bytes: usize,
    send_error: Option<TransmitError>,
    sent: VecDeque<MemoryPacket>,
    /// The first `lent` are the current batch.
    arrived: VecDeque<MemoryPacket>,
    lent: usize,
}

impl MemoryLink {
    pub fn new(local: SocketAddr, mtu: u32) -> Self {
        Self {
            local,
            mtu,
            queued_bytes: 0,
            send_error: None,
            sent: VecDeque::new(),
            arrived: VecDeque::new(),
            lent: 0,
        }
    }

    pub fn take_sent(&mut self) -> Option<MemoryPacket> {
        self.sent.pop_front()
    }

    pub fn deliver(&mut self, packet: MemoryPacket) {
        self.arrived.push_back(packet);
    }

    /// Changes the interface's MTU: routes report it, and larger packets are refused.
    pub fn set_mtu(&mut self, mtu: u32) {
        self.mtu = mtu;
    }

    /// Says how much of what was taken still waits in a queue of this host's own.
    pub fn set_queued_bytes(&mut self, bytes: usize) {
        self.queued_bytes = bytes;
    }

    /// Makes every transmission fail in this way, until called with `None`.
    pub fn set_send_error(&mut self, error: Option<TransmitError>) {
        self.send_error = error;
    }
}

impl Link for MemoryLink {
    fn route(&mut self, _remote: SocketAddr) -> io::Result<Route> {
        Ok(Route {
            mtu: self.mtu,
            hop_limit: 64,
        })
    }

    fn is_readable(&self) -> bool {
        self.arrived.len() > self.lent
    }

    fn receive(&mut self) -> io::Result<usize> {
        self.arrived.drain(..self.lent);
        self.lent = self.arrived.len().min(MAX_ARRIVALS);
        Ok(self.lent)
    }

    fn arrival(&self, index: usize) -> Arrival<'_> {
        let packet = &self.arrived[index];
        Arrival {
            from: packet.from,
            ecn: packet.ecn,
            packet_bytes: packet.bytes.len(),
            bytes: &packet.bytes,
        }
    }

    fn max_train_packets(&self) -> usize {
        MAX_TRAIN_PACKETS
    }

    fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    fn transmit<'a>(
        &mut self,
        trains: impl Iterator<Item = Train<impl Iterator<Item = &'a [u8]>>>,
    ) -> Result<usize, TransmitError> {
        if let Some(error) = self.send_error {
            return Err(error);
        }
        let mut count = 0;
        for train in trains {
            if header_bytes(train.to.ip()) + train.packet_bytes > self.mtu as usize {
                break;
            }
            let packets = train.parts.flat_map(|part| part.chunks(train.packet_bytes));
            self.sent.extend(packets.map(|bytes| MemoryPacket {
                from: self.local,
                to: train.to,
                ecn: if train.ecn_capable {
                    Ecn::Capable
                } else {
                    Ecn::NotCapable
                },
                bytes: bytes.to_vec(),
            }));
            count += 1;
        }
        match count {
            0 => Err(TransmitError::TooBig),
            _ => Ok(count),
        }
    }
}
