//! The packets of one turn, gathered into trains for the link.

use std::mem;
use std::ops::Range;

use super::counters::Counters;
use super::paths::Way;
use crate::common::pool::{Pool, Span};
use crate::limits::{
    MAX_BACKLOG_BYTES, MAX_BACKLOG_TIME, MAX_PORT_BACKLOG_TIME, MAX_TRAIN_BYTES, SOCKET_RETRY,
};
use crate::link::{Link, Train, TransmitError};
use crate::{ChannelId, Time};

#[derive(Debug)]
enum Part {
    /// SENDs stay where they were written. They are in the outbox only during one flush.
    Pooled(Span),
    Owned(Range<usize>),
}

/// The channel that a SEND is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// It is told if the packet is too big.
    pub channel: ChannelId,
    /// No other packet is: nothing would slow down if it were marked.
    pub ecn_capable: bool,
}

#[derive(Debug)]
struct QueuedTrain {
    to: Way,
    owner: Option<Owner>,
    packet_bytes: usize,
    packets: usize,
    /// What may still be added. A short packet ends a train.
    room_bytes: usize,
    parts: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
struct Stall {
    since: Time,
    retry_at: Time,
}

#[derive(Debug, Default)]
pub struct Outbox {
    trains: Vec<QueuedTrain>,
    /// How many of the trains the link has taken.
    done: usize,
    parts: Vec<Part>,
    owned: Vec<u8>,
    max_train_packets: usize,
    stall: Option<Stall>,
    /// Channels whose packets the interface refused, with the packets' size.
    too_big: Vec<(ChannelId, usize)>,
    /// Channels whose packets the host would not send, for want of a route or the like.
    refused: Vec<ChannelId>,
    has_several_ports: bool,
    /// A bit for each port that has stayed full. Until it takes a packet, nothing waits for it.
    choked_ports: u8,
}

impl Outbox {
    pub fn new(max_train_packets: usize, has_several_ports: bool) -> Self {
        Self {
            max_train_packets,
            has_several_ports,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.trains.is_empty()
    }

    pub fn is_backed_up(&self) -> bool {
        self.owned.len() >= MAX_BACKLOG_BYTES
    }

    /// When to try again, if the link is full.
    pub fn retry_at(&self) -> Option<Time> {
        self.stall.map(|stall| stall.retry_at)
    }

    pub fn has_too_big(&self) -> bool {
        !self.too_big.is_empty()
    }

    pub fn take_too_big(&mut self) -> Option<(ChannelId, usize)> {
        self.too_big.pop()
    }

    #[inline]
    pub fn take_refused(&mut self) -> Option<ChannelId> {
        self.refused.pop()
    }

    /// Queues a SEND that lies in the pool.
    #[inline]
    pub fn push_pooled(&mut self, to: &Way, owner: Owner, span: Span) {
        let continues = self.couple(to, Some(owner), span.len());
        if let (true, Some(Part::Pooled(last))) = (continues, self.parts.last_mut())
            && last.join(span)
        {
            return;
        }
        self.push_part(Part::Pooled(span));
    }

    /// Queues a copy of a SEND, for the caller to encrypt. The original may have to be sent again.
    #[inline]
    pub fn push_send(&mut self, to: &Way, owner: Owner, packet: &[u8]) -> &mut [u8] {
        self.owned.extend_from_slice(packet);
        self.queue_tail(to, Some(owner), packet.len())
    }

    /// Queues a packet of `bytes` for the caller to write.
    pub fn push_blank(&mut self, to: &Way, bytes: usize) -> &mut [u8] {
        self.push_owned(to, None, bytes)
    }

    /// Queues a packet that belongs to no queue pair, unless too much is waiting.
    pub fn push_copy(&mut self, to: &Way, packet: &[u8], counters: &mut Counters) {
        if !self.is_backed_up() {
            self.push_blank(to, packet.len()).copy_from_slice(packet);
        } else {
            counters.unsent_backlog += 1;
        }
    }

    fn push_owned(&mut self, to: &Way, owner: Option<Owner>, bytes: usize) -> &mut [u8] {
        self.owned.resize(self.owned.len() + bytes, 0);
        self.queue_tail(to, owner, bytes)
    }

    /// Queues the last `bytes` of `owned`.
    #[inline]
    fn queue_tail(&mut self, to: &Way, owner: Option<Owner>, bytes: usize) -> &mut [u8] {
        let start = self.owned.len() - bytes;
        match (self.couple(to, owner, bytes), self.parts.last_mut()) {
            (true, Some(Part::Owned(last))) => last.end += bytes,
            _ => self.push_part(Part::Owned(start..start + bytes)),
        }
        &mut self.owned[start..]
    }

    fn push_part(&mut self, part: Part) {
        self.parts.push(part);
        if let Some(train) = self.trains.last_mut() {
            train.parts.end += 1;
        }
    }

    /// Counts a packet into the last train and returns true, or else into a new one.
    /// Only a channel's SENDs form trains: a probe that is too big must fail alone.
    #[inline]
    fn couple(&mut self, to: &Way, owner: Option<Owner>, bytes: usize) -> bool {
        if let Some(train) = self.trains.last_mut()
            && owner.is_some()
            && train.owner == owner
            && bytes <= train.packet_bytes.min(train.room_bytes)
            && train.packets < self.max_train_packets
        {
            train.packets += 1;
            train.room_bytes = if bytes == train.packet_bytes {
                train.room_bytes - bytes
            } else {
                0
            };
            return true;
        }
        self.trains.push(QueuedTrain {
            to: *to,
            owner,
            packet_bytes: bytes,
            packets: 1,
            room_bytes: MAX_TRAIN_BYTES - bytes,
            parts: self.parts.len()..self.parts.len(),
        });
        false
    }

    /// Gives the link all that it takes. What is left no longer refers to `pool`.
    pub fn transmit(
        &mut self,
        now: Time,
        link: &mut impl Link,
        pool: &Pool,
        counters: &mut Counters,
    ) {
        while let Some(first) = self.trains.get(self.done) {
            let waiting = &self.trains[self.done..];
            counters.send_calls += 1;
            match link.transmit(waiting.iter().map(|train| self.view(train, pool))) {
                Ok(count) => {
                    counters.packets_sent += packets_in(&waiting[..count]);
                    self.choked_ports &= !(1 << first.to.port);
                    self.done += count;
                    self.stall = None;
                }
                Err(TransmitError::Blocked) => {
                    counters.socket_full += 1;
                    let since = self.stall.map_or(now, |stall| stall.since);
                    if self.has_several_ports && now - since >= MAX_PORT_BACKLOG_TIME {
                        self.choked_ports |= 1 << first.to.port;
                    }
                    if self.choked_ports & 1 << first.to.port != 0 {
                        counters.unsent_backlog += first.packets as u64;
                        self.done += 1;
                        self.stall = None;
                        continue;
                    }
                    if now - since >= MAX_BACKLOG_TIME {
                        counters.unsent_backlog += packets_in(waiting);
                        break;
                    }
                    if self
                        .parts
                        .iter()
                        .any(|part| matches!(part, Part::Pooled(_)))
                    {
                        self.repack(pool);
                    }
                    // Doubles the wait so far, so that a socket that stays full is seldom tried.
                    let retry_at = now + SOCKET_RETRY.max(now - since);
                    self.stall = Some(Stall { since, retry_at });
                    return;
                }
                Err(TransmitError::OffloadFailed) if first.packets > link.max_train_packets() => {
                    counters.offload_failures += 1;
                    self.max_train_packets = link.max_train_packets();
                    self.repack(pool);
                }
                Err(TransmitError::TooBig) => {
                    counters.unsent_too_big += first.packets as u64;
                    self.too_big
                        .extend(first.owner.map(|owner| (owner.channel, first.packet_bytes)));
                    self.done += 1;
                }
                Err(TransmitError::Failed | TransmitError::OffloadFailed) => {
                    counters.unsent_socket_error += first.packets as u64;
                    self.refused.extend(first.owner.map(|owner| owner.channel));
                    self.done += 1;
                }
            }
        }
        self.trains.clear();
        self.parts.clear();
        self.owned.clear();
        self.done = 0;
        self.stall = None;
    }

    fn view<'a>(
        &'a self,
        train: &QueuedTrain,
        pool: &'a Pool,
    ) -> Train<impl Iterator<Item = &'a [u8]> + use<'a>> {
        Train {
            port: train.to.port,
            to: train.to.remote,
            packet_bytes: train.packet_bytes,
            packets: train.packets,
            ecn_capable: train.owner.is_some_and(|owner| owner.ecn_capable),
            parts: self.parts[train.parts.clone()]
                .iter()
                .map(|part| match part {
                    Part::Pooled(span) => pool.bytes(*span),
                    Part::Owned(range) => &self.owned[range.clone()],
                }),
        }
    }

    /// Copies the waiting packets out of the pool, into trains of the current length.
    fn repack(&mut self, pool: &Pool) {
        let empty = Self {
            too_big: mem::take(&mut self.too_big),
            refused: mem::take(&mut self.refused),
            choked_ports: self.choked_ports,
            ..Self::new(self.max_train_packets, self.has_several_ports)
        };
        let old = mem::replace(self, empty);
        for train in &old.trains[old.done..] {
            let parts = old.view(train, pool).parts;
            for packet in parts.flat_map(|part| part.chunks(train.packet_bytes)) {
                self.push_owned(&train.to, train.owner, packet.len())
                    .copy_from_slice(packet);
            }
        }
    }
}

fn packets_in(trains: &[QueuedTrain]) -> u64 {
    trains.iter().map(|train| train.packets as u64).sum()
}
