//! The subnet's RC channels, and the MADs that wait to enter and leave them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::{iter, mem};

use rds_proto::mad::MAD_BYTES;
use rds_proto::mad::sa::{Assembler, SaMessage};

use super::limits::{MAX_REPLY_BYTES, MAX_REQUEST_BYTES, MAX_URGENT};
use crate::{ChannelId, Hca, SendStatus, Time};

type Mad = [u8; MAD_BYTES];

/// Who opened a channel. That end polls, and the other answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Dialled,
    Accepted,
}

#[derive(Debug)]
pub struct Link {
    pub remote: IpAddr,
    pub origin: Origin,
    pub heard_at: Time,
    pub polled_at: Time,
    pub assembler: Assembler,
    pub is_established: bool,
    /// Established, and not blocked.
    writable: bool,
    /// Single MADs that pass a long table, so that it does not look like silence.
    urgent: VecDeque<Mad>,
    /// What is left of the message being sent.
    bulk: VecDeque<Mad>,
}

#[derive(Debug, Default)]
pub struct Links {
    by_channel: BTreeMap<ChannelId, Link>,
    by_remote: BTreeMap<(IpAddr, Origin), Vec<ChannelId>>,
    /// Those that may have something to send.
    ready: BTreeSet<ChannelId>,
    closing: Vec<ChannelId>,
}

impl Links {
    pub fn insert(&mut self, now: Time, channel: ChannelId, remote: IpAddr, origin: Origin) {
        let link = Link {
            remote,
            origin,
            heard_at: now,
            polled_at: Time::ZERO,
            assembler: Assembler::new(match origin {
                Origin::Dialled => MAX_REPLY_BYTES,
                Origin::Accepted => MAX_REQUEST_BYTES,
            }),
            is_established: false,
            writable: false,
            urgent: VecDeque::new(),
            bulk: VecDeque::new(),
        };
        self.by_channel.insert(channel, link);
        self.by_remote
            .entry((remote, origin))
            .or_default()
            .push(channel);
    }

    /// Forgets the link at once, and disconnects in the next `transmit`.
    pub fn close(&mut self, channel: ChannelId) -> Option<Link> {
        let link = self.by_channel.remove(&channel)?;
        let key = (link.remote, link.origin);
        if let Some(channels) = self.by_remote.get_mut(&key) {
            channels.retain(|&other| other != channel);
            if channels.is_empty() {
                self.by_remote.remove(&key);
            }
        }
        self.closing.push(channel);
        Some(link)
    }

    pub fn close_all(&mut self) {
        self.closing
            .extend(mem::take(&mut self.by_channel).into_keys());
        self.by_remote.clear();
    }

    pub fn len(&self) -> usize {
        self.by_channel.len()
    }

    pub fn get(&self, channel: ChannelId) -> Option<&Link> {
        self.by_channel.get(&channel)
    }

    pub fn get_mut(&mut self, channel: ChannelId) -> Option<&mut Link> {
        self.by_channel.get_mut(&channel)
    }

    /// The oldest first.
    pub fn with(&self, remote: IpAddr, origin: Origin) -> &[ChannelId] {
        self.by_remote
            .get(&(remote, origin))
            .map_or(&[], Vec::as_slice)
    }

    pub fn select(&self, wanted: impl Fn(&Link) -> bool) -> Vec<ChannelId> {
        let links = self.by_channel.iter().filter(|(_, link)| wanted(link));
        links.map(|(&channel, _)| channel).collect()
    }

    /// Counts every link's silence from now.
    pub fn forgive_silence(&mut self, now: Time) {
        self.by_channel
            .values_mut()
            .for_each(|link| link.heard_at = now);
    }

    pub fn set_writable(&mut self, channel: ChannelId) {
        if let Some(link) = self.get_mut(channel) {
            (link.is_established, link.writable) = (true, true);
            self.wake(channel);
        }
    }

    /// The link's source has something to send.
    pub fn wake(&mut self, channel: ChannelId) {
        self.ready.insert(channel);
    }

    /// Sends a single MAD ahead of all else, unless the peer has stopped reading.
    pub fn send_urgent(&mut self, channel: ChannelId, message: &SaMessage) {
        if let Some(link) = self
            .get_mut(channel)
            .filter(|link| link.urgent.len() < MAX_URGENT)
        {
            link.urgent.extend(message.mads());
            self.wake(channel);
        }
    }

    /// Sends a table ahead of what the link's source has yet to give.
    pub fn send_table(&mut self, channel: ChannelId, message: &SaMessage) {
        if let Some(link) = self.get_mut(channel) {
            link.bulk.extend(message.mads());
            self.wake(channel);
        }
    }

    /// Sends what the channels take. `source` is asked for a link's next message only when there is
    /// room for it, so that a peer that does not read costs one message.
    pub fn transmit(
        &mut self,
        now: Time,
        hca: &mut impl Hca,
        mut source: impl FnMut(ChannelId, IpAddr) -> Option<SaMessage>,
    ) {
        for channel in self.closing.drain(..) {
            hca.disconnect(now, channel);
        }
        for channel in mem::take(&mut self.ready) {
            let Some(link) = self.get_mut(channel).filter(|link| link.writable) else {
                continue;
            };
            let mut mads = iter::from_fn(|| {
                if link.urgent.is_empty() && link.bulk.is_empty() {
                    link.bulk = source(channel, link.remote)?.mads().collect();
                }
                link.urgent.pop_front().or_else(|| link.bulk.pop_front())
            });
            let status = hca.send(now, channel, &mut |buffer| {
                let slots = buffer.as_chunks_mut().0.iter_mut();
                let filled = slots.zip(&mut mads).map(|(slot, mad)| *slot = mad);
                filled.count() * MAD_BYTES
            });
            link.writable = status == SendStatus::Drained;
            if link.bulk.is_empty() {
                link.bulk = VecDeque::new();
            }
        }
    }
}
