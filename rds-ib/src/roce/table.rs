//! Every channel, by each of the names that packets and the consumer know it by, and their timers.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};

use hashbrown::HashMap;
use rds_proto::roce::Qpn;

use super::channel::{Channel, End};
use crate::{Carrier, ChannelId, Time};

/// Lower numbers are special, as is the highest.
const QPNS: std::ops::Range<u32> = 16..0xff_ffff;

/// No map is ever walked, so their order cannot leak out.
#[derive(Debug, Default)]
pub struct Table {
    by_qpn: HashMap<Qpn, Box<Channel>>,
    /// By the peer's address, GUID and communication ID.
    by_remote_id: HashMap<(IpAddr, u64, u32), ChannelId>,
    /// By its address, GUID and queue pair, until the channel is over.
    by_remote_qpn: HashMap<(IpAddr, u64, Qpn), ChannelId>,
    /// Those that peers asked for and have not confirmed, and those that are over. Ids rise with time.
    pub half_open: BTreeSet<ChannelId>,
    pub over: BTreeSet<ChannelId>,
    timers: BTreeSet<(Time, ChannelId)>,
    /// Those that may have something to transmit.
    listed: Vec<ChannelId>,
    serial: u64,
}

/// An id ends in its channel's queue pair number, as does the local communication ID.
fn qpn_of(id: ChannelId) -> Qpn {
    Qpn::new(id.0 as u32)
}

impl Table {
    pub fn open_count(&self) -> usize {
        self.by_qpn.len() - self.over.len()
    }

    /// The number is random, so that what was meant for an earlier process finds nothing.
    pub fn next_id(&mut self, random: &mut fastrand::Rng) -> (ChannelId, Qpn) {
        self.serial += 1;
        loop {
            let qpn = Qpn::new(random.u32(QPNS));
            if !self.by_qpn.contains_key(&qpn) {
                let id = Carrier::Roce.mark(self.serial << 24 | u64::from(qpn.get()));
                return (ChannelId(id), qpn);
            }
        }
    }

    pub fn insert(&mut self, channel: Channel) {
        let id = channel.id;
        self.by_qpn.insert(qpn_of(id), Box::new(channel));
        self.arm(id);
    }

    pub fn set_remote(&mut self, id: ChannelId, remote: End) {
        self[id].remote = Some(remote);
        let peer = self[id].peer;
        (self.by_remote_id).insert((peer, remote.guid, remote.communication_id), id);
        (self.by_remote_qpn).insert((peer, remote.guid, remote.qpn), id);
    }

    pub fn mark_over(&mut self, id: ChannelId) {
        self.half_open.remove(&id);
        if let (true, Some(remote)) = (self.over.insert(id), self[id].remote) {
            let peer = self[id].peer;
            self.by_remote_qpn.remove(&(peer, remote.guid, remote.qpn));
        }
    }

    /// Forgets a channel that is over.
    pub fn remove(&mut self, id: ChannelId) {
        self.over.remove(&id);
        if let Some(channel) = self.by_qpn.remove(&qpn_of(id)) {
            if let Some(at) = channel.timer {
                self.timers.remove(&(at, id));
            }
            if let Some(remote) = channel.remote {
                (self.by_remote_id).remove(&(channel.peer, remote.guid, remote.communication_id));
            }
        }
    }

    pub fn get(&self, id: ChannelId) -> Option<&Channel> {
        self.with_qpn(qpn_of(id)).filter(|channel| channel.id == id)
    }

    pub fn get_mut(&mut self, id: ChannelId) -> Option<&mut Channel> {
        let channel = self.by_qpn.get_mut(&qpn_of(id))?;
        (channel.id == id).then_some(channel)
    }

    pub fn with_qpn(&self, qpn: Qpn) -> Option<&Channel> {
        self.by_qpn.get(&qpn).map(Box::as_ref)
    }

    pub fn with_local_id(&self, peer: IpAddr, communication_id: u32) -> Option<&Channel> {
        self.with_qpn(Qpn::new(communication_id))
            .filter(|it| it.local.communication_id == communication_id && it.peer == peer)
    }

    pub fn with_remote_id(&self, peer: IpAddr, guid: u64, id: u32) -> Option<ChannelId> {
        self.by_remote_id.get(&(peer, guid, id)).copied()
    }

    pub fn with_remote_qpn(&self, peer: IpAddr, remote: &End) -> Option<ChannelId> {
        (self.by_remote_qpn.get(&(peer, remote.guid, remote.qpn))).copied()
    }

    /// Has the next flush visit the channel, and set its timer.
    pub fn list(&mut self, id: ChannelId) {
        if !std::mem::replace(&mut self[id].is_listed, true) {
            self.listed.push(id);
        }
    }

    pub fn has_listed(&self) -> bool {
        !self.listed.is_empty()
    }

    pub fn take_listed(&mut self) -> Option<ChannelId> {
        loop {
            let id = self.listed.pop()?;
            if let Some(channel) = self.get_mut(id) {
                channel.is_listed = false;
                return Some(id);
            }
        }
    }

    /// A timer only ever moves forward: most deadlines recede with each packet, and never come.
    pub fn arm(&mut self, id: ChannelId) {
        let channel = &mut self[id];
        let deadline = channel.next_deadline();
        if let Some(at) = deadline.filter(|&at| channel.timer.is_none_or(|set| at < set)) {
            if let Some(set) = channel.timer.replace(at) {
                self.timers.remove(&(set, id));
            }
            self.timers.insert((at, id));
        }
    }

    pub fn first_timer(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn take_due(&mut self, now: Time) -> Option<ChannelId> {
        self.first_timer().filter(|&at| at <= now)?;
        let (_, id) = self.timers.pop_first()?;
        self[id].timer = None;
        Some(id)
    }
}

impl Index<ChannelId> for Table {
    type Output = Channel;

    fn index(&self, id: ChannelId) -> &Channel {
        self.get(id).expect("the channel was just found")
    }
}

impl IndexMut<ChannelId> for Table {
    fn index_mut(&mut self, id: ChannelId) -> &mut Channel {
        self.get_mut(id).expect("the channel was just found")
    }
}
