//! Who is measured. A new contender is a [`Socket`] in a file of its own, and a [`Contender`].

pub mod rds;
pub mod tcp;
pub mod zeromq;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Contender {
    Rds,
    /// rds with a cluster key
    Keyed,
    Tcp,
    #[value(name = "zeromq", alias = "zmq")]
    ZeroMq,
    /// ZeroMQ with CURVE
    Curve,
    C,
    Tokio,
    Preload,
    Python,
    Pyzmq,
}

impl Contender {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Rds => "rds",
            Self::Keyed => "rds with a key",
            Self::Tcp => "TCP",
            Self::ZeroMq => "ZeroMQ",
            Self::Curve => "ZeroMQ with CURVE",
            Self::C => "C",
            Self::Tokio => "tokio",
            Self::Preload => "preload",
            Self::Python => "Python",
            Self::Pyzmq => "pyzmq",
        }
    }

    pub fn needs_daemon(self) -> bool {
        !matches!(self, Self::Tcp | Self::ZeroMq | Self::Curve | Self::Pyzmq)
    }

    /// Whether one receiving socket can serve many senders.
    pub fn fans_in(self) -> bool {
        self != Self::Tcp
    }
}

/// What a socket is for, since some contenders have a type of socket for each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Pattern {
    Stream,
    RoundTrip,
}

/// All that either end needs to open its socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub pattern: Pattern,
    /// Where the listening end is.
    pub server: SocketAddr,
    /// The address of this end's host.
    pub host: IpAddr,
    /// The length of every datagram.
    pub size: usize,
    /// The Unix socket of this host's daemon, for a contender that has one.
    pub daemon: Option<PathBuf>,
    /// The listening end's keys, for ZeroMQ with CURVE.
    pub curve: Option<zeromq::CurveKeys>,
}

/// A blocking socket with default settings, which makes one ordinary call for each datagram.
pub trait Socket: Sized {
    /// Returns once the other end may connect.
    fn listen(setup: &Setup) -> Result<Self>;

    fn connect(setup: &Setup) -> Result<Self>;

    /// Sends to the server or, from the server, to its client.
    fn send(&mut self, datagram: &[u8]) -> Result<()>;

    fn recv(&mut self) -> Result<&[u8]>;

    /// What a reader of the figures should know about this socket, as it turned out at run time.
    fn note(&self) -> Result<Option<String>> {
        Ok(None)
    }
}
