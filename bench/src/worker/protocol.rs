//! What the harness and a worker tell each other, as lines of JSON.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::contender::{Contender, Setup};

/// A worker's command-line argument.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub contender: Contender,
    pub setup: Setup,
    pub role: Role,
    /// Finish after this many datagrams, rather than at [`Request::Stop`].
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Role {
    Sender {
        flow: u16,
    },
    Receiver {
        flows: u16,
    },
    Pinger,
    Echoer,
    /// Sends in turn to the server and to `other`, never waiting for one while the other has room.
    Alternator {
        other: SocketAddr,
    },
    /// Sends each datagram to each of these in turn, from one blocking rds socket.
    Scatterer {
        flow: u16,
        servers: Vec<SocketAddr>,
    },
    /// Holds rds sockets open, and does nothing with them.
    Idler {
        sockets: usize,
    },
}

impl Role {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Sender { .. } | Self::Alternator { .. } | Self::Scatterer { .. } => "sender",
            Self::Idler { .. } => "idler",
            Self::Receiver { .. } => "receiver",
            Self::Pinger => "pinger",
            Self::Echoer => "echoer",
        }
    }
}

/// On a worker's standard input, whose end tells the worker to exit.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
    Progress,
    /// The warm-up is over: keep the round trips from here on.
    Record,
    Stop,
}

/// On a worker's standard output.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Ready { note: Option<String> },
    Progress(Progress),
    Finished(Outcome),
}

/// How many datagrams a worker had sent, or received and checked, and when, by the monotonic clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub datagrams: u64,
    pub at_ns: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// How many were sent to the server, or received.
    pub datagrams: u64,
    pub round_trips: Option<RoundTrips>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RoundTrips {
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
}
