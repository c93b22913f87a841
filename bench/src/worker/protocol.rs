//! What the harness and a worker tell each other, as lines of JSON.

use std::net::{IpAddr, SocketAddr};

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
    /// Sends one datagram at once, and the rest when the schedule says.
    PacedSender(Schedule),
    /// Times each datagram from when it was due to be sent.
    PacedReceiver(Schedule),
    Pinger,
    Echoer,
    /// Sends in turn to the server and to `other`, never waiting for one while the other has room.
    Alternator {
        other: SocketAddr,
    },
    /// Sends each datagram to each of these in turn, from one blocking rds socket. It waits for
    /// [`Request::Start`].
    Scatterer {
        flow: u16,
        servers: Vec<SocketAddr>,
    },
    /// Holds rds sockets open, and does nothing with them.
    Idler {
        sockets: usize,
    },
    /// Pings the daemon on each of these, and waits for all their answers.
    Prober {
        hosts: Vec<IpAddr>,
    },
    /// The bare relay's process on the host of one end.
    Pump {
        listens: bool,
    },
}

/// When the datagrams of a fixed offered load are due, from [`Request::Start`] on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Schedule {
    pub per_s: u64,
    /// So many after the first are a warm-up, and are not timed.
    pub untimed: u64,
}

impl Schedule {
    pub fn due_ns(self, start_ns: u64, index: u64) -> u64 {
        start_ns + index * 1_000_000_000 / self.per_s
    }
}

impl Role {
    pub fn listens(&self) -> bool {
        matches!(
            self,
            Self::Receiver { .. } | Self::PacedReceiver(_) | Self::Echoer
        )
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Sender { .. } | Self::Alternator { .. } | Self::Scatterer { .. } => "sender",
            Self::Idler { .. } => "idler",
            Self::PacedSender(_) => "paced sender",
            Self::Prober { .. } => "prober",
            Self::Pump { .. } => "relay",
            Self::Receiver { .. } | Self::PacedReceiver(_) => "receiver",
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
    /// A [`Schedule`] starts then, by the monotonic clock, which all hosts share.
    Start {
        at_ns: u64,
    },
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
    /// Of round trips, or of the datagrams of a [`Schedule`].
    pub times: Option<Percentiles>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
}
