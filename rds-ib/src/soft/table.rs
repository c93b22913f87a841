//! All channels, with the indexes that packets and timers find them by.
//!
//! No map is ever iterated, so hash order cannot reach behaviour.

use std::collections::{BTreeSet, VecDeque};
use std::hash::RandomState;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};

use hashbrown::HashMap;
use rds_proto::mad::PortList;
use rds_proto::roce::{CrcKey, Psn, Qpn};
use slab::Slab;

use super::channel::{Channel, End, State};
use super::migration::Migration;
use super::paths::Way;
use crate::limits::{MAX_HALF_OPEN, MAX_TIME_WAIT, TIME_WAIT};
use crate::{ChannelId, Time};

/// An id is a serial number above a slot, so ids order by age.
const SLOT_BITS: u32 = 20;

#[inline]
fn slot(id: ChannelId) -> usize {
    (id.0 & ((1 << SLOT_BITS) - 1)) as usize
}

#[derive(Debug, Default)]
pub struct ChannelTable {
    channels: Slab<Channel>,
    serial: u64,
    // We choose these keys, so the fast hash is safe.
    by_qpn: HashMap<Qpn, ChannelId>,
    by_communication_id: HashMap<u32, ChannelId>,
    // Peers choose these.
    by_request: HashMap<(IpAddr, u64, u32), ChannelId, RandomState>,
    /// Under each of the peer's ports.
    by_peer_qpn: HashMap<(IpAddr, Qpn), ChannelId, RandomState>,
    half_open: BTreeSet<ChannelId>,
    /// The channels that can migrate, by their peer's identity.
    migrating: BTreeSet<(IpAddr, ChannelId)>,
    /// Closed channels, with the time that each may be forgotten.
    closed: VecDeque<(Time, ChannelId)>,
    timers: BTreeSet<(Time, ChannelId)>,
}

impl ChannelTable {
    /// Adds a channel whose end has fresh identifiers. `ports` starts with the peer's identity.
    pub fn insert(
        &mut self,
        ports: PortList,
        way: Way,
        guid: u64,
        state: State,
        random: &mut fastrand::Rng,
    ) -> ChannelId {
        let mut local = End {
            guid,
            starting_psn: Psn::new(random.u32(..)),
            ..End::default()
        };
        while local.communication_id == 0
            || self
                .by_communication_id
                .contains_key(&local.communication_id)
        {
            local.communication_id = random.u32(..);
        }
        // The lowest numbers and the highest have special meanings.
        while local.qpn.get() == 0 || self.by_qpn.contains_key(&local.qpn) {
            local.qpn = Qpn::new(random.u32(16..0x00ff_ffff));
        }
        self.serial += 1;
        let id = ChannelId(self.serial << SLOT_BITS | self.channels.vacant_key() as u64);
        let passive = matches!(state, State::Requested(_));
        if passive {
            self.half_open.insert(id);
        }
        self.by_qpn.insert(local.qpn, id);
        self.by_communication_id.insert(local.communication_id, id);
        self.channels.insert(Channel {
            id,
            node: ports[0],
            ports,
            way,
            offers: Vec::new(),
            migration: None,
            local,
            remote: End::default(),
            passive,
            transaction: random.u64(..),
            state,
            last_message: None,
            receive_key: CrcKey::NONE,
            secrets: None,
            abandoned: false,
            timer: None,
            touched: false,
        });
        id
    }

    /// Records the peer's end, once its REQ or REP has come.
    pub fn set_remote(&mut self, id: ChannelId, remote: End) {
        let channel = &mut self.channels[slot(id)];
        channel.remote = remote;
        channel.receive_key =
            CrcKey::for_channel(remote.communication_id, channel.local.communication_id);
        for &port in channel.ports.iter() {
            self.by_peer_qpn.insert((port, remote.qpn), id);
        }
        if channel.passive {
            self.by_request
                .insert((channel.node, remote.guid, remote.communication_id), id);
        }
    }

    /// For a channel that is not closed, and whose peer's end is known.
    pub fn set_ports(&mut self, id: ChannelId, ports: PortList) {
        self.unlist_peer_qpn(id);
        self[id].ports = ports;
        self.set_remote(id, self[id].remote);
    }

    fn unlist_peer_qpn(&mut self, id: ChannelId) {
        let channel = &self.channels[slot(id)];
        for &port in channel.ports.iter() {
            let key = (port, channel.remote.qpn);
            if self.by_peer_qpn.get(&key) == Some(&id) {
                self.by_peer_qpn.remove(&key);
            }
        }
    }

    pub fn set_migration(&mut self, id: ChannelId, migration: Migration) {
        self.migrating.insert((self[id].node, id));
        self[id].migration = Some(Box::new(migration));
    }

    /// The channels that can migrate: those to one node, or all.
    pub fn migrating(&self, node: Option<IpAddr>) -> Vec<ChannelId> {
        let entries = match node {
            Some(node) => self
                .migrating
                .range((node, ChannelId(0))..=(node, ChannelId(u64::MAX))),
            None => self.migrating.range(..),
        };
        entries.map(|&(_, id)| id).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Channel> {
        self.channels.iter().map(|(_, channel)| channel)
    }

    #[inline]
    pub fn get(&self, id: ChannelId) -> Option<&Channel> {
        self.channels
            .get(slot(id))
            .filter(|channel| channel.id == id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: ChannelId) -> Option<&mut Channel> {
        self.channels
            .get_mut(slot(id))
            .filter(|channel| channel.id == id)
    }

    #[inline]
    pub fn by_qpn(&self, qpn: Qpn) -> Option<ChannelId> {
        self.by_qpn.get(&qpn).copied()
    }

    pub fn by_communication_id(&self, communication_id: u32) -> Option<ChannelId> {
        self.by_communication_id.get(&communication_id).copied()
    }

    pub fn by_request(&self, peer: IpAddr, guid: u64, communication_id: u32) -> Option<ChannelId> {
        self.by_request
            .get(&(peer, guid, communication_id))
            .copied()
    }

    /// Finds only channels that are not closed.
    pub fn by_peer_qpn(&self, peer: IpAddr, qpn: Qpn) -> Option<ChannelId> {
        self.by_peer_qpn.get(&(peer, qpn)).copied()
    }

    /// Channels that are open, or that we are opening.
    pub fn open_count(&self) -> usize {
        self.channels.len() - self.half_open.len() - self.closed.len()
    }

    /// The oldest half-open channel, if another has no room beside it.
    pub fn half_open_to_displace(&self) -> Option<ChannelId> {
        self.half_open
            .first()
            .copied()
            .filter(|_| self.half_open.len() >= MAX_HALF_OPEN)
    }

    pub fn mark_established(&mut self, id: ChannelId) {
        self.half_open.remove(&id);
    }

    pub fn mark_closed(&mut self, now: Time, id: ChannelId) {
        self.half_open.remove(&id);
        self.closed.push_back((now + TIME_WAIT, id));
        self.unlist_peer_qpn(id);
        if self[id].migration.take().is_some() {
            self.migrating.remove(&(self[id].node, id));
        }
    }

    /// Forgets the closed channels that are too old or too many. This needs no timer of its own.
    #[inline]
    pub fn forget_closed(&mut self, now: Time) {
        while let Some(&(expiry, id)) = self.closed.front()
            && (expiry <= now || self.closed.len() > MAX_TIME_WAIT)
        {
            self.closed.pop_front();
            self.disarm(id);
            let Channel {
                node,
                local,
                remote,
                passive,
                ..
            } = self.channels.remove(slot(id));
            self.by_qpn.remove(&local.qpn);
            self.by_communication_id.remove(&local.communication_id);
            if passive {
                self.by_request
                    .remove(&(node, remote.guid, remote.communication_id));
            }
        }
    }

    /// Makes sure that the channel's timer is no later than it needs. One that is too early is left
    /// to fire, so a busy channel seldom touches the tree.
    pub fn arm(&mut self, now: Time, id: ChannelId) {
        let channel = &mut self[id];
        if let Some(deadline) = channel.deadline(now)
            && channel.timer.is_none_or(|timer| deadline < timer)
        {
            self.disarm(id);
            // One in the past would count as lateness.
            let deadline = deadline.max(now);
            self[id].timer = Some(deadline);
            self.timers.insert((deadline, id));
        }
    }

    pub fn disarm(&mut self, id: ChannelId) {
        if let Some(timer) = self[id].timer.take() {
            self.timers.remove(&(timer, id));
        }
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|&(timer, _)| timer)
    }

    /// A channel whose timer has come, and the time that it was set for.
    pub fn take_expired(&mut self, now: Time) -> Option<(Time, ChannelId)> {
        let &(at, id) = self.timers.first().filter(|(timer, _)| *timer <= now)?;
        self.disarm(id);
        Some((at, id))
    }

    pub fn visit_gauges(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        visit("channels_open", self.open_count() as u64);
        visit("channels_half_open", self.half_open.len() as u64);
        visit("channels_in_time_wait", self.closed.len() as u64);
    }
}

/// For ids that the table itself has just given out.
impl Index<ChannelId> for ChannelTable {
    type Output = Channel;

    #[inline]
    fn index(&self, id: ChannelId) -> &Channel {
        &self.channels[slot(id)]
    }
}

impl IndexMut<ChannelId> for ChannelTable {
    #[inline]
    fn index_mut(&mut self, id: ChannelId) -> &mut Channel {
        &mut self.channels[slot(id)]
    }
}
