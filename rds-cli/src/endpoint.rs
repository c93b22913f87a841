//! Hosts and destinations as written on the command line. Only their form is checked here, so
//! that a slip is a usage error whether or not a daemon is running.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use rds_sock::{DatagramId, Group, Name, NameError, RdsSocket, SendOptions};

use crate::failure::Result;

/// A name, an IPv4 address, or an IPv6 address with or without brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host(String);

impl Host {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn resolve(&self, socket: &RdsSocket, port: u16) -> Result<SocketAddr> {
        Ok(socket.resolve((self.0.as_str(), port))?)
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bracketed = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        let bare = bracketed.unwrap_or(text);
        let is_name = !text.is_empty() && !text.contains([':', '[', ']', '/', ' ']);
        if text.contains(',') {
            Err(
                "expected one host: repeat the flag for more, or in a file write [\"one\", \"two\"]",
            )
        } else if is_name || bare.parse::<Ipv6Addr>().is_ok() {
            Ok(Self(bare.to_owned()))
        } else {
            Err("expected a host name or an IP address, without a port")
        }
    }
}

/// `HOST:PORT`, `service/NAME`, `service/NAME@HOST` or `group/NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Port(Host, u16),
    Service(Name, Option<Host>),
    Group(Group),
}

impl Destination {
    /// Looks up its host, if it has one. A service or a group is left for each send to find.
    pub fn resolve(&self, socket: &RdsSocket) -> Result<Target> {
        Ok(match self {
            Self::Port(host, port) => Target::Addr(host.resolve(socket, *port)?),
            Self::Service(name, None) => Target::Service {
                text: format!("service/{name}"),
                host: None,
            },
            Self::Service(name, Some(host)) => {
                let host = host.resolve(socket, 0)?.ip();
                Target::Service {
                    text: format!("service/{name}@{host}"),
                    host: Some(host),
                }
            }
            Self::Group(group) => Target::Group(*group),
        })
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected HOST:PORT, such as db1:4000, 10.0.0.2:4000 or [fd00::2]:4000, \
                            or service/NAME, service/NAME@HOST or group/NAME";
        let invalid = |cause: NameError| cause.to_string();
        if let Some(group) = text.strip_prefix("group/") {
            return group.parse().map(Self::Group).map_err(invalid);
        }
        if let Some(service) = text.strip_prefix("service/") {
            let (name, host) = match service.split_once('@') {
                Some((name, host)) => (name, Some(host.parse()?)),
                None => (service, None),
            };
            return Ok(Self::Service(name.parse().map_err(invalid)?, host));
        }
        let (host, port) = text.rsplit_once(':').ok_or(FORM)?;
        if host.contains(':') && !host.ends_with(']') {
            return Err(FORM.into());
        }
        Ok(Self::Port(
            host.parse().map_err(|_| FORM)?,
            port.parse()
                .map_err(|_| "the port must be a number up to 65535")?,
        ))
    }
}

/// A destination with no host name left in it, so that a send never waits for DNS.
#[derive(Clone, Debug)]
pub enum Target {
    Addr(SocketAddr),
    Service { text: String, host: Option<IpAddr> },
    Group(Group),
}

impl Target {
    #[inline]
    pub fn send(&self, socket: &RdsSocket, payload: &[u8]) -> rds_sock::Result<DatagramId> {
        let options = SendOptions::new();
        match self {
            Self::Addr(addr) => socket.send_with(payload, addr, options),
            Self::Service { text, .. } => socket.send_with(payload, text, options),
            Self::Group(group) => socket.send_with(payload, group, options),
        }
    }

    /// The command that tells whether its hosts are there.
    pub fn how_to_check(&self) -> String {
        let ping = |host| format!("`rds-cli ping {host}` shows whether the host answers");
        match *self {
            Self::Addr(addr) => ping(addr.ip()),
            Self::Service {
                host: Some(host), ..
            } => ping(host),
            _ => "`rds-cli nodes` shows whether there is a master, and which hosts are up".into(),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addr(addr) => addr.fmt(f),
            Self::Service { text, .. } => text.fmt(f),
            Self::Group(group) => write!(f, "group/{group}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destination_is_a_name_or_an_address_then_a_port() {
        for (text, host) in [
            ("db1:7", "db1"),
            ("10.0.0.2:7", "10.0.0.2"),
            ("[::1]:7", "::1"),
        ] {
            let host = Host(host.into());
            assert_eq!(text.parse(), Ok(Destination::Port(host, 7)));
        }
    }

    #[test]
    fn prefix_decides_even_where_a_name_ends_like_a_port() {
        let name: Name = "db:7".parse().unwrap();
        let host = Some(Host("::1".into()));
        assert_eq!("service/db:7".parse(), Ok(Destination::Service(name, None)));
        assert_eq!(
            "service/db:7@[::1]".parse(),
            Ok(Destination::Service(name, host))
        );
        assert_eq!("group/db:7".parse(), Ok(Destination::Group(name.into())));
    }

    #[test]
    fn ambiguous_or_incomplete_destination_is_refused() {
        for bad in [
            "",
            "db1",
            ":7",
            "db1:",
            "db1:65536",
            "::1:7",
            "[::1]",
            "[db1]:7",
            "service/",
            "service/a b",
            "service/db@",
            "service/db@db1:7",
            "group/",
            "group/db@db1",
            "group/2001:db8::1",
            "services/db",
        ] {
            assert!(bad.parse::<Destination>().is_err(), "{bad:?} was accepted");
        }
    }

    #[test]
    fn host_takes_ipv6_either_way_and_no_port() {
        assert_eq!("[::1]".parse::<Host>(), Ok(Host("::1".into())));
        assert_eq!("::1".parse::<Host>(), Ok(Host("::1".into())));
        assert!("10.0.0.2:7".parse::<Host>().is_err());
    }
}
