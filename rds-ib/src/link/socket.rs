//! One port's UDP socket, and the questions about routes that a socket can ask the kernel.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::{Route, sys};
use crate::limits::SOCKET_BUFFER_BYTES;

const ECN_CAPABLE: u32 = 0b10;

/// A non-blocking socket at `local`. If `early`, the host need not have that address yet.
pub fn bind(local: SocketAddr, early: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(local), Type::DGRAM.nonblocking(), None)?;
    // "Probe" forbids fragments, and keeps ICMP, which may be filtered or forged, from open channels.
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
    match local {
        SocketAddr::V4(_) if early => socket.set_freebind_v4(true)?,
        SocketAddr::V6(_) if early => socket.set_freebind_v6(true)?,
        _ => {}
    }
    socket.bind(&local.into())?;
    Ok(socket)
}

/// A socket with nothing to do but to have the address `local`, if the host has it.
pub fn scout(mut local: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(local), Type::DGRAM, None)?;
    local.set_port(0);
    socket.bind(&local.into())?;
    Ok(socket)
}

pub fn route(local: SocketAddr, remote: SocketAddr) -> io::Result<Route> {
    // Connecting a UDP socket looks up the route, and sends nothing.
    let socket = scout(local)?;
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

pub fn source_for(remote: SocketAddr) -> Option<IpAddr> {
    let socket = Socket::new(Domain::for_address(remote), Type::DGRAM, None).ok()?;
    socket.connect(&remote.into()).ok()?;
    Some(socket.local_addr().ok()?.as_socket()?.ip())
}
