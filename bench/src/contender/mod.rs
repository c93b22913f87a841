//! Who is measured. A new contender is a [`Socket`] in a file of its own, and a [`Contender`].

pub mod nng;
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
    /// TCP with 64 KiB writes: a floor, for streams only
    BatchedTcp,
    #[value(name = "zeromq", alias = "zmq")]
    ZeroMq,
    /// ZeroMQ with CURVE
    Curve,
    /// ZeroMQ over a Unix socket
    Ipc,
    Nng,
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
            Self::BatchedTcp => "Batched TCP",
            Self::ZeroMq => "ZeroMQ",
            Self::Ipc => "ZeroMQ's ipc",
            Self::Nng => "NNG",
            Self::Curve => "ZeroMQ with CURVE",
            Self::C => "C",
            Self::Tokio => "tokio",
            Self::Preload => "preload",
            Self::Python => "Python",
            Self::Pyzmq => "pyzmq",
        }
    }

    pub fn needs_daemon(self) -> bool {
        use Contender::*;
        matches!(self, Rds | Keyed | C | Tokio | Preload | Python)
    }

    /// Whether one receiving socket can serve many senders.
    pub fn fans_in(self) -> bool {
        !matches!(self, Self::Tcp | Self::BatchedTcp)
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
    /// Where the listening end is instead, for ZeroMQ's ipc.
    pub ipc: Option<PathBuf>,
}

impl Setup {
    pub fn new(pattern: Pattern, server: SocketAddr, size: usize) -> Self {
        Self {
            pattern,
            server,
            host: server.ip(),
            size,
            daemon: None,
            curve: None,
            ipc: None,
        }
    }

    /// The listening end, as ZeroMQ and NNG write it.
    fn url(&self) -> String {
        match &self.ipc {
            Some(path) => format!("ipc://{}", path.display()),
            None => format!("tcp://{}", self.server),
        }
    }
}

/// A blocking socket with default settings, which makes one ordinary call for each datagram.
pub trait Socket: Sized {
    /// Returns once the other end may connect.
    fn listen(setup: &Setup) -> Result<Self>;

    fn connect(setup: &Setup) -> Result<Self>;

    /// Sends to the server or, from the server, to its client.
    fn send(&mut self, datagram: &[u8]) -> Result<()>;

    /// Ends a stream, for a socket that holds datagrams back until it has enough.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn recv(&mut self) -> Result<&[u8]>;

    /// What a reader of the figures should know about this socket, as it turned out at run time.
    fn note(&self) -> Result<Option<String>> {
        Ok(None)
    }
}
