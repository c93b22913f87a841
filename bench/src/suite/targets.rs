//! How much faster than each peer and floor rds is meant to be.

use crate::contender::Contender::{self, *};
use crate::report::{Rival, Target};

pub struct Targets {
    peer: Contender,
    /// What sets this comparison apart from those between two hosts on the usual link.
    conditions: &'static str,
    /// The least ratio of rates: at 64 B, at 1 and 8 KiB, at 64 KiB and at 1 MiB.
    rates: [Option<f64>; 4],
    /// The greatest ratio of median round trips.
    round_trip: Option<f64>,
}

pub const TWO_HOSTS: [Targets; 7] = [
    Targets::new(ZeroMq, [4.0, 3.0, 1.5, 1.2], 0.5),
    Targets::new(Nats, [6.0, 3.0, 2.5, 1.3], 0.5),
    Targets::new(Nng, [6.0, 3.0, 2.5, 1.3], 0.5),
    Targets::new(Relay, [0.5, 0.75, 0.75, 0.75], 1.25),
    Targets::none(Tcp),
    Targets::none(BatchedTcp),
    Targets::none(Udp),
];

pub const JUMBO: [Targets; 1] = [Targets {
    conditions: ", both at MTU 9000",
    ..Targets::new(Aeron, [1.2, 2.0, 2.0, 2.0], 1.0)
}];

pub const ONE_HOST: [Targets; 2] = [
    Targets {
        peer: Ipc,
        conditions: ", on one host",
        rates: [Some(4.0), None, None, None],
        round_trip: Some(0.25),
    },
    Targets {
        conditions: ", on one host",
        ..Targets::none(AeronIpc)
    },
];

impl Targets {
    const fn new(peer: Contender, [small, middle, large, huge]: [f64; 4], round_trip: f64) -> Self {
        Self {
            rates: [Some(small), Some(middle), Some(large), Some(huge)],
            round_trip: Some(round_trip),
            ..Self::none(peer)
        }
    }

    /// Its ratios are only shown.
    const fn none(peer: Contender) -> Self {
        Self {
            peer,
            conditions: "",
            rates: [None; 4],
            round_trip: None,
        }
    }

    pub fn of_rate(&self, size: usize) -> Rival {
        let least = match size {
            64 => self.rates[0],
            1024 | 8192 => self.rates[1],
            65_536 => self.rates[2],
            1_048_576 => self.rates[3],
            _ => None,
        };
        self.rival(least.map(Target::AtLeast))
    }

    pub fn of_round_trip(&self) -> Rival {
        self.rival(self.round_trip.map(Target::AtMost))
    }

    fn rival(&self, target: Option<Target>) -> Rival {
        Rival {
            peer: self.peer,
            label: format!("{}{}", self.peer.name(), self.conditions),
            target,
        }
    }
}
