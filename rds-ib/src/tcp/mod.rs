//! The TCP carrier: a connection for each channel. `docs/tcp.md` describes it.
//!
//! Channels to another daemon are framed, and sealed if there is a cluster key. Those to a Linux
//! kernel are raw: the consumer speaks the kernel's protocol itself.

mod connection;
mod counters;
pub(crate) mod handshake;
mod inbound;
mod keyed;
mod lifecycle;
mod listening;
mod lookup;
mod outbound;
pub(crate) mod sealed;
mod socket;
pub(crate) mod wire;

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use mio::{Events, Poll};
use rds_proto::cluster::PathEntry;
use rds_proto::local::PathEnds;

use self::connection::{Spares, State, Table};
use self::counters::Counters;
use self::inbound::{Budget, Step};
use self::listening::Listener;
use self::lookup::Lookups;
use self::outbound::Unacknowledged;
use self::wire::Frame;
use crate::hca::only_path;
use crate::limits::{
    MAX_DEFERRAL, RAW_MESSAGE_BYTES, REFUSAL_LOG_INTERVAL, TCP_LOG_INTERVAL, TCP_STEPS_PER_TURN,
};
use crate::link::{self, sys};
use crate::prefix::{AllowList, Screened};
use crate::tap::{Observer, Tap, Tapped};
use crate::time::earlier;
use crate::{
    ChannelId, ChannelStats, CloseReason, Endpoint, Entropy, Event, Hca, Inquirer, Keyring,
    LogLimit, LookupData, LookupId, OpenError, PathInfo, PeerRules, PrivateData, SendStatus,
    ServiceId, Time, Transport,
};

/// Where a Linux kernel listens, and calls.
const LINUX_PORT: u16 = 16385;

/// An [`Hca`] on non-blocking TCP sockets, for the peers whose transport is `tcp` or `linux-tcp`.
///
/// A turn is due whenever its one descriptor is reported readable. It uses one address of the node.
pub struct TcpHca {
    local: SocketAddr,
    rules: PeerRules,
    keys: Option<Keyring>,
    entropy: Entropy,
    allowed: AllowList,
    services: Vec<ServiceId>,
    poll: Poll,
    readiness: Option<Events>,
    poll_again: bool,
    listeners: Vec<Listener>,
    /// A raw connection that is announced once its peer's older ones have closed.
    successor: Option<ChannelId>,
    table: Table,
    lookups: Lookups,
    unacknowledged: Unacknowledged,
    /// Each with the connection that must still be there, and wanted, for it to be told.
    events: VecDeque<(Option<ChannelId>, Event<'static>)>,
    budget: Budget,
    buffer: Box<[u8]>,
    /// What is left in the buffer of the last read.
    unparsed: Option<(ChannelId, Range<usize>)>,
    /// What `send` lends.
    draft: Box<[u8]>,
    partials: Spares,
    outboxes: Spares,
    outbox_bytes: usize,
    counters: Counters,
    log_limit: LogLimit,
    refusal_log: LogLimit,
    tap: Tap,
}

impl TcpHca {
    /// Listens at `local`'s address for the transports that `rules` name: on `local`'s port, which
    /// is also every peer's, for `tcp`, and on 16385 for `linux-tcp`. An error has the address.
    pub fn bind(local: SocketAddr, rules: PeerRules) -> Result<Self, (SocketAddr, io::Error)> {
        let poll = Poll::new().map_err(|error| (local, error))?;
        let mut listeners: Vec<Listener> = Vec::new();
        for (transport, port) in [
            (Transport::Tcp, local.port()),
            (Transport::LinuxTcp, LINUX_PORT),
        ] {
            if rules.uses(transport) && listeners.iter().all(|other| other.port != port) {
                let mut address = local;
                address.set_port(port);
                listeners.push(Listener::bind(&poll, address).map_err(|error| (address, error))?);
            }
        }
        Ok(Self {
            local,
            rules,
            keys: None,
            entropy: Entropy::system(),
            allowed: AllowList::default(),
            services: Vec::new(),
            poll,
            readiness: Some(Events::with_capacity(TCP_STEPS_PER_TURN)),
            poll_again: false,
            listeners,
            successor: None,
            table: Table::default(),
            lookups: Lookups::default(),
            unacknowledged: Unacknowledged::default(),
            events: VecDeque::new(),
            budget: Budget::default(),
            buffer: vec![0; inbound::BUFFER_BYTES].into(),
            unparsed: None,
            draft: vec![0; RAW_MESSAGE_BYTES].into(),
            partials: Spares::default(),
            outboxes: Spares::default(),
            outbox_bytes: 0,
            counters: Counters::default(),
            log_limit: LogLimit::new(1, TCP_LOG_INTERVAL),
            refusal_log: LogLimit::new(1, REFUSAL_LOG_INTERVAL),
            tap: Tap::default(),
        })
    }

    fn address_of(&self, peer: IpAddr, is_raw: bool) -> SocketAddr {
        // Starting from our own address keeps its port and its IPv6 scope.
        let mut address = self.local;
        address.set_ip(peer);
        if is_raw {
            address.set_port(LINUX_PORT);
        }
        address
    }

    fn serves_framed(&self, service: ServiceId) -> bool {
        service != ServiceId::LINUX && self.services.contains(&service)
    }

    fn tell(&mut self, id: ChannelId, event: Event<'static>) {
        self.events.push_back((Some(id), event));
    }

    fn may_log(&mut self, now: Time) -> bool {
        self.log_limit.admits(now, "TCP connections")
    }

    fn take_event(&mut self) -> Option<Event<'static>> {
        loop {
            let (id, event) = self.events.pop_front()?;
            let Some(id) = id else { return Some(event) };
            if (self.table.all.get(&id)).is_some_and(|known| known.state != State::Leaving) {
                if let Event::Closed(..) = event {
                    self.remove(id);
                }
                return Some(event);
            }
        }
    }
}

impl Screened for TcpHca {
    fn set_allow_list(&mut self, allowed: AllowList) {
        self.allowed = allowed;
    }

    fn replace_keys(&mut self, keys: &crate::Keyring) {
        self.set_keys(keys.clone());
    }
}

impl Tapped for TcpHca {
    fn set_observer(&mut self, observer: Option<Arc<dyn Observer>>) {
        self.tap = Tap::new(observer, &[SocketAddr::new(self.local.ip(), 0)]);
    }
}

impl Hca for TcpHca {
    fn resolve_path(&mut self, _now: Time, remote: IpAddr) -> Result<PathInfo, OpenError> {
        let route = link::socket::route(self.local, self.address_of(remote, false))
            .map_err(|cause| OpenError::NoRoute { remote, cause })?;
        Ok(route.path(self.local.ip(), remote))
    }

    fn paths(&mut self, node: IpAddr, channel: Option<ChannelId>) -> Vec<PathEntry> {
        let open = channel.and_then(|id| self.table.in_state(id, State::Open));
        let active = open.is_some_and(|connection| connection.peer == node);
        let mtu = (self.resolve_path(Time::ZERO, node)).map_or(0, |path| path.mtu);
        only_path(self.local.ip(), node, mtu, active)
    }

    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.start_lookup(now, remote, service, data)
    }

    fn answer_lookup(&mut self, now: Time, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        self.answer(now, ChannelId(to.transaction), qpn, data);
    }

    fn listen(&mut self, service: ServiceId) {
        if !self.services.contains(&service) {
            self.services.push(service);
        }
    }

    fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        let is_raw = endpoint.service == ServiceId::LINUX;
        let id = self.prepare_call(path.remote, is_raw, now)?;
        if let Some(connection) = self.table.all.get_mut(&id).filter(|_| !is_raw) {
            connection.request = Some(Box::new(*endpoint));
        }
        Ok(id)
    }

    fn accept(&mut self, now: Time, channel: ChannelId) {
        match self.table.in_state(channel, State::Requested) {
            Some(connection) if connection.is_raw => self.establish(channel),
            Some(connection) => {
                connection.state = State::Accepted;
                self.put(channel, Frame::Accept);
                self.extend(now, channel, Duration::ZERO);
            }
            None => {}
        }
    }

    fn defer(&mut self, now: Time, channel: ChannelId, wait: Duration) {
        if let Some(connection) = self.table.in_state(channel, State::Requested) {
            if !connection.is_raw {
                let millis = wait.min(MAX_DEFERRAL).as_millis() as u32;
                self.put(channel, Frame::Defer { millis });
            }
            self.extend(now, channel, wait);
        }
    }

    fn reject(&mut self, now: Time, channel: ChannelId, private_data: &PrivateData) {
        let connection = self.table.all.get(&channel);
        match connection.map(|connection| (connection.state, connection.is_raw)) {
            Some((State::Requested, is_raw)) => {
                if !is_raw {
                    self.put(channel, Frame::Reject(private_data));
                }
                self.leave(now, channel);
            }
            Some((State::Ended, _)) => self.remove(channel),
            _ => {}
        }
    }

    fn disconnect(&mut self, now: Time, channel: ChannelId) {
        let Some(connection) = self.table.all.get_mut(&channel) else {
            return;
        };
        match connection.state {
            State::Leaving => {}
            State::Undialled | State::Dialling | State::Ended => self.remove(channel),
            _ => {
                // A kernel takes TCP's acknowledgement for delivery, so this one must not linger.
                if connection.is_raw {
                    connection.failure = Some(CloseReason::Disconnected);
                } else if connection.protection.key().is_some() {
                    self.put(channel, Frame::Close);
                }
                self.leave(now, channel);
            }
        }
    }

    fn send(
        &mut self,
        now: Time,
        channel: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        self.fill_outbox(now, channel, fill)
    }

    fn hold(&mut self, channel: ChannelId, held: bool) {
        if let Some(connection) = self.table.all.get_mut(&channel) {
            connection.held = held && connection.is_raw;
            self.table.queue_reader(channel);
        }
    }

    fn poll(&mut self, now: Time) {
        self.begin_turn(now);
        self.check_acknowledgements(now);
    }

    fn next_event(&mut self, now: Time) -> Option<Event<'_>> {
        loop {
            if let Some(event) = self.take_event() {
                return Some(event);
            }
            match self.step(now) {
                Step::Message(id, bytes) => return Some(Event::Message(id, &self.buffer[bytes])),
                Step::Worked => {}
                Step::Idle => return None,
            }
        }
    }

    fn flush(&mut self, now: Time) {
        while let Some(id) = self.table.next_writer() {
            self.transmit(now, id);
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        let has_events = !self.events.is_empty() || self.unparsed.is_some();
        if has_events || self.poll_again || self.successor.is_some() || self.table.has_work() {
            return Some(Time::ZERO);
        }
        let timers = [
            self.table.first_timer().map(|(at, _)| at),
            self.lookups.next_deadline(),
            self.unacknowledged.next_deadline(),
        ];
        let accepts = self.listeners.iter().map(|listener| listener.due_at);
        accepts.chain(timers).fold(None, earlier)
    }

    fn channel_stats(&self, channel: ChannelId) -> Option<ChannelStats> {
        let open = (self.table.all.get(&channel)).filter(|known| known.state == State::Open)?;
        let info = sys::tcp_info(&open.socket).ok()?;
        Some(ChannelStats {
            path: Some(PathEnds {
                local: self.local.ip(),
                remote: open.peer,
            }),
            mtu: info.tcpi_pmtu,
            is_mtu_reduced: false,
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
            window_bytes: u64::from(info.tcpi_snd_cwnd) * u64::from(info.tcpi_snd_mss),
            retransmissions: info.tcpi_total_retrans.into(),
            migrations: 0,
            key: open.protection.key(),
        })
    }

    fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        self.counters.visit(visit);
    }

    fn gauges(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        visit("tcp_connections", self.table.all.len() as u64);
        let half_open = self.table.half_open.len() + self.table.half_open_keyed.len();
        visit("tcp_half_open", half_open as u64);
        visit("tcp_outbox_bytes", self.outbox_bytes as u64);
    }
}

impl AsRawFd for TcpHca {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}

impl fmt::Debug for TcpHca {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpHca")
            .field("local", &self.local)
            .field("connections", &self.table.all.len())
            .finish_non_exhaustive()
    }
}
