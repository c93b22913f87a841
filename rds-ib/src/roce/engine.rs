//! The adapter without its link: it sorts packets and timers to channels, and gathers their events.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use rds_proto::roce::{Bth, Flow, ParseError, StandardPacket, UDP_PORT};

use super::Resources;
use super::channel::State;
use super::cm::{Lookups, Proved};
use super::counters::DropReason;
use super::rc::{QueuePair, Refusal};
use super::table::Table;
use crate::common::retry::StrayAllowance;
use crate::link::Routes;
use crate::{AllowList, Carrier, ChannelId, Event, PeerRules, ServiceId, Time};

#[derive(Debug)]
pub struct Engine {
    pub local: IpAddr,
    pub guid: u64,
    pub rules: PeerRules,
    pub allowed: AllowList,
    pub services: Vec<ServiceId>,
    pub random: fastrand::Rng,
    pub table: Table,
    pub lookups: Lookups,
    pub proved: Proved,
    pub strays: StrayAllowance,
    pub resources: Resources,
    /// Each with the channel that it is about.
    pub events: VecDeque<(Option<ChannelId>, Event<'static>)>,
    /// A message that is told after those events. No packet is read meanwhile.
    pub message: Option<(ChannelId, Vec<u8>)>,
    /// A channel whose gap was filled, and which has the packets that follow.
    pub catching_up: Option<ChannelId>,
}

impl Engine {
    pub fn new(local: IpAddr, rules: PeerRules, seed: u64, resources: Resources) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            local,
            // A peer would take a new process with an old GUID for a duplicate. This one says that
            // it is locally administered.
            guid: random.u64(..) >> 8 | 0x02 << 56,
            rules,
            allowed: AllowList::default(),
            services: Vec::new(),
            lookups: Lookups::new(&mut random),
            random,
            table: Table::default(),
            proved: Proved::default(),
            strays: StrayAllowance::default(),
            resources,
            events: VecDeque::new(),
            message: None,
            catching_up: None,
        }
    }

    pub fn tell(&mut self, id: ChannelId, event: Event<'static>) {
        self.events.push_back((Some(id), event));
    }

    /// Takes back what the consumer has not yet heard of a channel that it has ended.
    pub fn retract(&mut self, id: ChannelId) {
        self.events.retain(|(about, _)| *about != Some(id));
        let message = self.message.take_if(|(about, _)| *about == id);
        (self.resources.receive_buffers).give_back(message.map(|(_, buffer)| buffer));
    }

    pub fn on_packet(&mut self, now: Time, from: SocketAddr, bytes: &[u8], routes: &dyn Routes) {
        self.resources.counters.packets_received += 1;
        if let Err(reason) = self.sort(now, from, bytes, routes) {
            self.resources.counters.count_drop(reason);
        }
    }

    fn sort(
        &mut self,
        now: Time,
        from: SocketAddr,
        bytes: &[u8],
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        if !self.allowed.allows(from.ip()) {
            return Err(DropReason::NotAllowed);
        }
        let packet = StandardPacket::parse(bytes).map_err(|error| match error {
            ParseError::Opcode(_) => DropReason::UnsupportedOpcode,
            _ => DropReason::Malformed,
        })?;
        let (peer, to) = (from.ip(), SocketAddr::new(self.local, UDP_PORT));
        (Flow { from, to }.verify(bytes)).ok_or(DropReason::BadCrc)?;
        match packet {
            StandardPacket::Mad(_) if self.rules.transport(peer).carrier() != Carrier::Roce => {
                Err(DropReason::OtherTransport)
            }
            StandardPacket::Mad(mad) => self.on_mad(now, peer, mad, routes),
            StandardPacket::Request(bth, payload) => {
                let id = self.addressee(peer, &bth)?;
                // Data shows that our REP arrived, as well as an RTU does.
                self.confirm(now, id);
                self.work(now, id, |queue_pair, resources| {
                    (queue_pair.responder).on_request(now, &bth, payload, resources)
                })
            }
            StandardPacket::Acknowledge(bth, syndrome) => {
                self.work(now, self.addressee(peer, &bth)?, |queue_pair, resources| {
                    queue_pair.on_acknowledge(now, bth.psn, syndrome, resources)?;
                    Ok(None)
                })
            }
        }
    }

    fn addressee(&self, peer: IpAddr, bth: &Bth) -> Result<ChannelId, DropReason> {
        match self.table.with_qpn(bth.destination) {
            None => Err(DropReason::UnknownQueuePair),
            Some(channel) if channel.peer != peer => Err(DropReason::WrongSource),
            Some(channel) => Ok(channel.id),
        }
    }

    /// Takes the next packet that a channel had kept. Returns false if none is waiting.
    pub fn catch_up(&mut self, now: Time) -> bool {
        let Some(id) = self.catching_up.take() else {
            return false;
        };
        let result = self.work(now, id, |queue_pair, resources| {
            queue_pair.responder.take_next(now, resources)
        });
        if let Err(reason) = result {
            self.resources.counters.count_drop(reason);
        }
        true
    }

    /// Gives a packet to a queue pair, and sees to whatever comes of it.
    fn work(
        &mut self,
        now: Time,
        id: ChannelId,
        step: impl FnOnce(&mut QueuePair, &mut Resources) -> Result<Option<Vec<u8>>, Refusal>,
    ) -> Result<(), DropReason> {
        let queue_pair = self.table.get_mut(id).and_then(|it| it.queue_pair());
        let queue_pair = queue_pair.ok_or(DropReason::NotEstablished)?;
        let result = step(queue_pair, &mut self.resources);
        self.catching_up = queue_pair.responder.has_next().then_some(id);
        if (queue_pair.requester).take_writable(&self.resources.send_pool) {
            self.tell(id, Event::Writable(id));
        }
        self.table.list(id);
        match result {
            Ok(message) => self.message = message.map(|buffer| (id, buffer)),
            Err(Refusal::Dropped(reason)) => return Err(reason),
            Err(Refusal::Fatal(reason)) => self.abort(now, id, reason),
        }
        Ok(())
    }

    /// Runs one timer. Returns false if none is due.
    pub fn run_timer(&mut self, now: Time) -> bool {
        let Some(id) = self.table.take_due(now) else {
            return self.run_lookup_timer(now);
        };
        self.table.list(id);
        let channel = &mut self.table[id];
        if channel.next_deadline().is_none_or(|at| at > now) {
            return true;
        }
        let State::Established(queue_pair) = &mut channel.state else {
            self.on_cm_timer(now, id);
            return true;
        };
        if let Err(reason) = queue_pair.run_timers(now, &mut self.resources) {
            self.resources.counters.channels_timed_out += 1;
            self.abort(now, id, reason);
        } else if queue_pair.requester.is_stuck() {
            self.remind(now, id);
        }
        true
    }

    /// Has one channel fill the outbox. Returns false if none is waiting to.
    pub fn transmit_next(&mut self, now: Time) -> bool {
        let Some(id) = self.table.take_listed() else {
            return false;
        };
        if let Some(queue_pair) = self.table[id].queue_pair() {
            queue_pair.transmit(now, &mut self.resources);
        }
        self.table.arm(id);
        true
    }
}
