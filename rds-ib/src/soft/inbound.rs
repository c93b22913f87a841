//! Each packet that arrives: whose it is, and whether to believe it.

use std::ops::Range;

use rds_proto::roce::{CrcKey, Label, Packet, Qpn, SEND_HEADER_BYTES, reset_packet};

use super::channel::State;
use super::counters::DropReason;
use super::engine::{Completion, Engine};
use super::paths::Way;
use super::rc::Incoming;
use crate::link::{Arrival, Ecn};
use crate::{ChannelId, CloseReason, KeyFault, Routes, Time};

impl Engine {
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
        let (bytes, way) = (&arrival.bytes[place.clone()], Way::of(arrival));
        match Packet::parse(bytes).map_err(|_| DropReason::Malformed)? {
            packet @ Packet::Connected { .. } => {
                self.on_parsed(now, index, arrival, place, packet, routes)
            }
            _ if !CrcKey::NONE.verifies(bytes) => {
                let label = Label::of(bytes).ok_or(DropReason::BadCrc)?;
                self.turn_away(now, way, label.reference, KeyFault::Absent, None);
                Err(DropReason::UnknownKey)
            }
            Packet::Reset {
                unknown,
                packet_number,
            } => self.on_reset(now, way, unknown, packet_number),
            Packet::Mad(mad) => self.on_mad(now, way, mad, None, routes),
        }
    }

    /// Handles a SEND or an acknowledgement. With a key, it has been opened.
    #[inline(always)]
    pub(super) fn on_parsed(
        &mut self,
        now: Time,
        index: usize,
        arrival: &Arrival<'_>,
        place: Range<usize>,
        packet: Packet<'_>,
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        let Packet::Connected {
            bth,
            extension,
            ranges,
            message,
        } = packet
        else {
            return Err(DropReason::Malformed);
        };
        // Ranges are for acknowledgements, so a message always starts at one place.
        if message.is_some() && !ranges.is_empty() {
            return Err(DropReason::Malformed);
        }
        let packet = Incoming {
            bth,
            extension,
            ranges,
            message,
            packet_bytes: place.len(),
            congested: arrival.ecn == Ecn::CongestionExperienced,
        };
        let start = place.start + SEND_HEADER_BYTES;
        let id = self.on_connected(
            now,
            Way::of(arrival),
            &packet,
            &arrival.bytes[place],
            routes,
        )?;
        if let Some((id, message)) = id.zip(message) {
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

    /// Returns the channel if the packet's message is its next in order.
    #[inline(always)]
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
                let reset = reset_packet(&packet.bth, packet.extension.packet_number);
                self.resources.counters.resets_sent += 1;
                self.resources.push_readable(way, &reset);
            }
            return Err(DropReason::UnknownQueuePair);
        };
        let channel = &self.channels[id];
        if way == channel.way
            && matches!(channel.state, State::Established(_))
            && !packet.tries_path()
        {
            if !channel.verifies(bytes) {
                return Err(DropReason::BadCrc);
            }
        } else if !self.admit_unusual(now, id, way, packet, bytes, routes)? {
            return Ok(None);
        }
        self.touch(id);
        let channel = &mut self.channels[id];
        channel.note_received(packet.extension.packet_number);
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

    /// Checks a packet that tries a path, comes along another, or finds its channel not yet open.
    /// Returns whether it is for the queue pair.
    #[cold]
    fn admit_unusual(
        &mut self,
        now: Time,
        id: ChannelId,
        way: Way,
        packet: &Incoming<'_>,
        bytes: &[u8],
        routes: &dyn Routes,
    ) -> Result<bool, DropReason> {
        let channel = &self.channels[id];
        // A probe may come from a port that the peer has had no chance to tell of.
        if way != channel.way && !channel.is_peer(&way.remote) && !packet.extension.path_probe {
            return Err(DropReason::WrongSource);
        }
        if matches!(channel.state, State::Requesting(_) | State::Requested(_)) {
            return Err(DropReason::NotEstablished);
        }
        if !channel.verifies(bytes) {
            return Err(DropReason::BadCrc);
        }
        // Only a peer that has our REP can make this CRC or tag, so it stands in for the RTU.
        if matches!(channel.state, State::Replied(_)) {
            match channel.offers[..] {
                [only] => self.confirm(now, id, only.way),
                _ => !packet.tries_path() && self.confirm(now, id, way),
            };
        }
        if packet.tries_path() {
            self.channels[id].note_received(packet.extension.packet_number);
            return self
                .on_path_packet(now, id, way, packet, routes)
                .map(|()| false);
        }
        if way != self.channels[id].way {
            self.on_detour(now, id, way, packet, routes)?;
        }
        Ok(true)
    }

    pub(super) fn on_reset(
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
}
