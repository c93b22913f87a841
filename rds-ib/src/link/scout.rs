//! Finding out what ICMP says of a UDP port.
//!
//! An adapter's own socket is deaf to ICMP, so that no error for one peer can fail a send to another.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use rds_proto::local::Obstacle;
use socket2::Socket;

use super::{socket, sys};

/// ICMP's "destination unreachable", with the codes for "administratively prohibited".
const UNREACHABLE_TYPE: u8 = 3;
const PROHIBITED_CODES: [u8; 3] = [9, 10, 13];

/// A socket that sends empty datagrams to one port. No call blocks.
#[derive(Debug)]
pub struct Scout(Socket);

impl Scout {
    pub fn open(local: IpAddr, remote: SocketAddr) -> io::Result<Self> {
        let socket = socket::scout((local, 0).into())?;
        socket.set_nonblocking(true)?;
        let (level, name) = match local {
            IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_RECVERR),
            IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
        };
        sys::set_option(&socket, level, name, 1)?;
        socket.connect(&remote.into())?;
        Ok(Self(socket))
    }

    /// What the datagrams so far have met with. If nothing, it sends another.
    pub fn try_again(&self) -> Option<Obstacle> {
        if let Ok(error) = sys::queued_error(&self.0) {
            return obstacle(&error);
        }
        // Any other failure is an error that has just come, and is queued too.
        let error = self.0.send(&[]).err()?;
        (error.raw_os_error() == Some(libc::EPERM)).then_some(Obstacle::BlockedHere)
    }
}

fn obstacle(error: &libc::sock_extended_err) -> Option<Obstacle> {
    // Over IPv4 the error number is that of a host that is not there.
    let is_prohibited = error.ee_origin == libc::SO_EE_ORIGIN_ICMP
        && error.ee_type == UNREACHABLE_TYPE
        && PROHIBITED_CODES.contains(&error.ee_code);
    match io::Error::from_raw_os_error(error.ee_errno.cast_signed()).kind() {
        _ if is_prohibited => Some(Obstacle::Prohibited),
        ErrorKind::PermissionDenied => Some(Obstacle::Prohibited),
        ErrorKind::ConnectionRefused => Some(Obstacle::PortClosed),
        ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Some(Obstacle::Unreachable),
        _ => None,
    }
}
