//! The InfiniBand layer of Reliable Datagram Sockets. It knows nothing of sockets and ports.
//!
//! [`Hca`] is what every adapter offers. [`SoftHca`] is the one in software, over a [`Link`]:
//! [`UdpLink`] on a real network, [`MemoryLink`] in tests and simulation.

mod hca;
mod limits;
mod link;
mod open;
mod peers;
mod soft;
pub mod subnet;
mod time;

pub use hca::*;
pub use link::{
    Arrival, Ecn, Link, MemoryLink, MemoryPacket, Route, Routes, Train, TransmitError, UdpLink,
};
pub use open::rds_open_rc_channel;
pub use peers::{PeerRule, PeerRuleError, PeerRules, Transport};
pub use soft::SoftHca;
pub use time::Time;
