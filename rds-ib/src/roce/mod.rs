//! The RoCE adapter: standard RoCEv2 from an ordinary UDP socket. `docs/roce.md` describes it.

mod channel;
mod cm;
mod counters;
mod engine;
mod outbox;
mod rc;
mod table;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rds_proto::cluster::PathEntry;
use rds_proto::local::PathEnds;
use rds_proto::roce::UDP_PORT;

use self::channel::State;
use self::counters::Counters;
use self::engine::Engine;
use self::outbox::Outbox;
use self::rc::ReceiveBuffers;
use crate::common::pool::Pool;
use crate::hca::only_path;
use crate::limits::{
    MAX_TIMERS_PER_TURN, RECEIVE_RETRY, REORDER_POOL_BYTES, SEND_POOL_BYTES, TURN_BYTES,
};
use crate::prefix::{AllowList, Screened};
use crate::tap::{Content, Leg, Observer, Tap, Tapped};
use crate::time::earlier;
use crate::{
    ChannelId, ChannelStats, CloseReason, Endpoint, Event, Hca, Inquirer, Link, LookupData,
    LookupId, OpenError, PathInfo, PeerRules, PrivateData, RDMA_MESSAGE_BYTES, SendStatus,
    ServiceId, Time, UdpLink,
};

/// What all queue pairs share.
#[derive(Debug)]
struct Resources {
    send_pool: Pool,
    reorder_pool: Pool,
    receive_buffers: ReceiveBuffers,
    outbox: Outbox,
    counters: Counters,
}

/// How far the link's last batch has been read.
#[derive(Debug, Default)]
struct Batch {
    arrivals: usize,
    index: usize,
    offset: usize,
}

/// An [`Hca`] that speaks what a RoCEv2 device and Linux's RDMA CM do, for the peers whose transport
/// is `roce` or `linux-roce`.
///
/// A turn is due whenever its one descriptor is reported readable. It uses one address of the node.
pub struct RoceHca<L = UdpLink> {
    link: L,
    engine: Engine,
    batch: Batch,
    /// When to receive again, after a failure.
    receive_at: Option<Time>,
    timers_left: usize,
    /// The buffer of the message that was told last.
    lent: Option<Vec<u8>>,
    /// What `send` lends.
    draft: Box<[u8]>,
    tap: Tap,
}

impl RoceHca {
    /// Takes UDP port 4791 at `local`. `seed` must differ at each start, as the GUID comes from it.
    pub fn bind(local: IpAddr, rules: PeerRules, seed: u64) -> io::Result<Self> {
        let link = UdpLink::bind(SocketAddr::new(local, UDP_PORT))?;
        link.accept_zero_checksums()?;
        Ok(Self::new(link, local, rules, seed))
    }
}

impl<L: Link> RoceHca<L> {
    /// An adapter on a link whose one port is UDP port 4791 at `local`.
    pub fn new(link: L, local: IpAddr, rules: PeerRules, seed: u64) -> Self {
        let resources = Resources {
            send_pool: Pool::new(SEND_POOL_BYTES),
            reorder_pool: Pool::new(REORDER_POOL_BYTES),
            receive_buffers: ReceiveBuffers::default(),
            outbox: Outbox::new(local, link.max_train_packets()),
            counters: Counters::default(),
        };
        Self {
            link,
            engine: Engine::new(local, rules, seed, resources),
            batch: Batch::default(),
            receive_at: None,
            timers_left: 0,
            lent: None,
            draft: vec![0; RDMA_MESSAGE_BYTES].into(),
            tap: Tap::default(),
        }
    }

    pub fn link_mut(&mut self) -> &mut L {
        &mut self.link
    }

    /// Takes one packet, or runs one timer. Returns false if the turn has no more of either.
    ///
    /// Packets are read only as events are taken, so that only one whole message waits at a time.
    /// Timers come last, as those packets may make them needless.
    fn step(&mut self, now: Time) -> bool {
        if self.engine.catch_up(now) {
            return true;
        }
        let batch = &mut self.batch;
        if batch.index < batch.arrivals {
            let arrival = self.link.arrival(batch.index);
            let rest = &arrival.bytes[batch.offset..];
            let packet = &rest[..arrival.packet_bytes.max(1).min(rest.len())];
            batch.offset += packet.len();
            if batch.offset == arrival.bytes.len() {
                (batch.index, batch.offset) = (batch.index + 1, 0);
            }
            self.tap.packet(Leg::of(&arrival), Content::whole(packet));
            self.engine.on_packet(now, arrival.from, packet, &self.link);
            return true;
        }
        let ran = self.timers_left > 0 && self.engine.run_timer(now);
        self.timers_left -= usize::from(ran);
        ran
    }

    fn transmit(&mut self) {
        let resources = &mut self.engine.resources;
        resources.outbox.show(&self.tap);
        (resources.outbox).transmit(&mut self.link, &mut resources.counters);
    }
}

impl<L: Link> Screened for RoceHca<L> {
    fn set_allow_list(&mut self, allowed: AllowList) {
        self.engine.allowed = allowed;
    }
}

impl<L: Link> Tapped for RoceHca<L> {
    fn set_observer(&mut self, observer: Option<Arc<dyn Observer>>) {
        self.tap = Tap::new(observer, &[SocketAddr::new(self.engine.local, UDP_PORT)]);
    }
}

impl<L: Link> Hca for RoceHca<L> {
    fn resolve_path(&mut self, _now: Time, remote: IpAddr) -> Result<PathInfo, OpenError> {
        let route = (self.link.route(0, SocketAddr::new(remote, UDP_PORT)))
            .map_err(|cause| OpenError::NoRoute { remote, cause })?;
        Ok(route.path(self.engine.local, remote))
    }

    fn paths(&mut self, node: IpAddr, channel: Option<ChannelId>) -> Vec<PathEntry> {
        let known = channel.and_then(|id| self.engine.table.get_mut(id));
        let active = known.is_some_and(|it| it.peer == node && it.queue_pair().is_some());
        let mtu = (self.resolve_path(Time::ZERO, node)).map_or(0, |path| path.mtu);
        only_path(self.engine.local, node, mtu, active)
    }

    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.engine.look_up(now, remote, service, data)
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
        self.engine.connect(now, endpoint, path)
    }

    fn accept(&mut self, now: Time, channel: ChannelId) {
        self.engine.accept(now, channel, &[0; _]);
    }

    fn accept_with(&mut self, now: Time, channel: ChannelId, reply: &PrivateData) {
        self.engine.accept(now, channel, reply);
    }

    fn defer(&mut self, _now: Time, channel: ChannelId, wait: Duration) {
        self.engine.defer(channel, wait);
    }

    fn reject(&mut self, now: Time, channel: ChannelId, private_data: &PrivateData) {
        self.engine.reject(now, channel, private_data);
    }

    fn disconnect(&mut self, now: Time, channel: ChannelId) {
        self.engine.retract(channel);
        self.engine.disconnect(now, channel);
    }

    fn send(
        &mut self,
        _now: Time,
        channel: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        let Engine {
            table, resources, ..
        } = &mut self.engine;
        let Some(queue_pair) = table.get_mut(channel).and_then(|it| it.queue_pair()) else {
            return SendStatus::Blocked;
        };
        let status =
            (queue_pair.requester).enqueue(&mut resources.send_pool, &mut self.draft, fill);
        table.list(channel);
        status
    }

    fn poll(&mut self, now: Time) {
        self.timers_left = MAX_TIMERS_PER_TURN;
        if self.batch.index < self.batch.arrivals {
            return;
        }
        self.link.assume_readable();
        let received = self.link.receive();
        self.receive_at = received.is_err().then(|| now + RECEIVE_RETRY);
        self.engine.resources.counters.receive_errors += u64::from(received.is_err());
        self.batch = Batch {
            arrivals: received.unwrap_or(0),
            ..Batch::default()
        };
    }

    fn next_event(&mut self, now: Time) -> Option<Event<'_>> {
        (self.engine.resources.receive_buffers).give_back(self.lent.take());
        loop {
            if let Some((_, event)) = self.engine.events.pop_front() {
                return Some(event);
            }
            if let Some((id, buffer)) = self.engine.message.take() {
                return Some(Event::Message(id, self.lent.insert(buffer)));
            }
            if !self.step(now) {
                return None;
            }
        }
    }

    fn flush(&mut self, now: Time) {
        while self.engine.transmit_next(now) {
            if self.engine.resources.outbox.queued_bytes() >= TURN_BYTES {
                self.transmit();
            }
        }
        self.transmit();
        while let Some(id) = self.engine.resources.outbox.take_too_big() {
            self.engine.abort(now, id, CloseReason::MtuShrank);
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        let engine = &self.engine;
        let has_input = self.batch.index < self.batch.arrivals
            || engine.catching_up.is_some()
            || (self.link.is_readable() && self.receive_at.is_none());
        let has_events = !engine.events.is_empty() || engine.message.is_some();
        let has_output = engine.table.has_listed() || engine.resources.outbox.queued_bytes() > 0;
        if has_input || has_events || has_output {
            return Some(Time::ZERO);
        }
        let timers = earlier(engine.table.first_timer(), engine.lookups.next_deadline());
        earlier(timers, self.receive_at)
    }

    fn channel_stats(&self, channel: ChannelId) -> Option<ChannelStats> {
        let channel = self.engine.table.get(channel)?;
        match &channel.state {
            State::Established(queue_pair) => Some(ChannelStats {
                path: Some(PathEnds {
                    local: self.engine.local,
                    remote: channel.peer,
                }),
                ..queue_pair.requester.stats()
            }),
            _ => None,
        }
    }

    fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        self.engine.resources.counters.visit(visit);
        visit("roce_dropped_socket_overflow", self.link.overflows());
    }

    fn gauges(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        let Engine {
            table, resources, ..
        } = &self.engine;
        for (name, value) in [
            ("roce_channels", table.open_count()),
            ("roce_half_open", table.half_open.len()),
            ("roce_send_pool_bytes", resources.send_pool.used_bytes()),
            (
                "roce_reorder_pool_bytes",
                resources.reorder_pool.used_bytes(),
            ),
            ("roce_receive_buffers", resources.receive_buffers.in_use()),
        ] {
            visit(name, value as u64);
        }
    }
}

impl AsRawFd for RoceHca {
    fn as_raw_fd(&self) -> RawFd {
        let mut descriptors = self.link.descriptors();
        descriptors.next().expect("one port").as_raw_fd()
    }
}

impl<L> fmt::Debug for RoceHca<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RoceHca")
            .field("local", &self.engine.local)
            .field("channels", &self.engine.table.open_count())
            .finish_non_exhaustive()
    }
}
