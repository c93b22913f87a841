//! Who is measured. A new contender is a [`Socket`] in a file of its own, and a [`Contender`].

#[cfg(feature = "aeron-api")]
pub mod aeron;
mod framing;
#[cfg(feature = "nats")]
pub mod nats;
pub mod nng;
pub mod rds;
pub mod relay;
mod sys;
pub mod tcp;
pub mod udp;
pub mod zeromq;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::testbed::topology::MTU;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Contender {
    Rds,
    /// rds with a cluster key
    Keyed,
    #[value(name = "zeromq", alias = "zmq")]
    ZeroMq,
    /// ZeroMQ with CURVE
    Curve,
    /// ZeroMQ over a Unix socket
    Ipc,
    Nng,
    /// Needs --with
    Nats,
    /// Needs --with
    Aeron,
    /// Aeron within one host; needs --with
    AeronIpc,
    Tcp,
    /// TCP with 64 KiB writes: a floor, for streams only
    BatchedTcp,
    /// UDP with GSO between the applications: a floor, for streams only
    Udp,
    /// rds's shape with a CRC and no protocol: a floor
    Relay,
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
            Self::Nats => "NATS",
            Self::Aeron => "Aeron",
            Self::AeronIpc => "Aeron's IPC",
            Self::Udp => "Raw UDP",
            Self::Relay => "Bare relay",
            Self::Curve => "ZeroMQ with CURVE",
            Self::C => "C",
            Self::Tokio => "tokio",
            Self::Preload => "preload",
            Self::Python => "Python",
            Self::Pyzmq => "pyzmq",
        }
    }

    /// What it takes that is not built by default.
    pub fn extra(self) -> Option<Extra> {
        match self {
            Self::Nats => Some(Extra::Nats),
            Self::Aeron | Self::AeronIpc => Some(Extra::Aeron),
            _ => None,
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

/// A peer that is slow to build, and so has a cargo feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Extra {
    Nats,
    Aeron,
}

impl Extra {
    /// The feature that this build would need for it.
    pub fn missing_feature(self) -> Option<&'static str> {
        match self {
            Self::Nats => (!cfg!(feature = "nats")).then_some("nats"),
            Self::Aeron => (!cfg!(feature = "aeron")).then_some("aeron"),
        }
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
    /// The host that the answers of round trips go to.
    pub client: Option<IpAddr>,
    /// The link's, for the contenders that make their own packets.
    pub mtu: usize,
    /// The length of every datagram.
    pub size: usize,
    /// Where this host's daemon, relay or driver is found, for a contender that has one.
    pub daemon: Option<PathBuf>,
    /// The listening end's keys, for ZeroMQ with CURVE.
    pub curve: Option<zeromq::CurveKeys>,
    /// Set if the ends meet within one host: ZeroMQ's at this path, and Aeron's in its driver.
    pub ipc: Option<PathBuf>,
}

impl Setup {
    pub fn new(pattern: Pattern, server: SocketAddr, size: usize) -> Self {
        Self {
            pattern,
            server,
            host: server.ip(),
            client: None,
            mtu: MTU,
            size,
            daemon: None,
            curve: None,
            ipc: None,
        }
    }

    fn daemon(&self) -> Result<&Path> {
        self.daemon.as_deref().context("the host has no daemon")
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

    /// Precedes a pause in a stream, for a socket that holds datagrams back until it has enough.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn recv(&mut self) -> Result<&[u8]>;

    /// Waits for datagrams, shows them to `each`, and returns how many. A library whose ordinary
    /// call delivers many at once uses that.
    #[inline]
    fn deliver(&mut self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        each(self.recv()?).map(|()| 1)
    }

    /// What a reader of the figures should know about this socket, as it turned out at run time.
    fn note(&self) -> Result<Option<String>> {
        Ok(None)
    }
}
