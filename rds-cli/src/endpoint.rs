//! Hosts and destinations as written on the command line. Only their form is checked here, so
//! that a slip is a usage error whether or not a daemon is running.

use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;

use rds_sock::RdsSocket;

use crate::failure::Result;

/// A name, an IPv4 address, or an IPv6 address with or without brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host(String);

impl Host {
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
        if is_name || bare.parse::<Ipv6Addr>().is_ok() {
            Ok(Self(bare.to_owned()))
        } else {
            Err("expected a host name or an IP address, without a port")
        }
    }
}

/// `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    host: Host,
    port: u16,
}

impl Destination {
    pub fn resolve(&self, socket: &RdsSocket) -> Result<SocketAddr> {
        self.host.resolve(socket, self.port)
    }
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected HOST:PORT, such as db1:4000, 10.0.0.2:4000 or [fd00::2]:4000";
        let (host, port) = text.rsplit_once(':').ok_or(FORM)?;
        if host.contains(':') && !host.ends_with(']') {
            return Err(FORM);
        }
        Ok(Self {
            host: host.parse().map_err(|_| FORM)?,
            port: port
                .parse()
                .map_err(|_| "the port must be a number up to 65535")?,
        })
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
            assert_eq!(text.parse(), Ok(Destination { host, port: 7 }));
        }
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
