//! One channel: its two ends, and how far its handshake has come.

use std::net::{IpAddr, SocketAddr};

use rds_proto::mad::{CmBody, CmMessage, Cookie, NO_COOKIE, PortList};
use rds_proto::roce::{CrcKey, Psn, Qpn};

use super::migration::{Migration, Stage};
use super::paths::Way;
use super::rc::QueuePair;
use super::secrets::Secrets;
use crate::common::retry::Retry;
use crate::time::earlier;
use crate::{ChannelId, KeyId, Time};

/// What one side announces in its REQ or REP.
#[derive(Clone, Copy, Debug, Default)]
pub struct End {
    /// 0 while not known.
    pub communication_id: u32,
    pub guid: u64,
    pub qpn: Qpn,
    /// The first PSN that this side expects.
    pub starting_psn: Psn,
    pub mtu: usize,
}

/// A way that a CM exchange is tried along, and the MTU of each side's route for it.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub way: Way,
    pub local_mtu: usize,
    pub remote_mtu: usize,
    /// What the callee asked to have returned along it.
    pub cookie: Cookie,
}

impl Offer {
    pub fn new(way: Way, local_mtu: usize, remote_mtu: usize) -> Self {
        Self {
            way,
            local_mtu,
            remote_mtu,
            cookie: NO_COOKIE,
        }
    }
}

#[derive(Debug)]
pub enum State {
    /// Our REQ awaits a REP.
    Requesting(Retry),
    /// The peer's REQ awaits the consumer.
    Requested(Retry),
    /// Our REP awaits an RTU, or data.
    Replied(Retry),
    Established(Box<QueuePair>),
    /// Our DREQ awaits a DREP.
    Disconnecting(Retry),
    TimeWait,
}

#[derive(Debug)]
pub struct Channel {
    pub id: ChannelId,
    /// The peer's identity, and all the addresses that it may send from.
    pub node: IpAddr,
    pub ports: PortList,
    /// The current path.
    pub way: Way,
    /// Empty while the channel is established.
    pub offers: Vec<Offer>,
    /// Only an established channel with more than one path has this.
    pub migration: Option<Box<Migration>>,
    pub local: End,
    pub remote: End,
    /// Whether the peer asked for the channel.
    pub passive: bool,
    pub transaction: u64,
    pub state: State,
    /// The last CM message sent, for as long as it may have to be repeated.
    pub last_message: Option<Box<CmMessage>>,
    pub receive_key: CrcKey,
    /// Every channel of an adapter with a cluster key has these, and no other.
    pub secrets: Option<Box<Secrets>>,
    /// The consumer ended the channel, and hears no more of it.
    pub abandoned: bool,
    /// Its entry among the timers, which may be earlier than it needs.
    pub timer: Option<Time>,
    /// Whether it is on the list of those that the next flush visits.
    pub touched: bool,
}

impl Channel {
    pub fn is_peer(&self, address: &SocketAddr) -> bool {
        self.ports.contains(&address.ip()) && self.way.remote.port() == address.port()
    }

    pub fn key(&self) -> Option<KeyId> {
        self.secrets.as_ref()?.key
    }

    /// Whether the packet is this channel's. With a key it has been opened, which showed that.
    #[inline]
    pub fn verifies(&self, packet: &[u8]) -> bool {
        self.secrets.is_some() || self.receive_key.verifies(packet)
    }

    /// Has copies of a packet refused from now on. That waits until its source is checked, or a copy
    /// from elsewhere that came first would shut out the original.
    #[inline]
    pub fn note_received(&mut self, packet_number: u64) {
        if let Some(secrets) = &mut self.secrets {
            secrets.received.note(packet_number);
        }
    }

    pub fn offer(&self, way: Way) -> Option<Offer> {
        self.offers.iter().copied().find(|offer| offer.way == way)
    }

    /// Settles on `way`, if it was offered.
    pub fn take_offer(&mut self, way: Way) -> bool {
        let Some(offer) = self.offer(way) else {
            return false;
        };
        (self.way, self.local.mtu, self.remote.mtu) = (way, offer.local_mtu, offer.remote_mtu);
        true
    }

    /// What the routes allow on the path that the channel opened on.
    pub fn max_mtu(&self) -> usize {
        self.local.mtu.min(self.remote.mtu)
    }

    /// The MigReq bit of its packets.
    #[inline]
    pub fn mig_req(&self) -> bool {
        (self.migration.as_ref()).is_none_or(|migration| migration.stage == Stage::Migrated)
    }

    pub fn migrating(&mut self) -> Option<(&mut QueuePair, &mut Migration)> {
        match (&mut self.state, &mut self.migration) {
            (State::Established(queue_pair), Some(migration)) => Some((queue_pair, migration)),
            _ => None,
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Disconnecting(_) | State::TimeWait)
    }

    #[inline]
    pub fn queue_pair(&mut self) -> Option<&mut QueuePair> {
        match &mut self.state {
            State::Established(queue_pair) => Some(queue_pair),
            _ => None,
        }
    }

    pub fn retry(&mut self) -> Option<&mut Retry> {
        match &mut self.state {
            State::Requesting(retry)
            | State::Requested(retry)
            | State::Replied(retry)
            | State::Disconnecting(retry) => Some(retry),
            State::Established(_) | State::TimeWait => None,
        }
    }

    pub fn deadline(&mut self, now: Time) -> Option<Time> {
        match &self.state {
            State::Established(queue_pair) => {
                let migration = self.migration.as_ref();
                let migration_at =
                    migration.and_then(|migration| migration.deadline(queue_pair, self.passive));
                earlier(queue_pair.deadline(now), migration_at)
            }
            _ => self.retry().map(|retry| retry.due_at),
        }
    }

    pub fn message(&self, body: CmBody) -> CmMessage {
        CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: self.transaction,
            local_id: self.local.communication_id,
            remote_id: self.remote.communication_id,
            body,
        }
    }
}
