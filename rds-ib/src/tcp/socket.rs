//! Making TCP sockets, and setting their options.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Poll, Token};
use socket2::{Domain, Socket, TcpKeepalive, Type};

use crate::limits::{MAX_SILENCE, TCP_MAX_HALF_OPEN, TURN_BYTES};
use crate::link::sys;

/// As in Linux's `rds_tcp_keepalive`: the idle time, the interval and the count are all five.
const LINUX_KEEPALIVE: u32 = 5;

fn new(local: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(local), Type::STREAM.nonblocking(), None)
}

pub fn listen(local: SocketAddr) -> io::Result<Socket> {
    let socket = new(local)?;
    // An earlier daemon's connections may still be closing.
    socket.set_reuse_address(true)?;
    socket.bind(&local.into())?;
    socket.listen(TCP_MAX_HALF_OPEN as i32)?;
    Ok(socket)
}

/// A socket that will call from `local`'s address, by which the peer knows this node.
pub fn caller(mut local: SocketAddr) -> io::Result<Socket> {
    let socket = new(local)?;
    // A port chosen at `connect` can be shared among peers, and keeps no listener from binding.
    sys::set_option(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
    socket.set_reuse_address(true)?;
    local.set_port(0);
    socket.bind(&local.into())?;
    Ok(socket)
}

pub fn tune(socket: &Socket, is_raw: bool) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    if is_raw {
        let period = Duration::from_secs(LINUX_KEEPALIVE.into());
        let keepalive = TcpKeepalive::new().with_time(period).with_interval(period);
        socket.set_tcp_keepalive(&keepalive.with_retries(LINUX_KEEPALIVE))
    } else {
        // What waits in the kernel can no longer be overtaken, or dropped at its deadline.
        socket.set_tcp_notsent_lowat(TURN_BYTES as u32)?;
        socket.set_tcp_user_timeout(Some(MAX_SILENCE))
    }
}

/// Closing the socket ends the watch.
pub fn watch(poll: &Poll, socket: &Socket, token: Token) -> io::Result<()> {
    let interest = Interest::READABLE | Interest::WRITABLE;
    (poll.registry()).register(&mut SourceFd(&socket.as_raw_fd()), token, interest)
}
