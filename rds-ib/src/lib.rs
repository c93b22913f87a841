//! The InfiniBand layer of Reliable Datagram Sockets. It knows nothing of sockets and ports.
//!
//! [`Hca`] is what every adapter offers. [`SoftHca`] is the one in software, over a [`Link`]:
//! [`UdpLink`] on a real network, [`MemoryLink`] in tests and simulation. [`TcpHca`] carries
//! channels over TCP, [`RoceHca`] in standard RoCEv2 and [`VerbsHca`] through an RDMA device.
//! [`RoutingHca`] chooses among them by [`PeerRules`].
//!
//! This crate serves `rds-daemon`. Only the types that that one exports again are a stable interface.

mod carrier;
mod common;
mod crypto;
mod hca;
#[doc(hidden)]
pub mod internal;
mod link;
mod log_limit;
mod open;
mod peers;
mod prefix;
mod roce;
mod router;
mod soft;
pub mod subnet;
mod tap;
mod tcp;
mod time;
mod verbs;

use rds_proto::limits::transport as limits;

pub use carrier::Carrier;
pub use crypto::{Entropy, Key, KeyFault, KeyId, Keyring};
pub use hca::*;
pub use link::{
    Arrival, Ecn, Link, MemoryLink, MemoryPacket, Route, Routes, Scout, Train, TransmitError,
    UdpLink,
};
#[doc(hidden)]
pub use log_limit::LogLimit;
pub use open::rds_open_rc_channel;
pub use peers::{PeerRule, PeerRuleError, PeerRules, Transport};
pub use prefix::{AllowList, Prefix, PrefixError};
pub use roce::RoceHca;
pub use router::{BindError, RoutingHca};
pub use soft::SoftHca;
#[doc(hidden)]
pub use tap::{Content, Observer};
pub use tcp::TcpHca;
pub use time::Time;
pub use verbs::{VerbsError, VerbsHca};
