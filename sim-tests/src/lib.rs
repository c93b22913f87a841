//! Whole nodes in virtual time: the production daemon, transport and client logic, with the network,
//! the memory and the clock replaced. `docs/simulation.md` says what is simulated and checked.
//!
//! A [`Cluster`] checks the promises as it runs, and panics when one is broken.

mod adapter;
mod client;
mod cluster;
mod ledger;
mod machine;
mod memory;
mod network;
mod payload;
mod swarm;
mod tally;

pub use client::{Client, ClientId, Destination, Message, Seen};
pub use cluster::{Backup, Cluster, Setup};
pub use machine::HostConfig;
pub use network::{Bottleneck, Conditions, Network, Way};
pub use swarm::{Failure, never_fired, run_seed, run_seeds};
pub use tally::Tally;
