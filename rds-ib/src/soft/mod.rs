//! The soft HCA: RoCEv2 on an ordinary UDP port. `docs/udp.md` describes the protocol.

mod channel;
mod cm;
mod counters;
mod engine;
mod inbound;
mod keyed;
mod lateness;
mod migration;
mod outbox;
mod paths;
mod rc;
mod secrets;
mod table;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rds_proto::cluster::{MAX_PORTS, PathEntry};
use rds_proto::local::PathEnds;

use self::channel::State;
use self::counters::{Counters, DropReason};
use self::engine::{Completion, Engine};
use self::lateness::Lateness;
use self::migration::Order;
use self::outbox::Outbox;
use self::paths::{Path, PathCache, Way};
pub(crate) use self::secrets::Addressing;
use crate::common::pool::{Pool, Span};
use crate::crypto::Cookies;
use crate::limits::{MAX_TIMERS_PER_TURN, RECEIVE_RETRY, REORDER_POOL_BYTES, SEND_POOL_BYTES};
use crate::prefix::{AllowList, Screened};
use crate::tap::{Content, Leg, Observer, Tap, Tapped};
use crate::time::earlier;
use crate::{
    AlternatePath, ChannelId, ChannelStats, Endpoint, Entropy, Event, Hca, Inquirer, KeyFault,
    Keyring, Link, LookupData, LookupId, MtuProbes, OpenError, PathInfo, PeerRules, PrivateData,
    SendStatus, ServiceId, Time,
};

/// What all queue pairs share.
#[derive(Debug)]
struct Resources {
    send_pool: Pool,
    reorder_pool: Pool,
    outbox: Outbox,
    counters: Counters,
    tap: Tap,
    lateness: Lateness,
}

impl Resources {
    /// Queues a packet that belongs to no queue pair, and hides nothing.
    fn push_readable(&mut self, way: Way, packet: &[u8]) {
        self.tap.packet(way.outward(false), Content::whole(packet));
        self.outbox.push_copy(&way, packet, &mut self.counters);
    }
}

/// How far the link's current batch has been read.
#[derive(Debug, Default)]
struct Cursor {
    arrivals: usize,
    arrival: usize,
    offset: usize,
}

/// An [`Hca`] in software. It touches the world only through its [`Link`], and given the same seed,
/// times and packets it does the same.
#[derive(Debug)]
pub struct SoftHca<L: Link> {
    link: L,
    engine: Engine,
    cursor: Cursor,
    /// Whether completions may still refer to the link's batch.
    batch_in_use: bool,
    timer_budget: usize,
    /// After an error, the link is not read before this.
    receive_at: Time,
    /// The reordered message that the last event lent.
    lent: Option<Span>,
}

impl<L: Link> SoftHca<L> {
    /// `local` is where `link` is bound, and its port is also every peer's. `seed` must differ on
    /// each start: it is what tells this process's packets from an earlier one's.
    pub fn new(link: L, local: SocketAddr, seed: u64) -> Self {
        Self::with_ports(link, &[local], seed)
    }

    /// Like `new`, for a link with a port at each of `locals`. The first is the node's identity.
    ///
    /// # Panics
    /// Unless there are from one to [`MAX_PORTS`] addresses, all different.
    pub fn with_ports(link: L, locals: &[SocketAddr], seed: u64) -> Self {
        let paths = PathCache::new(locals);
        assert!(
            (1..=MAX_PORTS).contains(&locals.len()) && paths.local_ports().len() == locals.len()
        );
        let resources = Resources {
            send_pool: Pool::new(SEND_POOL_BYTES),
            reorder_pool: Pool::new(REORDER_POOL_BYTES),
            outbox: Outbox::new(link.max_train_packets(), locals.len() > 1),
            counters: Counters::default(),
            tap: Tap::default(),
            lateness: Lateness::default(),
        };
        Self {
            link,
            engine: Engine::new(seed, paths, resources),

            cursor: Cursor::default(),
            batch_in_use: false,
            timer_budget: 0,
            receive_at: Time::ZERO,
            lent: None,
        }
    }

    /// With `keys`, it talks only to hosts that have one of them, and encrypts everything. Until this is
    /// called, which must be before its first turn, its cookies follow from its seed.
    #[must_use]
    pub fn with_secrets(mut self, keys: Option<Keyring>, mut entropy: Entropy) -> Self {
        self.engine.cookies = Cookies::new(&mut entropy);
        (self.engine.keys, self.engine.entropy) = (keys, entropy);
        self
    }

    /// Replaces its keys, and closes the channels of any that is left out. An adapter that was given
    /// no keys takes none.
    pub fn set_keys(&mut self, keys: Keyring) {
        if self.engine.keys.is_some() {
            self.engine.set_keys(keys);
        }
    }

    /// Takes requests and lookups only from the peers that `rules` leave to UDP.
    pub(crate) fn set_rules(&mut self, rules: PeerRules) {
        self.engine.rules = rules;
    }

    pub fn link(&self) -> &L {
        &self.link
    }

    pub fn link_mut(&mut self) -> &mut L {
        &mut self.link
    }

    /// Says whether a port's link works. Channels leave one that is down without waiting for silence.
    pub fn set_port_up(&mut self, now: Time, port: usize, up: bool) {
        self.engine.set_port_up(now, port, up);
    }

    /// Reads the link without waiting to be told that it is readable, and returns whether the next
    /// turn has packets. That spares a loop that is spinning anyway one system call.
    pub fn look_for_packets(&mut self, now: Time) -> bool {
        if !self.batch_in_use {
            self.link.assume_readable();
            self.receive(now);
            self.batch_in_use = self.cursor.arrival < self.cursor.arrivals;
        }
        self.batch_in_use
    }

    fn receive(&mut self, now: Time) {
        if self.link.is_readable() && self.receive_at <= now {
            let counters = &mut self.engine.resources.counters;
            counters.receive_calls += 1;
            let arrivals = self.link.receive().unwrap_or_else(|_| {
                counters.receive_errors += 1;
                self.receive_at = now + RECEIVE_RETRY;
                0
            });
            self.cursor = Cursor {
                arrivals,
                ..Cursor::default()
            };
        }
    }

    /// Refills the completion queue, which is empty. Timers run after the packets, so that what
    /// came while this process was paused counts before they do.
    fn work(&mut self, now: Time) {
        let (engine, cursor) = (&mut self.engine, &mut self.cursor);
        engine.channels.forget_closed(now);
        while engine.can_step() {
            if engine.catch_up() || engine.close_revoked(now) {
                continue;
            }
            if cursor.arrival < cursor.arrivals {
                let (index, start) = (cursor.arrival, cursor.offset);
                let arrival = self.link.arrival(index);
                let end = arrival.bytes.len().min(start + arrival.packet_bytes.max(1));
                cursor.offset = end;
                if end == arrival.bytes.len() {
                    (cursor.arrival, cursor.offset) = (index + 1, 0);
                }
                engine.resources.counters.packets_received += 1;
                let is_allowed = engine.allowed.allows(arrival.from.ip());
                if engine.resources.tap.is_on() && !(is_allowed && engine.keys.is_some()) {
                    // One that we try to open is shown after that.
                    let packet = Content::whole(&arrival.bytes[start..end]);
                    engine.resources.tap.packet(Leg::of(&arrival), packet);
                }
                let outcome = match engine.keys {
                    _ if !is_allowed => Err(DropReason::NotAllowed),
                    None => engine.on_packet(now, index, &arrival, start..end, &self.link),
                    Some(_) => engine.on_sealed_packet(now, &mut self.link, index, start..end),
                };
                if let Err(reason) = outcome {
                    engine.resources.counters.count_drop(reason);
                }
            } else if self.timer_budget > 0 && engine.run_timer(now, &self.link) {
                self.timer_budget -= 1;
            } else {
                self.timer_budget = 0;
                return;
            }
        }
    }

    fn transmit(&mut self, now: Time) {
        let Resources {
            send_pool,
            outbox,
            counters,
            ..
        } = &mut self.engine.resources;
        outbox.transmit(now, &mut self.link, send_pool, counters);
        while let Some(id) = self.engine.resources.outbox.take_refused() {
            self.engine.order(now, id, Order::Search);
        }
    }
}

impl<L: Link> Screened for SoftHca<L> {
    fn set_allow_list(&mut self, allowed: AllowList) {
        self.engine.allowed = allowed;
    }
}

impl<L: Link> Tapped for SoftHca<L> {
    fn set_observer(&mut self, observer: Option<Arc<dyn Observer>>) {
        self.engine.resources.tap = Tap::new(observer, self.engine.paths.locals());
    }
}

impl<L: Link> Hca for SoftHca<L> {
    fn resolve_path(&mut self, now: Time, remote: IpAddr) -> Result<PathInfo, OpenError> {
        let paths = self.engine.resolve(now, remote, &self.link)?;
        let cache = &self.engine.paths;
        Ok(PathInfo {
            local: cache.identity(),
            remote,
            mtu: paths[0].mtu(),
            hop_limit: paths[0].route.map_or(0, |route| route.hop_limit),
            alternate: paths.get(1).map(|path| AlternatePath {
                local: cache.local_address(path.way),
                remote: path.way.remote.ip(),
                mtu: path.mtu(),
            }),
        })
    }

    fn learn_ports(&mut self, ports: &[IpAddr]) {
        if let Some(&node) = ports.first() {
            self.engine.paths.learn(node, ports);
        }
    }

    fn known_ports(&self, node: IpAddr) -> &[IpAddr] {
        self.engine.paths.known_ports(node)
    }

    fn paths(&mut self, node: IpAddr, channel: Option<ChannelId>) -> Vec<PathEntry> {
        let channel = channel.and_then(|id| self.engine.channels.get(id));
        let channel = channel.filter(|channel| {
            channel.node == node && matches!(channel.state, State::Established(_))
        });
        let active = channel.map(|channel| channel.way);
        let armed = channel.and_then(|channel| Some(channel.migration.as_ref()?.armed()?.way));
        let mut paths = self.engine.paths.survey(node, &self.link);
        // A peer that opened the channel may have paired the ports differently.
        for way in active.into_iter().chain(armed) {
            if paths.iter().all(|path| path.way != way) {
                paths.push(Path::look_up(way, &self.link));
            }
        }
        let entry = |path: &Path| PathEntry {
            local: self.engine.paths.local_address(path.way),
            remote: path.way.remote.ip(),
            local_lid: None,
            remote_lid: None,
            mtu: path.mtu(),
            active: Some(path.way) == active,
            armed: Some(path.way) == armed,
        };
        paths.iter().map(entry).collect()
    }

    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.engine.look_up(now, remote, service, data, &self.link)
    }

    fn answer_lookup(&mut self, _now: Time, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        self.engine.answer_lookup(to, qpn, data);
    }

    fn listen(&mut self, service: ServiceId) {
        if !self.engine.services.contains(&service) {
            self.engine.services.push(service);
        }
    }

    fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        self.engine.connect(now, endpoint, path, &self.link)
    }

    fn accept(&mut self, now: Time, channel: ChannelId) {
        self.engine.accept(now, channel, &self.link);
    }

    fn defer(&mut self, _now: Time, channel: ChannelId, wait: Duration) {
        self.engine.defer(channel, wait);
    }

    fn reject(&mut self, now: Time, channel: ChannelId, private_data: &PrivateData) {
        self.engine.reject(now, channel, private_data);
    }

    fn disconnect(&mut self, now: Time, channel: ChannelId) {
        self.engine.disconnect(now, channel);
    }

    fn send(
        &mut self,
        now: Time,
        channel: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        self.engine
            .send(now, channel, |port| self.link.queued_bytes(port), fill)
    }

    fn poll(&mut self, now: Time) {
        self.timer_budget = MAX_TIMERS_PER_TURN;
        if self.batch_in_use {
            return;
        }
        self.receive(now);
        self.batch_in_use = true;
        self.work(now);
    }

    fn next_event(&mut self, now: Time) -> Option<Event<'_>> {
        loop {
            if let Some(span) = self.lent.take() {
                self.engine.resources.reorder_pool.release(span);
            }
            let next = self.engine.take_completion().or_else(|| {
                self.work(now);
                self.engine.take_completion()
            });
            let Some((id, completion)) = next else {
                self.batch_in_use = false;
                let writable = self.engine.take_writable().map(Event::Writable);
                return writable.or_else(|| self.engine.lookups.take_event());
            };
            if let Completion::Reordered(span) = completion {
                self.lent = Some(span);
            }
            // A channel is forgotten only while no completion is queued.
            let channel = &self.engine.channels[id];
            if channel.abandoned {
                continue;
            }
            return Some(match completion {
                Completion::Request(service, private_data) => Event::Request {
                    channel: id,
                    remote: channel.node,
                    service,
                    private_data,
                },
                Completion::Established => Event::Established(id),
                Completion::Message { arrival, bytes } => {
                    Event::Message(id, &self.link.arrival(arrival).bytes[bytes])
                }
                Completion::Reordered(span) => {
                    Event::Message(id, self.engine.resources.reorder_pool.bytes(span))
                }
                Completion::Closed(reason) => Event::Closed(id, reason),
            });
        }
    }

    fn flush(&mut self, now: Time) {
        // While a full socket has a backlog, new packets stay with their channels.
        if self.engine.resources.outbox.retry_at().is_some() {
            self.transmit(now);
        }
        if self.engine.resources.outbox.retry_at().is_none() {
            self.engine.gather(now);
            self.transmit(now);
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        if self.cursor.arrival < self.cursor.arrivals {
            return Some(Time::ZERO);
        }
        let receive_at = self.link.is_readable().then_some(self.receive_at);
        earlier(receive_at, self.engine.next_deadline())
    }

    fn channel_stats(&self, channel: ChannelId) -> Option<ChannelStats> {
        let channel = self.engine.channels.get(channel)?;
        match &channel.state {
            State::Established(queue_pair) => Some(ChannelStats {
                path: Some(PathEnds {
                    local: self.engine.paths.local_address(channel.way),
                    remote: channel.way.remote.ip(),
                }),
                key: channel.key(),
                ..queue_pair.stats()
            }),
            _ => None,
        }
    }

    fn probe_mtu(&mut self, now: Time, channel: ChannelId, mtu: u32) {
        let engine = &mut self.engine;
        if let Some(channel) = engine.channels.get_mut(channel) {
            let mig_req = channel.mig_req();
            if let Some(queue_pair) = channel.queue_pair() {
                queue_pair.probe_mtu(now, mtu as usize, mig_req, &mut engine.resources);
            }
        }
    }

    fn mtu_probes(&self, channel: ChannelId) -> Option<MtuProbes> {
        let channel = self.engine.channels.get(channel)?;
        let State::Established(queue_pair) = &channel.state else {
            return None;
        };
        let route = Path::look_up(channel.way, &self.link).route;
        Some(queue_pair.mtu_probes(route.map_or(usize::MAX, |route| route.mtu as usize)))
    }

    fn key_hint(&self, channel: ChannelId) -> Option<KeyFault> {
        self.engine.channels.get(channel)?.secrets.as_ref()?.hint
    }

    fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        self.engine.resources.counters.visit(visit);
        visit("dropped_socket_overflow", self.link.overflows());
    }

    fn gauges(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        let resources = &self.engine.resources;
        self.engine.channels.visit_gauges(visit);
        visit("nodes_in_path_cache", self.engine.paths.node_count() as u64);
        visit("send_pool_bytes", resources.send_pool.used_bytes() as u64);
        visit(
            "reorder_pool_bytes",
            resources.reorder_pool.used_bytes() as u64,
        );
    }
}
