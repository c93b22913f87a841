//! A link whose network is the caller: for tests and simulation.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::{Arrival, Ecn, Link, Route, Routes, Train, TransmitError, header_bytes};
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

#[derive(Debug)]
struct MemoryPort {
    local: SocketAddr,
    mtu: u32,
    has_routes: bool,
    send_error: Option<TransmitError>,
}

/// A [`Link`] that keeps what is sent until it is taken, and receives what it is given.
#[derive(Debug)]
pub struct MemoryLink {
    ports: Vec<MemoryPort>,
    queued_bytes: usize,
    sent: VecDeque<MemoryPacket>,
    /// The first `lent` are the current batch.
    arrived: VecDeque<MemoryPacket>,
    lent: usize,
}

impl MemoryLink {
    pub fn new(local: SocketAddr, mtu: u32) -> Self {
        Self::with_ports(&[local], mtu)
    }

    /// A link with a port for each address. A packet arrives at the one that it is addressed to.
    pub fn with_ports(locals: &[SocketAddr], mtu: u32) -> Self {
        let ports = locals.iter().map(|&local| MemoryPort {
            local,
            mtu,
            has_routes: true,
            send_error: None,
        });
        Self {
            ports: ports.collect(),
            queued_bytes: 0,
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

    /// Changes every interface's MTU: routes report it, and larger packets are refused.
    pub fn set_mtu(&mut self, mtu: u32) {
        self.ports.iter_mut().for_each(|port| port.mtu = mtu);
    }

    pub fn set_port_mtu(&mut self, port: usize, mtu: u32) {
        self.ports[port].mtu = mtu;
    }

    /// A port without routes, as on a link that is down, fails to send.
    pub fn set_port_routes(&mut self, port: usize, has_routes: bool) {
        self.ports[port].has_routes = has_routes;
    }

    /// Says how much of what was taken still waits in a queue of this host's own.
    pub fn set_queued_bytes(&mut self, bytes: usize) {
        self.queued_bytes = bytes;
    }

    /// Makes every transmission fail in this way, until called with `None`.
    pub fn set_send_error(&mut self, error: Option<TransmitError>) {
        self.ports
            .iter_mut()
            .for_each(|port| port.send_error = error);
    }

    pub fn set_port_send_error(&mut self, port: usize, error: Option<TransmitError>) {
        self.ports[port].send_error = error;
    }
}

impl Routes for MemoryLink {
    fn route(&self, port: u8, _remote: SocketAddr) -> io::Result<Route> {
        let port = &self.ports[usize::from(port)];
        let route = Route {
            mtu: port.mtu,
            hop_limit: 64,
        };
        port.has_routes
            .then_some(route)
            .ok_or_else(|| io::ErrorKind::NetworkUnreachable.into())
    }

    fn source_for(&self, _remote: SocketAddr) -> Option<IpAddr> {
        None
    }
}

impl Link for MemoryLink {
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
        let port = self.ports.iter().position(|port| port.local == packet.to);
        Arrival {
            port: port.unwrap_or(0) as u8,
            from: packet.from,
            ecn: packet.ecn,
            packet_bytes: packet.bytes.len(),
            bytes: &packet.bytes,
        }
    }

    fn arrival_mut(&mut self, index: usize) -> &mut [u8] {
        &mut self.arrived[index].bytes
    }

    fn max_train_packets(&self) -> usize {
        MAX_TRAIN_PACKETS
    }

    fn queued_bytes(&self, _port: u8) -> usize {
        self.queued_bytes
    }

    fn transmit<'a>(
        &mut self,
        trains: impl Iterator<Item = Train<impl Iterator<Item = &'a [u8]>>>,
    ) -> Result<usize, TransmitError> {
        let mut count = 0;
        for train in trains {
            let port = &self.ports[usize::from(train.port)];
            let too_big = header_bytes(train.to.ip()) + train.packet_bytes > port.mtu as usize;
            let error = port
                .send_error
                .or((!port.has_routes).then_some(TransmitError::Failed))
                .or(too_big.then_some(TransmitError::TooBig));
            match error {
                Some(error) if count == 0 => return Err(error),
                Some(_) => break,
                None => {}
            }
            let packets = train.parts.flat_map(|part| part.chunks(train.packet_bytes));
            self.sent.extend(packets.map(|bytes| MemoryPacket {
                from: port.local,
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
        Ok(count)
    }
}
