//! The adapter apart from its link: hands packets and timers to channels, and queues the results.

use std::collections::VecDeque;
use std::ops::Range;
use std::{fmt, mem};

use rds_proto::roce::{CrcKey, Packet, Qpn, SEND_HEADER_BYTES, reset_packet};
use ringbuf::LocalRb;
use ringbuf::storage::Heap;
use ringbuf::traits::Observer;

use super::Resources;
use super::channel::State;
use super::cm::Lookups;
use super::counters::DropReason;
use super::migration::Stage;
use super::paths::{PathCache, ReducedPaths, Way};
use super::pool::Span;
use super::rc::{Failure, Incoming};
use super::table::ChannelTable;
use crate::limits::{
    ACK_ALONG_BYTES, BUSY_TURN_BYTES, COMPLETION_QUEUE_ENTRIES, STRAY_ANSWER_BURST,
    STRAY_ANSWER_INTERVAL,
};
use crate::link::{Arrival, Ecn, header_bytes};
use crate::{ChannelId, CloseReason, PrivateData, Routes, SendStatus, ServiceId, Time};

/// The most that one packet or timer completes: a channel closed or established, and one more.
const COMPLETIONS_PER_STEP: usize = 2;

/// An event, before it borrows its bytes.
#[derive(Debug)]
pub enum Completion {
    Request(ServiceId, PrivateData),
    Established,
    /// A message that lies in the link's current batch.
    Message {
        arrival: usize,
        bytes: Range<usize>,
    },
    /// A message that waited in the reorder pool.
    Reordered(Span),
    Closed(CloseReason),
}

pub struct Engine {
    pub(super) guid: u64,
    pub(super) random: fastrand::Rng,
    pub(super) services: Vec<ServiceId>,
    pub(super) channels: ChannelTable,
    pub(super) paths: PathCache,
    pub(super) reduced_paths: ReducedPaths,
    pub(super) lookups: Lookups,
    pub(super) resources: Resources,
    completions: LocalRb<Heap<(ChannelId, Completion)>>,
    /// The channel whose gap has just closed. Its early messages go ahead of the next packet.
    catching_up: Option<ChannelId>,
    /// The channels that the next flush visits, so that it never looks at idle ones.
    touched: Vec<ChannelId>,
    writable: VecDeque<ChannelId>,
    turn_bytes: usize,
    /// When the allowance of answers to strays will be whole again.
    strays_repaid_at: Time,
}

impl Engine {
    pub fn new(seed: u64, paths: PathCache, resources: Resources) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            guid: random.u64(1..),
            random,
            services: Vec::new(),
            channels: ChannelTable::default(),
            paths,
            reduced_paths: ReducedPaths::default(),
            lookups: Lookups::default(),
            resources,
            completions: LocalRb::new(COMPLETION_QUEUE_ENTRIES),
            catching_up: None,
            touched: Vec::new(),
            writable: VecDeque::new(),
            turn_bytes: 0,
            strays_repaid_at: Time::ZERO,
        }
    }

    /// Whether the completion queue can take what one more packet or timer may cause.
    #[inline]
    pub fn can_step(&self) -> bool {
        self.completions.vacant_len() >= COMPLETIONS_PER_STEP
    }

    #[inline]
    pub fn complete(&mut self, id: ChannelId, completion: Completion) {
        let pushed = self.completions.try_push((id, completion));
        assert!(
            pushed.is_ok(),
            "a step began without room for its completions"
        );
    }

    #[inline]
    pub fn take_completion(&mut self) -> Option<(ChannelId, Completion)> {
        self.completions.try_pop()
    }

    pub fn take_writable(&mut self) -> Option<ChannelId> {
        loop {
            let id = self.writable.pop_front()?;
            if self
                .channels
                .get(id)
                .is_some_and(|channel| !channel.is_closed())
            {
                return Some(id);
            }
        }
    }

    pub fn may_answer_stray(&mut self, now: Time) -> bool {
        let allowed = self.strays_repaid_at - now < STRAY_ANSWER_INTERVAL * STRAY_ANSWER_BURST;
        if allowed {
            self.strays_repaid_at = self.strays_repaid_at.max(now) + STRAY_ANSWER_INTERVAL;
        } else {
            self.resources.counters.stray_answers_suppressed += 1;
        }
        allowed
    }

    #[inline]
    pub(super) fn touch(&mut self, id: ChannelId) {
        if !mem::replace(&mut self.channels[id].touched, true) {
            self.touched.push(id);
        }
    }

    /// Handles the packet at `place` in the batch's arrival number `index`.
    #[inline]
    pub fn on_packet(
        &mut self,
        now: Time,
        index: usize,
        arrival: &Arrival<'_>,
        place: Range<usize>,
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        let bytes = &arrival.bytes[place.clone()];
        let way = Way {
            port: arrival.port,
            remote: arrival.from,
        };
        match Packet::parse(bytes).map_err(|_| DropReason::Malformed)? {
            Packet::Connected {
                bth,
                extension,
                ranges,
                message,
            } => {
                // Ranges are for acknowledgements, so a message always starts at one place.
                if message.is_some()
                    && (!ranges.is_empty() || extension.path_probe || extension.path_echo)
                {
                    return Err(DropReason::Malformed);
                }
                let packet = Incoming {
                    bth,
                    extension,
                    ranges,
                    message,
                    packet_bytes: bytes.len(),
                    congested: arrival.ecn == Ecn::CongestionExperienced,
                };
                if let (Some(id), Some(message)) = (
                    self.on_connected(now, way, &packet, bytes, routes)?,
                    message,
                ) {
                    let start = place.start + SEND_HEADER_BYTES;
                    let bytes = start..start + message.len();
                    self.complete(
                        id,
                        Completion::Message {
                            arrival: index,
                            bytes,
                        },
                    );
                }
                Ok(())
            }
            _ if !CrcKey::NONE.verifies(bytes) => Err(DropReason::BadCrc),
            Packet::Reset {
                unknown,
                packet_number,
            } => self.on_reset(now, way, unknown, packet_number),
            Packet::Mad(mad) => self.on_mad(now, way, mad, routes),
        }
    }

    /// Returns the channel if the packet's message is its next in order.
    #[inline]
    fn on_connected(
        &mut self,
        now: Time,
        way: Way,
        packet: &Incoming<'_>,
        bytes: &[u8],
        routes: &dyn Routes,
    ) -> Result<Option<ChannelId>, DropReason> {
        let id = self.channels.by_qpn(packet.bth.destination);
        let Some(id) = id.filter(|&id| !self.channels[id].is_closed()) else {
            if (packet.message.is_some() || packet.extension.path_probe)
                && self.may_answer_stray(now)
            {
                let Resources {
                    outbox, counters, ..
                } = &mut self.resources;
                let reset = reset_packet(&packet.bth, packet.extension.packet_number);
                counters.resets_sent += 1;
                outbox.push_copy(&way, &reset, counters);
            }
            return Err(DropReason::UnknownQueuePair);
        };
        let channel = &self.channels[id];
        // A probe may come from a port that the peer has had no chance to tell of.
        if way != channel.way && !channel.is_peer(&way.remote) && !packet.extension.path_probe {
            return Err(DropReason::WrongSource);
        }
        if matches!(channel.state, State::Requesting(_) | State::Requested(_)) {
            return Err(DropReason::NotEstablished);
        }
        if !channel.receive_key.verifies(bytes) {
            return Err(DropReason::BadCrc);
        }
        let tries_path = packet.extension.path_probe || packet.extension.path_echo;
        // Only a peer that has our REP can make this CRC, so it stands in for the RTU.
        if matches!(channel.state, State::Replied(_)) {
            match channel.offers[..] {
                [only] => self.confirm(now, id, only.way),
                _ => !tries_path && self.confirm(now, id, way),
            };
        }
        if tries_path {
            return self
                .on_path_packet(now, id, way, packet, routes)
                .map(|()| None);
        }
        if way != self.channels[id].way {
            self.on_detour(now, id, way, packet, routes)?;
        }
        self.touch(id);
        let channel = &mut self.channels[id];
        if let Some(migration) = &mut channel.migration
            && way == channel.way
        {
            migration.on_packet(now, packet.extension.packet_number, packet.bth.migrated);
        }
        let queue_pair = channel.queue_pair().ok_or(DropReason::NotEstablished)?;
        let mtu = queue_pair.mtu();
        let result = queue_pair.handle_packet(now, packet, &mut self.resources);
        if queue_pair.mtu() != mtu {
            self.reduced_paths.on_confirmed(way, queue_pair.mtu());
        }
        if queue_pair.has_ready() {
            self.catching_up = Some(id);
        }
        Ok(result?.then_some(id))
    }

    fn on_reset(
        &mut self,
        now: Time,
        way: Way,
        qpn: Qpn,
        packet_number: u64,
    ) -> Result<(), DropReason> {
        let id = self
            .channels
            .by_peer_qpn(way.remote.ip(), qpn)
            .ok_or(DropReason::StaleReset)?;
        let channel = &mut self.channels[id];
        if !channel.is_peer(&way.remote)
            || !channel
                .queue_pair()
                .is_some_and(|qp| qp.has_sent(packet_number))
        {
            return Err(DropReason::StaleReset);
        }
        self.resources.counters.resets_received += 1;
        self.on_peer_closed(now, id, CloseReason::Disconnected);
        Ok(())
    }

    /// Completes one early message whose turn has come. Returns false if there is none.
    #[inline]
    pub fn catch_up(&mut self) -> bool {
        let Some(id) = self.catching_up else {
            return false;
        };
        let queue_pair = self
            .channels
            .get_mut(id)
            .and_then(|channel| channel.queue_pair());
        match queue_pair.and_then(|qp| qp.take_ready(&mut self.resources.reorder_pool)) {
            Some(span) => self.complete(id, Completion::Reordered(span)),
            None => self.catching_up = None,
        }
        self.catching_up.is_some()
    }

    /// Handles one timer, or one refusal by the interface. Returns false if none is due.
    pub fn run_timer(&mut self, now: Time, routes: &dyn Routes) -> bool {
        if let Some((id, bytes)) = self.resources.outbox.take_too_big() {
            if let Some(channel) = self.channels.get(id).filter(|channel| !channel.is_closed()) {
                let bytes = bytes + header_bytes(channel.node);
                self.on_failure(now, id, Failure::BlackHole(bytes));
            }
            return true;
        }
        let Some(id) = self.channels.take_expired(now) else {
            return self.run_lookup_timer(now);
        };
        match self.channels[id].queue_pair() {
            Some(queue_pair) => {
                match queue_pair.handle_timeout(now, &mut self.resources.counters) {
                    Ok(()) => {
                        self.touch(id);
                        self.run_migration(now, id, routes);
                    }
                    Err(failure) => self.on_failure(now, id, failure),
                }
            }
            None => self.on_cm_timer(now, id),
        }
        self.channels.arm(now, id);
        true
    }

    fn on_failure(&mut self, now: Time, id: ChannelId, failure: Failure) {
        let reason = match failure {
            Failure::Silence => {
                self.resources.counters.channels_timed_out += 1;
                CloseReason::RetriesExceeded
            }
            Failure::BlackHole(bytes) => {
                self.resources.counters.mtu_reductions += 1;
                self.reduced_paths.on_too_big(self.channels[id].way, bytes);
                self.paths.forget_routes(self.channels[id].node);
                CloseReason::MtuShrank
            }
        };
        self.fail(now, id, reason);
    }

    pub fn send(
        &mut self,
        now: Time,
        id: ChannelId,
        host_queue: impl FnOnce(u8) -> usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        let channel = self.channels.get_mut(id);
        let Some((port, queue_pair)) =
            channel.and_then(|channel| Some((channel.way.port, channel.queue_pair()?)))
        else {
            return SendStatus::Blocked;
        };
        queue_pair.limit_host_queue(|| host_queue(port));
        let busy = self.turn_bytes >= BUSY_TURN_BYTES;
        let (status, bytes) = queue_pair.write(now, busy, &mut self.resources, fill);
        self.turn_bytes += bytes;
        self.touch(id);
        status
    }

    /// Has every channel that something happened to fill the outbox, and sets its timer.
    pub fn gather(&mut self, now: Time) {
        let takes_acks_along = mem::take(&mut self.turn_bytes) >= ACK_ALONG_BYTES;
        let channels = &mut self.channels;
        self.touched.retain(|&id| {
            let Some(channel) = channels.get_mut(id) else {
                return false;
            };
            let mig_req = channel
                .migration
                .as_ref()
                .is_none_or(|migration| migration.stage == Stage::Migrated);
            channel.touched = channel.queue_pair().is_some_and(|queue_pair| {
                if takes_acks_along {
                    queue_pair.hurry_ack(now);
                }
                queue_pair.transmit(now, mig_req, &mut self.resources);
                if queue_pair.take_writable(&self.resources.send_pool) {
                    self.writable.push_back(id);
                }
                queue_pair.wants_to_transmit(now)
            });
            channels.arm(now, id);
            channels[id].touched
        });
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let outbox = &self.resources.outbox;
        let has_events = !self.completions.is_empty()
            || !self.writable.is_empty()
            || self.catching_up.is_some()
            || outbox.has_too_big();
        let has_output = !self.touched.is_empty() || !outbox.is_empty();
        let flush_at = outbox.retry_at().or(has_output.then_some(Time::ZERO));
        let deadlines = [
            has_events.then_some(Time::ZERO),
            flush_at,
            self.channels.next_timer(),
            self.lookups.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("guid", &self.guid)
            .field("channels", &self.channels)
            .finish_non_exhaustive()
    }
}
