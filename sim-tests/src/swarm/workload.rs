//! What applications do, at random.

use std::net::SocketAddr;
use std::ops::Range;

use rds_proto::datagram::PING_PORT;
use rds_proto::local::record::Subject;

use super::{Feature, Run, pick};
use crate::{ClientId, Message};

/// So few that ports change hands, and senders meet at them.
const PORTS: Range<u16> = 10..13;

/// What a datagram costs a run, beyond its length.
const DATAGRAM_COST_BYTES: usize = 100;

impl Run {
    pub(super) fn work(&mut self) {
        let client = match self.open_client() {
            Some(client) if self.random.u8(..7) > 0 => client,
            _ => {
                let host = self.random.usize(..self.hosts);
                return self.bind(host);
            }
        };
        if let Some(&usage) = self.random.choice(&self.features.usages)
            && self.random.u8(..3) > 0
        {
            return self.use_directory(client, usage);
        }
        match self.random.choice(&self.features.deeds) {
            Some(&deed) if self.random.u8(..5) < 2 => self.perform(client, deed),
            _ => self.send_burst(client),
        }
    }

    pub(super) fn bind(&mut self, host: usize) {
        if self.features.has(Feature::SmallQuotas) {
            self.cluster.user = super::pick(&mut self.random, [0, 1, 1, 1, 2]);
        }
        let Some(client) = self.cluster.try_bind(host, self.random.u16(PORTS)) else {
            return;
        };
        if self.features.has(Feature::SmallBuffers) {
            let [send, receive] = [(); 2].map(|()| self.spread(4096..128 << 10));
            self.cluster.set_buffers(client, send, receive);
        }
        if self.features.has(Feature::ShortLinger) {
            let linger = self.duration(500..2_000_000);
            self.cluster.set_linger(client, linger);
        }
        if self.features.has(Feature::LateReturn) && self.random.bool() {
            let time = self.duration(100..3_000_000);
            self.cluster.set_reattach_time(client, time);
        }
    }

    fn open_client(&mut self) -> Option<ClientId> {
        let open = self
            .cluster
            .clients()
            .filter(|&c| self.cluster[c].is_open());
        self.random.choice(open.collect::<Vec<_>>())
    }

    /// Mostly an open client, and the older of two so that some are crowded.
    pub(super) fn any_client(&mut self) -> ClientId {
        match self.open_client().min(self.open_client()) {
            Some(client) if self.random.u8(..8) > 0 => client,
            _ => ClientId(self.random.usize(..self.cluster.clients().count())),
        }
    }

    fn perform(&mut self, client: ClientId, deed: Feature) {
        let other = self.any_client();
        let (addr, id) = (self.cluster[other].addr, self.cluster[other].id);
        tracing::debug!("{client:?}: {deed:?}, perhaps about {other:?}");
        match deed {
            Feature::Stall if self.random.u8(..4) == 0 => {
                let takes = !self.cluster[client].takes_reports;
                self.cluster.set_taking_reports(client, takes);
            }
            Feature::Stall => {
                self.cluster
                    .set_reading(client, !self.cluster[client].reads);
                self.note("client_stalled_or_resumed");
            }
            Feature::Cancel => {
                let to = self.send_burst_to(client, other);
                let pause = self.duration(20..10_000);
                self.cluster.run_for(pause);
                if self.cluster[client].is_open() {
                    self.cluster.cancel(client, to);
                }
            }
            Feature::Flush => {
                self.cluster
                    .flush(client, self.random.bool().then_some(addr));
                self.note("client_flushed");
            }
            Feature::Watch => {
                let peer = Subject::Peer { peer: addr.ip() };
                let subjects = [Subject::AllPeers, peer, Subject::Socket { addr, id }];
                let subject = pick(&mut self.random, subjects);
                if self.random.u8(..8) == 0 {
                    self.cluster.unwatch(client, subject);
                } else {
                    self.cluster.watch(client, subject);
                }
            }
            Feature::Ping => {
                let pings = vec![self.random.usize(..64); self.random.usize(1..5)];
                (self.cluster).send_all(client, SocketAddr::new(addr.ip(), PING_PORT), pings);
            }
            // More than the sender has routes for before it reuses them.
            Feature::ManyDestinations if self.random.u8(..6) == 0 => {
                let first = self.random.u16(100..200);
                for port in first..first + 40 {
                    self.cluster
                        .send(client, SocketAddr::new(addr.ip(), port), 8);
                }
            }
            Feature::Close => {
                self.send_burst(client);
                self.cluster.close(client);
                self.note("client_closed");
            }
            Feature::Die => {
                self.send_burst(client);
                self.cluster.die(client);
                self.note("client_died");
            }
            Feature::Vandal if self.random.bool() => self.cluster.vandalise(client),
            _ => self.send_burst(client),
        }
    }

    fn send_burst(&mut self, from: ClientId) {
        let to = self.any_client();
        self.send_burst_to(from, to);
    }

    /// Returns where the burst went.
    fn send_burst_to(&mut self, from: ClientId, receiver: ClientId) -> SocketAddr {
        let mut to = self.cluster[receiver].addr;
        if self.features.has(Feature::UnboundPorts) && self.random.u8(..5) == 0 {
            to.set_port(self.random.u16(PORTS));
        }
        let burst = self.burst(receiver);
        tracing::debug!("{from:?} sends to {to}: {burst:?}");
        self.cluster.send_all(from, to, burst);
        to
    }

    /// Some may be pinned to `receiver`.
    pub(super) fn burst(&mut self, receiver: ClientId) -> Vec<Message> {
        let mut burst = Vec::new();
        let mut message = Message::default();
        for index in 0..self.spread(1..24) {
            if index == 0 || self.random.u8(..4) == 0 {
                message = self.message(receiver);
            }
            // Once the bytes are spent, the run goes on with small datagrams.
            if message.len > self.bytes_left / 4 {
                message.len %= DATAGRAM_COST_BYTES;
            }
            self.bytes_left = (self.bytes_left).saturating_sub(message.len + DATAGRAM_COST_BYTES);
            burst.push(message);
        }
        burst
    }

    fn message(&mut self, receiver: ClientId) -> Message {
        let len = match self.random.u8(..20) {
            0 => self.random.usize(..4),
            1 => self.max_len,
            2..6 => self.random.usize(..self.max_len),
            _ => self.spread(4..self.max_len as u64) as usize,
        };
        let has_deadline = self.features.has(Feature::Deadlines) && self.random.u8(..3) == 0;
        let is_pinned = self.features.has(Feature::Pins) && self.random.u8(..3) == 0;
        Message {
            len,
            time_to_live: has_deadline.then(|| self.duration(1..1_000_000)),
            pin: is_pinned.then_some(self.cluster[receiver].id),
        }
    }
}
