//! An RC queue pair in `udp` mode. It is given packets and the time, and fills the outbox.

mod congestion;
mod host_queue;
mod loss;
mod mtu;
mod pacer;
mod path;
mod receiver;
mod send_queue;
mod sender;
mod trailer;

use std::time::Duration;

use rds_proto::roce::{
    ACK_OVERHEAD_BYTES, AckRange, AckRanges, Bth, Extension, Opcode, Psn, Qpn, frame_ack,
    frame_send, send_packet_bytes,
};

use self::mtu::MtuSearch;
use self::receiver::Receiver;
use self::sender::Sender;
pub use self::trailer::Trailer;
use super::Resources;
use super::counters::{Counters, DropReason};
use super::outbox::Owner;
use super::paths::Way;
use crate::common::pool::{Pool, Span};
use crate::common::rtt::RoundTrip;
use crate::limits::{ACK_DELAY, BLOCK_BYTES, MAX_ACK_RANGES, MAX_TRAIN_BYTES, MIN_MTU, TURN_BYTES};
use crate::link::header_bytes;
use crate::time::earlier;
use crate::{ChannelId, ChannelStats, MtuProbes, SendStatus, Time};

/// What the handshake settled.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    pub channel: ChannelId,
    pub way: Way,
    pub peer_qpn: Qpn,
    pub send_psn: Psn,
    pub receive_psn: Psn,
    pub first_packet: u64,
    /// The MTU to start with, and the most that is worth probing for.
    pub mtu: usize,
    pub max_mtu: usize,
    pub handshake_time: Duration,
}

/// Why a queue pair cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Silence,
    /// IP packets of this size do not arrive.
    BlackHole(usize),
}

/// An RC packet whose source, and CRC or tag, are checked.
#[derive(Clone, Copy, Debug)]
pub struct Incoming<'a> {
    pub bth: Bth,
    pub extension: Extension,
    pub ranges: AckRanges<'a>,
    pub message: Option<&'a [u8]>,
    pub packet_bytes: usize,
    pub congested: bool,
}

impl Incoming<'_> {
    /// Whether it is a path probe or an echo, which a queue pair's state takes no notice of.
    #[inline]
    pub fn tries_path(&self) -> bool {
        self.extension.path_probe || self.extension.path_echo
    }
}

#[derive(Debug)]
pub struct QueuePair {
    channel: ChannelId,
    way: Way,
    peer_qpn: Qpn,
    trailer: Trailer,
    sender: Sender,
    receiver: Receiver,
    mtu: MtuSearch,
    /// The largest MTU probe that has arrived.
    largest_probe_bytes: usize,
    ping_due: bool,
    migrations: u64,
}

/// The largest packet that fits IP packets of `mtu` bytes.
fn payload_bytes(way: Way, mtu: usize) -> usize {
    (mtu - header_bytes(way.remote.ip())) & !3
}

impl QueuePair {
    pub fn new(now: Time, parameters: &Parameters, trailer: Trailer) -> Self {
        let payload = |mtu| payload_bytes(parameters.way, mtu);
        let mtu = MtuSearch::new(now, payload(parameters.mtu), payload(parameters.max_mtu));
        let rtt = RoundTrip::new(parameters.handshake_time);
        Self {
            channel: parameters.channel,
            way: parameters.way,
            peer_qpn: parameters.peer_qpn,
            sender: Sender::new(
                now,
                parameters.send_psn,
                parameters.first_packet,
                rtt,
                mtu.packet_bytes(),
                trailer.surplus_bytes(),
            ),
            trailer,
            receiver: Receiver::new(parameters.receive_psn),
            mtu,
            largest_probe_bytes: 0,
            ping_due: false,
            migrations: 0,
        }
    }

    /// Returns true if the packet's message is the next in order.
    #[inline(always)]
    pub fn handle_packet(
        &mut self,
        now: Time,
        packet: &Incoming<'_>,
        resources: &mut Resources,
    ) -> Result<bool, DropReason> {
        let Resources {
            send_pool,
            reorder_pool,
            counters,
            ..
        } = resources;
        let Incoming { bth, extension, .. } = packet;
        // The first check is the protocol's; the second keeps a copy within one block.
        if packet
            .message
            .is_some_and(|message| message.is_empty() || message.len() > BLOCK_BYTES)
        {
            return Err(DropReason::Malformed);
        }
        self.sender
            .on_ack(now, extension, packet.ranges, send_pool, counters)?;
        if self.mtu.on_echo(now, extension.probed_bytes.into()) {
            self.sender.set_packet_bytes(self.mtu.packet_bytes());
        }
        if extension.mtu_probe {
            self.receiver.on_mtu_probe(packet.packet_bytes);
            self.largest_probe_bytes = self.largest_probe_bytes.max(packet.packet_bytes);
        }
        if packet.message.is_some() || bth.ack_request {
            self.receiver
                .on_packet(now, extension.packet_number, bth.ack_request);
        }
        let Some(message) = packet.message else {
            return Ok(false);
        };
        if packet.congested {
            counters.congestion_marks_received += 1;
            self.receiver.on_congestion_mark(now);
        }
        self.receiver
            .on_message(now, bth.psn, message, reorder_pool)
    }

    /// Whether a message that came early is now the next in order.
    #[inline]
    pub fn has_ready(&self) -> bool {
        self.receiver.has_ready()
    }

    /// That message, which the caller must release to the pool.
    pub fn take_ready(&mut self, reorder_pool: &mut Pool) -> Option<Span> {
        self.receiver.take_ready(reorder_pool)
    }

    pub fn has_sent(&self, packet_number: u64) -> bool {
        self.sender.has_sent(packet_number)
    }

    pub fn limit_host_queue(&mut self, queued_bytes: impl FnOnce() -> usize) {
        self.sender.limit_host_queue(queued_bytes);
    }

    /// Takes messages from the consumer: in a `busy` turn, only one. Also returns their bytes.
    pub fn write(
        &mut self,
        now: Time,
        busy: bool,
        resources: &mut Resources,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> (SendStatus, usize) {
        let Resources {
            send_pool,
            counters,
            ..
        } = resources;
        let packet_bytes = self.mtu.packet_bytes();
        // Whole trains, so that a full turn does not end in a short one.
        let train_bytes = MAX_TRAIN_BYTES - MAX_TRAIN_BYTES % packet_bytes;
        let limit = if busy {
            1
        } else {
            TURN_BYTES / MAX_TRAIN_BYTES * train_bytes
        };
        let before = self.sender.turn_bytes();
        let status = self
            .sender
            .write(now, packet_bytes, limit, send_pool, counters, fill);
        (status, self.sender.turn_bytes() - before)
    }

    pub fn take_writable(&mut self, send_pool: &Pool) -> bool {
        self.sender
            .take_writable(self.mtu.packet_bytes(), send_pool)
    }

    pub fn wants_to_transmit(&self, now: Time) -> bool {
        self.ping_due || self.sender.has_outgoing() || self.is_ack_due(now)
    }

    pub fn hurry_ack(&mut self, now: Time) {
        self.receiver.hurry_ack(now);
    }

    fn is_ack_due(&self, now: Time) -> bool {
        self.receiver.ack_at().is_some_and(|due| due <= now)
    }

    /// Seals what may be sent now, and puts it in the outbox.
    pub fn transmit(&mut self, now: Time, mig_req: bool, resources: &mut Resources) {
        let ping = std::mem::take(&mut self.ping_due) || self.sender.wants_ping();
        let mut sent_data = false;
        self.trailer.rekey_if_due(now, &mut resources.counters);
        if self.sender.has_outgoing() {
            let Resources {
                send_pool,
                outbox,
                counters,
                tap,
                lateness,
                ..
            } = resources;
            self.sender.slack = lateness.slack(now);
            let owner = Owner {
                channel: self.channel,
                ecn_capable: self.sender.is_ecn_capable(now),
            };
            let mut extension = self.receiver.extension(now);
            self.sender.transmit(now, counters, |outgoing| {
                let message = outgoing.message;
                let bth = Bth {
                    ack_request: outgoing.ack_request,
                    migrated: mig_req,
                    ..Bth::new(Opcode::RC_SEND_ONLY, self.peer_qpn, outgoing.psn)
                };
                extension.packet_number = message.packet_number;
                let packet = match self.trailer {
                    Trailer::Crc(_) => {
                        outbox.push_pooled(&self.way, owner, message.span);
                        send_pool.bytes_mut(message.span)
                    }
                    Trailer::Tag(_) => {
                        outbox.push_send(&self.way, owner, send_pool.bytes(message.span))
                    }
                };
                let bytes = message.bytes.into();
                frame_send(
                    &mut packet[..send_packet_bytes(bytes)],
                    bytes,
                    bth,
                    extension,
                );
                (self.trailer).seal(packet, bth, tap, self.way.outward(owner.ecn_capable));
                sent_data = true;
            });
        }
        // A SEND has no room for ranges.
        if sent_data && !self.receiver.has_gap() {
            self.receiver.on_ack_sent();
        }
        if ping || self.is_ack_due(now) {
            self.acknowledge(now, ping, mig_req, None, resources);
        }
        if sent_data
            && let Some(bytes) = self
                .mtu
                .next_probe(now, || self.sender.rtt().timeout() + ACK_DELAY)
        {
            resources.counters.mtu_probes_sent += 1;
            self.acknowledge(now, true, mig_req, Some(bytes), resources);
        }
    }

    fn acknowledge(
        &mut self,
        now: Time,
        ack_request: bool,
        mig_req: bool,
        pad_to: Option<usize>,
        resources: &mut Resources,
    ) {
        let mut ranges = [AckRange::default(); MAX_ACK_RANGES];
        let (count, complete) = self.receiver.list_ranges(&mut ranges);
        let extension = Extension {
            packet_number: self.sender.take_packet_number(),
            incomplete: !complete,
            mtu_probe: pad_to.is_some(),
            ..self.receiver.extension(now)
        };
        let last_in_order = extension.expected_psn.previous();
        let bth = Bth {
            ack_request,
            migrated: mig_req,
            ..Bth::new(Opcode::RC_ACKNOWLEDGE, self.peer_qpn, last_in_order)
        };
        let bytes = pad_to
            .unwrap_or(ACK_OVERHEAD_BYTES + self.trailer.surplus_bytes() + count * AckRange::BYTES);
        let packet = resources.outbox.push_blank(&self.way, bytes);
        let messages = self.receiver.message_count();
        frame_ack(packet, bth, messages, extension, &ranges[..count]);
        (self.trailer).seal(packet, bth, &resources.tap, self.way.outward(false));
        if pad_to.is_none() {
            resources.counters.acks_sent += 1;
            self.receiver.on_ack_sent();
        }
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due. An acknowledgement that is already
    /// due needs a flush instead.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        let ack_at = self.receiver.ack_at().filter(|&due| due > now);
        earlier(
            self.sender.deadline(),
            earlier(ack_at, self.receiver.abandon_at()),
        )
    }

    pub fn handle_timeout(&mut self, now: Time, counters: &mut Counters) -> Result<(), Failure> {
        if self.receiver.abandon_at().is_some_and(|at| at <= now) {
            return Err(Failure::Silence);
        }
        self.sender.on_timer(now, counters)?;
        let vanishing = self.sender.vanishing_bytes(now);
        match vanishing.map(|bytes| bytes + header_bytes(self.way.remote.ip())) {
            Some(bytes) if bytes > MIN_MTU => Err(Failure::BlackHole(bytes)),
            _ => Ok(()),
        }
    }

    pub fn mtu(&self) -> usize {
        self.mtu.packet_bytes() + header_bytes(self.way.remote.ip())
    }

    /// The size of the IP packet that holds a packet of `bytes`.
    fn ip_bytes(&self, bytes: usize) -> u32 {
        (bytes + header_bytes(self.way.remote.ip())) as u32
    }

    /// The largest packet that fits `mtu`, within what the channel can have.
    fn probe_bytes(&self, mtu: usize) -> usize {
        payload_bytes(self.way, mtu.max(MIN_MTU)).min(self.mtu.ceiling())
    }

    /// A probe for the consumer, of which the channel's own search takes no notice.
    pub fn probe_mtu(&mut self, now: Time, mtu: usize, mig_req: bool, resources: &mut Resources) {
        if !resources.outbox.is_backed_up() {
            resources.counters.mtu_probes_sent += 1;
            self.acknowledge(now, false, mig_req, Some(self.probe_bytes(mtu)), resources);
        }
    }

    pub fn mtu_probes(&self, route_mtu: usize) -> MtuProbes {
        MtuProbes {
            route_mtu: self.ip_bytes(self.probe_bytes(route_mtu)),
            largest_received: match self.largest_probe_bytes {
                0 => 0,
                bytes => self.ip_bytes(bytes),
            },
        }
    }

    pub fn stats(&self) -> ChannelStats {
        ChannelStats {
            mtu: self.mtu() as u32,
            is_mtu_reduced: self.mtu.packet_bytes() < self.mtu.ceiling(),
            round_trip: self.sender.rtt().smoothed,
            window_bytes: self.sender.window_bytes() as u64,
            retransmissions: self.sender.retransmissions(),
            migrations: self.migrations,
            ..ChannelStats::default()
        }
    }

    /// Gives back every buffer.
    pub fn close(mut self, resources: &mut Resources) {
        self.sender.release(&mut resources.send_pool);
        self.receiver.release(&mut resources.reorder_pool);
    }
}
