//! Destinations as Python writes them. A host's name is told apart, since looking it up blocks.

use std::net::{IpAddr, SocketAddr};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use rds_sock::{RdsSocket, Result};

/// A destination that needs no resolver.
pub enum Destination {
    Addr(SocketAddr),
    /// A service or a group.
    Name(String),
}

/// Evaluates `$call` with `$to` as what the library takes for a destination.
macro_rules! with_destination {
    ($destination:expr, |$to:ident| $call:expr) => {
        match $destination {
            $crate::destination::Destination::Addr($to) => $call,
            $crate::destination::Destination::Name($to) => $call,
        }
    };
}
pub(crate) use with_destination;

/// A destination with a host's name in it.
pub enum Hosted {
    Pair(String, u16),
    Text(String),
    ServiceAt { service: String, host: String },
}

pub enum Parsed {
    Ready(Destination),
    Hosted(Hosted),
}

impl Hosted {
    /// Gives the same destination with the host's address. It blocks.
    pub fn look_up(self, socket: &RdsSocket) -> Result<Destination> {
        Ok(match self {
            Self::Pair(host, port) => Destination::Addr(socket.resolve((host, port))?),
            Self::Text(text) => Destination::Addr(socket.resolve(text)?),
            Self::ServiceAt { service, host } => {
                Destination::Name(format!("{service}@{}", socket.resolve((host, 0))?.ip()))
            }
        })
    }
}

pub fn parse(destination: &Bound<'_, PyAny>) -> PyResult<Parsed> {
    // Python's IPv6 addresses have a flow and a scope too, which RDS does not use.
    if let Ok(pair) = destination.cast::<PyTuple>()
        && matches!(pair.len(), 2 | 4)
    {
        let (host, port) = (pair.get_borrowed_item(0)?, pair.get_borrowed_item(1)?);
        let (host, port): (&str, u16) = (host.extract()?, port.extract()?);
        return Ok(match host.parse() {
            Ok(host) => Parsed::Ready(Destination::Addr(SocketAddr::new(host, port))),
            Err(_) => Parsed::Hosted(Hosted::Pair(host.into(), port)),
        });
    }
    match destination.cast::<PyString>() {
        Ok(text) => Ok(parse_text(text.to_str()?)),
        Err(_) => Err(PyTypeError::new_err(format!(
            "a destination is (host, port), or text such as 'service/NAME', not {destination:?}"
        ))),
    }
}

fn parse_text(text: &str) -> Parsed {
    let is_numeric = |host: &str| host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if text.starts_with("service/")
        && let Some((service, host)) = text.split_once('@')
        && !is_numeric(host)
    {
        let (service, host) = (service.into(), host.into());
        Parsed::Hosted(Hosted::ServiceAt { service, host })
    } else if text.starts_with("service/") || text.starts_with("group/") {
        Parsed::Ready(Destination::Name(text.into()))
    } else if let Ok(addr) = text.parse() {
        Parsed::Ready(Destination::Addr(addr))
    } else {
        Parsed::Hosted(Hosted::Text(text.into()))
    }
}
