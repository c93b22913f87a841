//! The link on real UDP sockets, with segmentation and receive offloads where the kernel has them.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::{fmt, io};

use socket2::Socket;

use super::{Arrival, Ecn, Link, Route, Routes, Train, TransmitError, header_bytes, socket, sys};
use crate::limits::{MAX_ARRIVALS, MAX_TRAIN_PACKETS, MIN_ARRIVALS, TURN_BYTES};

const CACHE_LINE_BYTES: usize = 64;
/// Holds any UDP payload. The odd cache lines keep the buffers' starts out of one cache set.
const BUFFER_BYTES: usize = (64 << 10) + 25 * CACHE_LINE_BYTES;

#[derive(Debug)]
struct Port {
    socket: Socket,
    local: SocketAddr,
    readable: bool,
}

/// A [`Link`] on non-blocking UDP sockets, for an edge-triggered event loop.
pub struct UdpLink {
    ports: Vec<Port>,
    /// Given up for each route look-up, so that a process at its descriptor limit can reach new peers.
    spare_descriptor: Cell<Option<Socket>>,
    segmentation: bool,
    buffers: Vec<u8>,
    /// Where the first buffer starts: on a cache line, as the kernel's copy is faster so.
    first_buffer: usize,
    /// How many buffers the next receive offers.
    offered: usize,
    received: Vec<sys::Received>,
}

impl UdpLink {
    pub fn bind(local: SocketAddr) -> io::Result<Self> {
        Self::bind_ports(&[local]).map_err(|(_, error)| error)
    }

    /// A port for each address, or the address that failed. If the host has any of them, it need not
    /// have the others yet.
    ///
    /// # Panics
    /// If there is no address.
    pub fn bind_ports(locals: &[SocketAddr]) -> Result<Self, (SocketAddr, io::Error)> {
        let early = locals.len() > 1 && locals.iter().any(|&local| socket::scout(local).is_ok());
        let bind = |local| {
            let socket = socket::bind(local, early)?;
            Ok(Port {
                local: socket.local_addr()?.as_socket().unwrap_or(local),
                socket,
                readable: true,
            })
        };
        let ports = locals
            .iter()
            .map(|&local| bind(local).map_err(|error| (local, error)));
        let ports: Vec<Port> = ports.collect::<Result<_, _>>()?;
        let segmentation = sys::option(&ports[0].socket, libc::SOL_UDP, libc::UDP_SEGMENT).is_ok();
        // Zeroed memory is not resident until a packet lands in it.
        let buffers = vec![0; CACHE_LINE_BYTES + MAX_ARRIVALS * BUFFER_BYTES];
        Ok(Self {
            spare_descriptor: Cell::new(ports[0].socket.try_clone().ok()),
            ports,
            segmentation,
            first_buffer: buffers.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES,
            buffers,
            offered: MIN_ARRIVALS,
            received: Vec::with_capacity(MAX_ARRIVALS),
        })
    }

    /// Takes IPv6 packets without a UDP checksum, as RoCE devices send them. IPv4 always does.
    pub(crate) fn accept_zero_checksums(&self) -> io::Result<()> {
        let mut ipv6 = self.ports.iter().filter(|port| port.local.is_ipv6());
        ipv6.try_for_each(|port| {
            sys::set_option(&port.socket, libc::SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)
        })
    }

    /// The first port's address, with the UDP port that the kernel chose if it was asked to.
    pub fn local_addr(&self) -> SocketAddr {
        self.ports[0].local
    }

    /// What the kernel has granted each port for receiving and for sending, in the units of its limits.
    pub fn buffer_bytes(&self) -> io::Result<[usize; 2]> {
        let socket = &self.ports[0].socket;
        // It reports twice that, the other half being for its own bookkeeping.
        Ok([
            socket.recv_buffer_size()? / 2,
            socket.send_buffer_size()? / 2,
        ])
    }

    /// Each port's descriptor, for the event loop to watch.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports.iter().map(|port| port.socket.as_fd())
    }

    /// Says that a port's descriptor was reported readable. Until then, a drained socket is not read.
    pub fn set_readable(&mut self, port: usize) {
        self.ports[port].readable = true;
    }

    /// Each port's address, and whether the host has it on a working link. In doubt, it has.
    pub fn port_states(&self) -> Vec<(IpAddr, bool)> {
        self.with_spare_descriptor(|| {
            let listed = sys::interface_addresses().unwrap_or_default();
            let state = |&Port { local, .. }: &Port| {
                let links = listed.iter().filter(|(address, _)| *address == local.ip());
                // Most of loopback's addresses, and those of local routes, are on no interface.
                let is_local = || {
                    !socket::scout(local)
                        .is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
                };
                (
                    local.ip(),
                    links.map(|&(_, up)| up).max().unwrap_or_else(is_local),
                )
            };
            self.ports.iter().map(state).collect()
        })
    }

    fn with_spare_descriptor<T>(&self, look_up: impl FnOnce() -> T) -> T {
        self.spare_descriptor.set(None);
        let found = look_up();
        self.spare_descriptor
            .set(self.ports[0].socket.try_clone().ok());
        found
    }

    /// The kernel gives one error for a segment above the MTU, a bad route and a device that cannot
    /// segment. The route tells them apart.
    fn diagnose_offload(
        &mut self,
        port: u8,
        to: SocketAddr,
        bytes: usize,
        error: &io::Error,
    ) -> TransmitError {
        match self.route(port, to) {
            Err(_) => TransmitError::Failed,
            Ok(route) if header_bytes(to.ip()) + bytes > route.mtu as usize => {
                TransmitError::TooBig
            }
            Ok(_) => {
                tracing::warn!(%error, %to, "UDP segmentation offload failed, and is now off");
                self.segmentation = false;
                TransmitError::OffloadFailed
            }
        }
    }
}

impl Routes for UdpLink {
    fn route(&self, port: u8, remote: SocketAddr) -> io::Result<Route> {
        self.with_spare_descriptor(|| socket::route(self.ports[usize::from(port)].local, remote))
    }

    fn source_for(&self, remote: SocketAddr) -> Option<IpAddr> {
        self.with_spare_descriptor(|| socket::source_for(remote))
    }
}

impl Link for UdpLink {
    fn is_readable(&self) -> bool {
        self.ports.iter().any(|port| port.readable)
    }

    fn assume_readable(&mut self) {
        self.ports.iter_mut().for_each(|port| port.readable = true);
    }

    fn receive(&mut self) -> io::Result<usize> {
        self.received.clear();
        let readable = self.ports.iter().filter(|port| port.readable).count();
        // Each port has its share, so that a busy one cannot starve another.
        let offered = self.offered.min(MAX_ARRIVALS / readable.max(1));
        let mut failure = None;
        for (index, port) in (0..).zip(&mut self.ports).filter(|(_, port)| port.readable) {
            let before = self.received.len();
            let buffers = self.buffers[self.first_buffer + before * BUFFER_BYTES..]
                .chunks_mut(BUFFER_BYTES)
                .take(offered);
            match sys::receive(&port.socket, index, buffers, &mut self.received) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => failure = Some(error),
                _ => port.readable = self.received.len() - before == offered,
            }
        }
        if let Some(error) = failure.filter(|_| self.received.is_empty()) {
            return Err(error);
        }
        let bytes: usize = self.received.iter().map(|record| record.bytes).sum();
        let count = self.received.len();
        if let Some(fitting_cache) = (TURN_BYTES * count).checked_div(bytes) {
            // Each buffer offered costs a header, which a lone packet should not pay for.
            let likely = (4 * count).max(self.offered / 2);
            self.offered = likely.min(fitting_cache).clamp(MIN_ARRIVALS, MAX_ARRIVALS);
        }
        Ok(count)
    }

    #[inline]
    fn arrival(&self, index: usize) -> Arrival<'_> {
        let record = &self.received[index];
        Arrival {
            port: record.port,
            from: record.from,
            ecn: match record.traffic_class & 0b11 {
                0b00 => Ecn::NotCapable,
                0b11 => Ecn::CongestionExperienced,
                _ => Ecn::Capable,
            },
            packet_bytes: record.packet_bytes.unwrap_or(record.bytes),
            bytes: &self.buffers[self.first_buffer + index * BUFFER_BYTES..][..record.bytes],
        }
    }

    #[inline]
    fn arrival_mut(&mut self, index: usize) -> &mut [u8] {
        &mut self.buffers[self.first_buffer + index * BUFFER_BYTES..][..self.received[index].bytes]
    }

    fn max_train_packets(&self) -> usize {
        if self.segmentation {
            MAX_TRAIN_PACKETS
        } else {
            1
        }
    }

    fn queued_bytes(&self, port: u8) -> usize {
        sys::queued_bytes(&self.ports[usize::from(port)].socket).unwrap_or(0)
    }

    fn overflows(&self) -> u64 {
        let drops = self.ports.iter().flat_map(|port| sys::drops(&port.socket));
        drops.map(u64::from).sum()
    }

    fn transmit<'a>(
        &mut self,
        trains: impl Iterator<Item = Train<impl Iterator<Item = &'a [u8]>>>,
    ) -> Result<usize, TransmitError> {
        let mut trains = trains.peekable();
        let Some(&Train {
            port,
            to,
            packet_bytes,
            packets,
            ..
        }) = trains.peek()
        else {
            return Ok(0);
        };
        let trains = trains.take_while(|train| train.port == port);
        sys::send(&self.ports[usize::from(port)].socket, trains).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM | libc::EINTR) => {
                    TransmitError::Blocked
                }
                Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE) if packets > 1 => {
                    self.diagnose_offload(port, to, packet_bytes, &error)
                }
                Some(libc::EMSGSIZE) => TransmitError::TooBig,
                _ => TransmitError::Failed,
            }
        })
    }
}

impl fmt::Debug for UdpLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UdpLink")
            .field("ports", &self.ports)
            .field("segmentation", &self.segmentation)
            .finish_non_exhaustive()
    }
}
