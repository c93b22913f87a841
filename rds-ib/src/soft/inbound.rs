//! Each packet that arrives: whose it is, and whether to believe it.

use std::ops::Range;

use rds_proto::roce::{CrcKey, Packet, Qpn, SEND_HEADER_BYTES, reset_packet};

use super::Resources;
use super::channel::State;
use super::counters::DropReason;
use super::engine::{Completion, Engine};
use super::paths::Way;
use super::rc::Incoming;
use crate::link::{Arrival, Ecn};
use crate::{ChannelId, CloseReason, Routes, Time};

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
                if message.is_some() && !ranges.is_empty() {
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
        if way == channel.way
            && matches!(channel.state, State::Established(_))
            && !packet.tries_path()
        {
            if !channel.receive_key.verifies(bytes) {
                return Err(DropReason::BadCrc);
            }
        } else if !self.admit_unusual(now, id, way, packet, bytes, routes)? {
            return Ok(None);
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
        if !channel.receive_key.verifies(bytes) {
            return Err(DropReason::BadCrc);
        }
        // Only a peer that has our REP can make this CRC, so it stands in for the RTU.
        if matches!(channel.state, State::Replied(_)) {
            match channel.offers[..] {
                [only] => self.confirm(now, id, only.way),
                _ => !packet.tries_path() && self.confirm(now, id, way),
            };
        }
        if packet.tries_path() {
            return self
                .on_path_packet(now, id, way, packet, routes)
                .map(|()| false);
        }
        if way != self.channels[id].way {
            self.on_detour(now, id, way, packet, routes)?;
        }
        Ok(true)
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
}
