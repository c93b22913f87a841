//! Groups, as the data path sees them.
//!
//! A host that has members gives the group a port of its own ([`members`]). A host that sends keeps
//! a list of those ports ([`roster`]), and copies each datagram to an ordinary flow for each of them
//! ([`fanout`]). Such a flow is a *leg*. So groups get their order, credit and recovery from the
//! code that unicast uses, and only [`gaps`] are new.

mod fanout;
mod gaps;
mod members;
mod progress;
mod reached;
mod roster;

use std::net::Ipv6Addr;

use rds_proto::cluster::Mgid;
use rds_proto::datagram::SocketId;

pub(super) use self::fanout::Batch;
pub(super) use self::members::LocalGroup;
pub(super) use self::progress::Fanout;
use self::roster::NoRoster;
pub use self::roster::Rosters;

/// What a group's runs are pinned to, so that a later owner of its port refuses them.
pub(super) fn pin(group: Mgid) -> SocketId {
    let bits = Ipv6Addr::from(group).to_bits();
    SocketId::from_bits(((bits >> 64) as u64 ^ bits as u64).max(1))
}
