//! The ways to name a destination.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};
use std::str::FromStr;

use rds_proto::cluster::{Group, Mgid, Name, NameError};

use crate::shared::RouteKey;
use crate::{Error, Result};

/// Where a datagram is for:
///
/// - a `host:port`, in any form that [`ToSocketAddrs`] takes for one;
/// - `"service/NAME"`, the socket that has registered that name in the cluster;
/// - `"service/NAME@HOST"`, the one that has it on that host, which needs no master;
/// - `"group/NAME"` or `"group/MGID"`, a [`Group`], an [`Mgid`], or the address of one.
///
/// A host name is looked up at every call, which blocks. To send often, look it up once with
/// [`RdsSocket::resolve`](crate::RdsSocket::resolve) or [`RdsSocket::connect`](crate::RdsSocket::connect).
/// A service or a group is looked up when first used, and again only when it has changed.
///
/// ```
/// # use rds_sock::RdsSocket;
/// # test_daemon::run(|| {
/// # let socket = RdsSocket::bind(4000)?;
/// # let addr = socket.local_addr();
/// # socket.register_service("ledger")?;
/// # socket.join_group("news")?;
/// socket.send_to(b"hello", (addr.ip(), 4000))?;
/// socket.send_to(b"hello", format!("{}:4000", addr.ip()))?;
/// socket.send_to(b"hello", "service/ledger")?;
/// socket.send_to(b"hello", "group/news")?;
/// socket.flush()?;
/// # Ok(()) });
/// ```
pub trait ToDestination: sealed::Resolve {}

impl<T: sealed::Resolve + ?Sized> ToDestination for T {}

mod sealed {
    use super::{Group, IpAddr, Name, Result, SocketAddr};
    use crate::shared::RouteKey;

    pub trait Resolve {
        /// What a node at `local` can send to.
        fn resolve(&self, local: IpAddr) -> Result<Target>;

        /// The address, if this is plainly that of one host, so that a send needs no answer first.
        #[inline]
        fn as_address(&self) -> Option<SocketAddr> {
            None
        }

        /// The key of the address, if this is one.
        #[inline]
        fn as_key(&self) -> Option<RouteKey> {
            self.as_address().as_ref().map(RouteKey::of)
        }

        /// Like `resolve`, unless that would block in the system's resolver.
        #[inline]
        fn resolve_at_once(&self, local: IpAddr) -> Result<Lookup> {
            self.resolve(local).map(Lookup::Done)
        }
    }

    #[derive(Debug, PartialEq, Eq)]
    pub enum Lookup {
        Done(Target),
        /// Text for the same destination, with a host's name in it.
        NeedsResolver(String),
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Target {
        Addr(SocketAddr),
        Named(Named),
    }

    /// A destination that the daemon must be asked about.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Named {
        Service(Name),
        ServiceAt(Name, IpAddr),
        Group(Group),
    }
}

pub(crate) use sealed::{Lookup, Named, Resolve, Target};

pub(crate) fn parse_name<T: FromStr<Err = NameError>>(text: &str) -> Result<T> {
    text.parse().map_err(|cause| Error::InvalidName {
        name: text.into(),
        cause,
    })
}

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
            fn resolve(&self, local: IpAddr) -> Result<Target> {
                let addr = SocketAddr::from(*self);
                match Mgid::at(addr) {
                    Some(group) => group.resolve(local),
                    None => Ok(Target::Addr(SocketAddr::new(check_host(addr.ip(), local)?, addr.port()))),
                }
            }

            #[inline]
            fn as_address(&self) -> Option<SocketAddr> {
                Some(SocketAddr::from(*self)).filter(|&addr| Mgid::at(addr).is_none())
            }

            #[inline(always)]
            fn as_key(&self) -> Option<RouteKey> {
                Some(RouteKey::of(&SocketAddr::from(*self)))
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

impl Resolve for Target {
    #[inline]
    fn resolve(&self, _: IpAddr) -> Result<Target> {
        Ok(*self)
    }
}

impl Resolve for Group {
    #[inline]
    fn resolve(&self, _: IpAddr) -> Result<Target> {
        Ok(Target::Named(Named::Group(*self)))
    }
}

impl Resolve for Mgid {
    #[inline]
    fn resolve(&self, local: IpAddr) -> Result<Target> {
        Group::from(*self).resolve(local)
    }
}

fn unbracketed(host: &str) -> &str {
    let bare = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'));
    bare.unwrap_or(host)
}

/// `text` is `NAME` or `NAME@HOST`.
fn service(text: &str, local: IpAddr) -> Result<Target> {
    let Some((name, host)) = text.split_once('@') else {
        return Ok(Target::Named(Named::Service(parse_name(text)?)));
    };
    let name = parse_name(name)?;
    match (unbracketed(host), 0).resolve(local)? {
        Target::Addr(host) => Ok(Target::Named(Named::ServiceAt(name, host.ip()))),
        Target::Named(_) => Err(Error::Unresolved {
            name: host.into(),
            cause: std::io::Error::other("it is a group, not a host"),
        }),
    }
}

fn look_up(name: impl ToSocketAddrs, text: impl Fn() -> String, local: IpAddr) -> Result<Target> {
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
    fn as_address(&self) -> Option<SocketAddr> {
        self.parse::<SocketAddr>().ok()?.as_address()
    }

    fn resolve(&self, local: IpAddr) -> Result<Target> {
        if let Some(name) = self.strip_prefix("service/") {
            return service(name, local);
        }
        if let Some(group) = self.strip_prefix("group/") {
            return parse_name::<Group>(group)?.resolve(local);
        }
        match self.parse::<SocketAddr>() {
            Ok(addr) => addr.resolve(local),
            Err(_) => look_up(self, || self.to_owned(), local),
        }
    }

    fn resolve_at_once(&self, local: IpAddr) -> Result<Lookup> {
        let names_a_host = if let Some(service) = self.strip_prefix("service/") {
            (service.split_once('@'))
                .is_some_and(|(_, host)| unbracketed(host).parse::<IpAddr>().is_err())
        } else if let Ok(addr) = self.parse::<SocketAddr>() {
            return addr.resolve_at_once(local);
        } else {
            !self.starts_with("group/")
        };
        if names_a_host {
            Ok(Lookup::NeedsResolver(self.to_owned()))
        } else {
            self.resolve(local).map(Lookup::Done)
        }
    }
}

impl Resolve for (&str, u16) {
    fn as_address(&self) -> Option<SocketAddr> {
        (self.0.parse::<IpAddr>().ok()?, self.1).as_address()
    }

    fn resolve(&self, local: IpAddr) -> Result<Target> {
        match self.0.parse::<IpAddr>() {
            Ok(host) => (host, self.1).resolve(local),
            Err(_) => look_up(self, || self.0.to_owned(), local),
        }
    }

    fn resolve_at_once(&self, local: IpAddr) -> Result<Lookup> {
        let (host, port) = *self;
        match host.parse::<IpAddr>() {
            Ok(host) => (host, port).resolve_at_once(local),
            // As text it would be taken for a service or a group.
            Err(_) if host.contains('/') => Err(Error::Unresolved {
                name: host.into(),
                cause: std::io::Error::other("it is not a host's name"),
            }),
            Err(_) => Ok(Lookup::NeedsResolver(format!("{host}:{port}"))),
        }
    }
}

impl Resolve for String {
    fn as_address(&self) -> Option<SocketAddr> {
        self.as_str().as_address()
    }

    fn resolve(&self, local: IpAddr) -> Result<Target> {
        self.as_str().resolve(local)
    }

    fn resolve_at_once(&self, local: IpAddr) -> Result<Lookup> {
        self.as_str().resolve_at_once(local)
    }
}

impl Resolve for (String, u16) {
    fn resolve(&self, local: IpAddr) -> Result<Target> {
        (self.0.as_str(), self.1).resolve(local)
    }

    fn resolve_at_once(&self, local: IpAddr) -> Result<Lookup> {
        (self.0.as_str(), self.1).resolve_at_once(local)
    }
}

impl<T: Resolve + ?Sized> Resolve for &T {
    #[inline]
    fn as_address(&self) -> Option<SocketAddr> {
        (**self).as_address()
    }

    #[inline(always)]
    fn as_key(&self) -> Option<RouteKey> {
        (**self).as_key()
    }

    #[inline]
    fn resolve(&self, local: IpAddr) -> Result<Target> {
        (**self).resolve(local)
    }

    #[inline]
    fn resolve_at_once(&self, local: IpAddr) -> Result<Lookup> {
        (**self).resolve_at_once(local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(text: &str, local: &str) -> Result<String> {
        Ok(match text.resolve(local.parse().unwrap())? {
            Target::Addr(addr) => addr.to_string(),
            Target::Named(Named::Service(name)) => format!("service {name}"),
            Target::Named(Named::ServiceAt(name, host)) => format!("service {name} at {host}"),
            Target::Named(Named::Group(group)) => format!("group {}", group.mgid()),
        })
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
    fn services_and_groups_are_told_by_their_prefix() {
        for (text, local, meaning) in [
            ("service/db", "192.0.2.1", "service db"),
            (
                "service/db@192.0.2.9",
                "192.0.2.1",
                "service db at 192.0.2.9",
            ),
            (
                "service/db@[2001:db8::9]",
                "2001:db8::1",
                "service db at 2001:db8::9",
            ),
            (
                "service/db@2001:db8::9",
                "2001:db8::1",
                "service db at 2001:db8::9",
            ),
            // SHA-256 of "abc" starts ba7816bf 8f01cfea 414140de.
            (
                "group/abc",
                "192.0.2.1",
                "group ff15:5244:ba78:16bf:8f01:cfea:4141:40de",
            ),
            ("group/ff12::7", "192.0.2.1", "group ff12::7"),
            ("[ff12::7]:0", "192.0.2.1", "group ff12::7"),
        ] {
            assert_eq!(resolved(text, local).unwrap(), meaning);
        }
    }

    #[test]
    fn only_a_hosts_name_needs_the_resolver() {
        let local = Ipv4Addr::LOCALHOST.into();
        for text in [
            "127.0.0.2:7",
            "service/db",
            "service/db@127.0.0.2",
            "group/news",
        ] {
            let done = Lookup::Done(text.resolve(local).unwrap());
            assert_eq!(text.resolve_at_once(local).unwrap(), done);
        }
        let later = |text: &str| Lookup::NeedsResolver(text.into());
        for text in ["db1:7", "service/db@db1"] {
            assert_eq!(text.to_owned().resolve_at_once(local).unwrap(), later(text));
        }
        assert_eq!(("db1", 7).resolve_at_once(local).unwrap(), later("db1:7"));
        assert!(("service/db", 7).resolve_at_once(local).is_err());
    }

    #[test]
    fn a_bad_name_is_refused_with_its_fault() {
        let long = format!("service/{}", "x".repeat(64));
        for (text, fault) in [
            ("service/", NameError::Empty),
            ("service/@192.0.2.9", NameError::Empty),
            ("group/a b", NameError::Character(' ')),
            ("group/2001:db8::1", NameError::NotAnMgid),
            (&long, NameError::TooLong(64)),
        ] {
            let error = resolved(text, "192.0.2.1").unwrap_err();
            assert!(
                matches!(error, Error::InvalidName { cause, .. } if cause == fault),
                "{text}"
            );
        }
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
