//! The link on a real UDP socket, with segmentation and receive offloads where the kernel has them.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::{fmt, io};

use socket2::{Domain, Socket, Type};

use super::{Arrival, Ecn, Link, Route, Train, TransmitError, header_bytes, sys};
use crate::limits::{
    MAX_ARRIVALS, MAX_TRAIN_PACKETS, MIN_ARRIVALS, SOCKET_BUFFER_BYTES, TURN_BYTES,
};

const CACHE_LINE_BYTES: usize = 64;
/// Holds any UDP payload. The odd cache lines keep the buffers' starts out of one cache set.
const BUFFER_BYTES: usize = (64 << 10) + 25 * CACHE_LINE_BYTES;
const ECN_CAPABLE: u32 = 0b10;

/// A [`Link`] on a non-blocking UDP socket, for an edge-triggered event loop.
pub struct UdpLink {
    socket: Socket,
    /// Given up for each route look-up, so that a process at its descriptor limit can reach new peers.
    spare_descriptor: Option<Socket>,
    local: SocketAddr,
    readable: bool,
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
        let socket = Socket::new(Domain::for_address(local), Type::DGRAM.nonblocking(), None)?;
        // "Probe" forbids fragments and ignores ICMP, which may be filtered or forged.
        if local.is_ipv4() {
            let probe = libc::IP_PMTUDISC_PROBE;
            sys::set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, probe)?;
            socket.set_tos_v4(ECN_CAPABLE)?;
            socket.set_recv_tos_v4(true)?;
        } else {
            let probe = libc::IPV6_PMTUDISC_PROBE;
            sys::set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, probe)?;
            socket.set_only_v6(true)?;
            socket.set_tclass_v6(ECN_CAPABLE)?;
            socket.set_recv_tclass_v6(true)?;
        }
        let bytes = SOCKET_BUFFER_BYTES as libc::c_int;
        for (privileged, capped) in [
            (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
            (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
        ] {
            // Without CAP_NET_ADMIN, the kernel cuts the size down to its limit and says nothing.
            sys::set_option(&socket, libc::SOL_SOCKET, privileged, bytes)
                .or_else(|_| sys::set_option(&socket, libc::SOL_SOCKET, capped, bytes))?;
        }
        if let Err(error) = sys::set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1) {
            tracing::info!(%error, "UDP receive offload is not available");
        }
        let segmentation = sys::option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT).is_ok();
        socket.bind(&local.into())?;
        // Zeroed memory is not resident until a packet lands in it.
        let buffers = vec![0; CACHE_LINE_BYTES + MAX_ARRIVALS * BUFFER_BYTES];
        Ok(Self {
            local: socket.local_addr()?.as_socket().unwrap_or(local),
            spare_descriptor: socket.try_clone().ok(),
            socket,
            readable: true,
            segmentation,
            first_buffer: buffers.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES,
            buffers,
            offered: MIN_ARRIVALS,
            received: Vec::with_capacity(MAX_ARRIVALS),
        })
    }

    /// The bound address, with the port that the kernel chose if it was asked to.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Says that the descriptor was reported readable. Until then, a drained socket is not read.
    pub fn set_readable(&mut self) {
        self.readable = true;
    }

    fn look_up_route(&self, remote: SocketAddr) -> io::Result<Route> {
        // Connecting a UDP socket looks up the route, and sends nothing.
        let socket = Socket::new(Domain::for_address(self.local), Type::DGRAM, None)?;
        let mut source = self.local;
        source.set_port(0);
        socket.bind(&source.into())?;
        socket.connect(&remote.into())?;
        let (mtu, hop_limit) = if remote.is_ipv4() {
            let mtu = sys::option(&socket, libc::IPPROTO_IP, libc::IP_MTU)?;
            (mtu, socket.ttl_v4()?)
        } else {
            let mtu = sys::option(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU)?;
            (mtu, socket.unicast_hops_v6()?)
        };
        Ok(Route {
            mtu: mtu.unsigned_abs(),
            hop_limit: hop_limit.try_into().unwrap_or(u8::MAX),
        })
    }

    /// The kernel gives one error for a segment above the MTU, a bad route and a device that cannot
    /// segment. The route tells them apart.
    fn diagnose_offload(
        &mut self,
        to: SocketAddr,
        bytes: usize,
        error: &io::Error,
    ) -> TransmitError {
        match self.route(to) {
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

impl Link for UdpLink {
    fn route(&mut self, remote: SocketAddr) -> io::Result<Route> {
        self.spare_descriptor = None;
        let route = self.look_up_route(remote);
        self.spare_descriptor = self.socket.try_clone().ok();
        route
    }

    fn is_readable(&self) -> bool {
        self.readable
    }

    fn receive(&mut self) -> io::Result<usize> {
        self.received.clear();
        if !self.readable {
            return Ok(0);
        }
        let buffers = self.buffers[self.first_buffer..]
            .chunks_mut(BUFFER_BYTES)
            .take(self.offered);
        match sys::receive(&self.socket, buffers, &mut self.received) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => self.readable = self.received.len() == self.offered,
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

    fn max_train_packets(&self) -> usize {
        if self.segmentation {
            MAX_TRAIN_PACKETS
        } else {
            1
        }
    }

    fn queued_bytes(&self) -> usize {
        sys::queued_bytes(&self.socket).unwrap_or(0)
    }

    fn transmit<'a>(
        &mut self,
        trains: impl Iterator<Item = Train<impl Iterator<Item = &'a [u8]>>>,
    ) -> Result<usize, TransmitError> {
        let mut trains = trains.peekable();
        let Some(&Train {
            to,
            packet_bytes,
            packets,
            ..
        }) = trains.peek()
        else {
            return Ok(0);
        };
        sys::send(&self.socket, trains).map_err(|error| match error.raw_os_error() {
            Some(libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM | libc::EINTR) => {
                TransmitError::Blocked
            }
            Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE) if packets > 1 => {
                self.diagnose_offload(to, packet_bytes, &error)
            }
            Some(libc::EMSGSIZE) => TransmitError::TooBig,
            _ => TransmitError::Failed,
        })
    }
}

impl AsFd for UdpLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl fmt::Debug for UdpLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UdpLink")
            .field("local", &self.local)
            .field("segmentation", &self.segmentation)
            .finish_non_exhaustive()
    }
}
