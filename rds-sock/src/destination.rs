//! The ways to name a destination.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};

use crate::{Error, Result};

/// A `host:port`, in any form that [`ToSocketAddrs`] takes for one.
///
/// A host name is looked up at every call, which blocks. To send often, look it up once with
/// [`RdsSocket::resolve`](crate::RdsSocket::resolve) or [`RdsSocket::connect`](crate::RdsSocket::connect).
pub trait ToDestination: sealed::Resolve {}

impl<T: sealed::Resolve + ?Sized> ToDestination for T {}

mod sealed {
    use super::{IpAddr, Result, SocketAddr};

    pub trait Resolve {
        /// An address that a node at `local` can send to.
        fn resolve(&self, local: IpAddr) -> Result<SocketAddr>;
    }
}

use sealed::Resolve;

/// Puts an address in the one form that the daemon reports it in, and checks that it is one host
/// that `local` can reach. A node that is not on loopback takes loopback to mean itself.
#[inline]
pub fn check_host(host: IpAddr, local: IpAddr) -> Result<IpAddr> {
    let host = host.to_canonical();
    if host.is_loopback() && !local.is_loopback() {
        Ok(local)
    } else if host.is_unspecified() || host.is_multicast() || host == Ipv4Addr::BROADCAST {
        Err(Error::NotAHost(host))
    } else if host.is_ipv4() != local.is_ipv4() {
        Err(Error::AddressFamily { host, local })
    } else {
        Ok(host)
    }
}

macro_rules! addresses {
    ($($type:ty),*) => {$(
        impl Resolve for $type {
            #[inline]
            fn resolve(&self, local: IpAddr) -> Result<SocketAddr> {
                let addr = SocketAddr::from(*self);
                Ok(SocketAddr::new(check_host(addr.ip(), local)?, addr.port()))
            }
        }
    )*};
}

addresses!(
    SocketAddr,
    SocketAddrV4,
    SocketAddrV6,
    (IpAddr, u16),
    (Ipv4Addr, u16),
    (Ipv6Addr, u16)
);

fn look_up(
    name: impl ToSocketAddrs,
    text: impl Fn() -> String,
    local: IpAddr,
) -> Result<SocketAddr> {
    let unresolved = |cause| Error::Unresolved {
        name: text(),
        cause,
    };
    let mut outcome = Err(unresolved(std::io::ErrorKind::NotFound.into()));
    for addr in name.to_socket_addrs().map_err(unresolved)? {
        outcome = outcome.or_else(|_| addr.resolve(local));
    }
    outcome
}

impl Resolve for str {
    fn resolve(&self, local: IpAddr) -> Result<SocketAddr> {
        match self.parse::<SocketAddr>() {
            Ok(addr) => addr.resolve(local),
            Err(_) => look_up(self, || self.to_owned(), local),
        }
    }
}

impl Resolve for (&str, u16) {
    fn resolve(&self, local: IpAddr) -> Result<SocketAddr> {
        match self.0.parse::<IpAddr>() {
            Ok(host) => (host, self.1).resolve(local),
            Err(_) => look_up(self, || self.0.to_owned(), local),
        }
    }
}

impl Resolve for String {
    fn resolve(&self, local: IpAddr) -> Result<SocketAddr> {
        self.as_str().resolve(local)
    }
}

impl Resolve for (String, u16) {
    fn resolve(&self, local: IpAddr) -> Result<SocketAddr> {
        (self.0.as_str(), self.1).resolve(local)
    }
}

impl<T: Resolve + ?Sized> Resolve for &T {
    #[inline]
    fn resolve(&self, local: IpAddr) -> Result<SocketAddr> {
        (**self).resolve(local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(text: &str, local: &str) -> Result<String> {
        text.resolve(local.parse().unwrap())
            .map(|addr| addr.to_string())
    }

    #[test]
    fn a_mapped_address_is_the_same_destination_as_its_ipv4_form() {
        assert_eq!(
            resolved("[::ffff:192.0.2.9]:7", "192.0.2.1").unwrap(),
            "192.0.2.9:7"
        );
    }

    #[test]
    fn loopback_means_this_node_unless_the_node_is_on_loopback() {
        assert_eq!(resolved("127.0.0.1:7", "192.0.2.1").unwrap(), "192.0.2.1:7");
        assert_eq!(resolved("127.0.0.1:7", "127.0.0.2").unwrap(), "127.0.0.1:7");
    }

    #[test]
    fn what_is_not_one_reachable_host_is_refused() {
        for text in ["0.0.0.0:7", "224.0.0.1:7", "255.255.255.255:7"] {
            assert!(matches!(
                resolved(text, "192.0.2.1"),
                Err(Error::NotAHost(_))
            ));
        }
        assert!(matches!(
            resolved("[2001:db8::1]:7", "192.0.2.1"),
            Err(Error::AddressFamily { .. })
        ));
        assert!(matches!(
            resolved("192.0.2.9", "192.0.2.1"),
            Err(Error::Unresolved { .. })
        ));
    }
}
