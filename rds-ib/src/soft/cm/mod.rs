//! The connection manager: what the consumer and the timers make it do.

mod alternate;
mod challenge;
mod incoming;
mod lookup;
mod notices;
mod offers;
mod opening;
mod posting;

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::mad::{
    CmBody, CmPath, Greeting, NO_COOKIE, RejectReason, Rejection, Reply, Request, Subject, TimeCode,
};
use rds_proto::roce::{CrcKey, TRANSPORT_VERSION};

pub use self::lookup::Lookups;
pub use self::notices::{NOTICE_LIMITS, NoticeLimits};
use super::channel::{Offer, State};
use super::engine::{Completion, Engine};
use super::paths::{Path, usable_ports};
use super::rc::{Parameters, QueuePair, Trailer};
use super::secrets::Secrets;
use crate::crypto::{self, Caller};
use crate::limits::{ACK_DELAY, MAX_CHANNELS, MAX_DEFERRAL, MAX_MTU, MAX_RETRY_INTERVAL, MIN_MTU};
use crate::{
    Carrier, ChannelId, CloseReason, Endpoint, OpenError, PathInfo, PrivateData, Routes, Time,
};

/// The largest retry count that a REQ or REP can state.
const RETRY_COUNT: u8 = 7;

pub fn usable_mtu(mtu: u32) -> usize {
    (mtu as usize).clamp(MIN_MTU, MAX_MTU)
}

/// Whether a message for `node` may take a way other than from identity to identity. If not, the
/// packet's own addresses say who is who, which also holds behind a relay that changes them.
fn may_detour(paths: &[Path], node: IpAddr) -> bool {
    paths
        .iter()
        .any(|path| path.way.port != 0 || path.way.remote.ip() != node)
}

fn greeting(mtu: usize) -> Greeting {
    Greeting {
        may_detour: false,
        version: TRANSPORT_VERSION,
        mtu: mtu as u16,
        cookie: NO_COOKIE,
    }
}

fn cm_path(local: IpAddr, remote: IpAddr, hop_limit: u8) -> CmPath {
    CmPath {
        local,
        remote,
        traffic_class: 0,
        hop_limit,
        ack_timeout: TimeCode::at_least(MAX_RETRY_INTERVAL),
    }
}

impl Engine {
    /// The paths to `node` that have a route, the likeliest to work first. There is at least one.
    pub fn resolve(
        &mut self,
        now: Time,
        node: IpAddr,
        routes: &dyn Routes,
    ) -> Result<Vec<Path>, OpenError> {
        let paths = self.paths.routed_paths(now, node, routes);
        if !paths.is_empty() {
            return Ok(paths);
        }
        let way = self.paths.way(0, node);
        match routes.route(way.port, way.remote) {
            Ok(route) => Ok(vec![Path {
                way,
                route: Some(route),
            }]),
            Err(cause) => Err(OpenError::NoRoute {
                remote: node,
                cause,
            }),
        }
    }

    pub fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
        routes: &dyn Routes,
    ) -> Result<ChannelId, OpenError> {
        if self.channels.open_count() >= MAX_CHANNELS {
            return Err(OpenError::TooManyChannels {
                limit: MAX_CHANNELS,
            });
        }
        let paths = self.resolve(now, path.remote, routes)?;
        let mut offers: Vec<Offer> = paths
            .iter()
            .map(|path| Offer::new(path.way, usable_mtu(path.mtu()), 0))
            .collect();
        offers[0].local_mtu = usable_mtu(path.mtu);
        let ports = usable_ports(path.remote, self.paths.known_ports(path.remote));
        let state = State::Requesting(self.resources.lateness.new_retry(now));
        let id = self
            .channels
            .insert(ports, offers[0].way, self.guid, state, &mut self.random);
        self.channels[id].offers = offers;
        if self.keys.is_some() {
            let (caller, call) = Caller::start(
                &mut self.entropy,
                Carrier::Udp,
                self.paths.identity(),
                path.remote,
            );
            self.channels[id].secrets = Some(Secrets::new(None, Some(caller), call));
        }
        let local = &mut self.channels[id].local;
        local.mtu = usable_mtu(path.mtu);
        let may_detour = may_detour(&paths, path.remote);
        let mut private_data = Greeting {
            may_detour,
            ..greeting(local.mtu)
        }
        .to_private_data();
        private_data[Greeting::BYTES..].copy_from_slice(&endpoint.private_data);
        let timeout = TimeCode::at_least(MAX_RETRY_INTERVAL);
        let request = Request {
            service: endpoint.service.0,
            guid: local.guid,
            qpn: local.qpn,
            starting_psn: local.starting_psn,
            remote_response_timeout: timeout,
            local_response_timeout: timeout,
            retry_count: RETRY_COUNT,
            rnr_retry_count: RETRY_COUNT,
            max_cm_retries: 8,
            // The nearest standard size, for analysers. The greeting has the true one.
            mtu_code: ((local.mtu - 96).ilog2() - 7).min(5) as u8,
            // From identity to identity, whichever ports the packet uses.
            path: cm_path(self.paths.identity(), path.remote, path.hop_limit),
            private_data,
        };
        // The other ways are tried only if the first does not answer.
        self.keep(id, CmBody::Request(request));
        self.send_kept_first(id);
        self.channels.arm(now, id);
        Ok(id)
    }

    fn awaits_answer(&self, id: ChannelId) -> bool {
        self.channels
            .get(id)
            .is_some_and(|channel| matches!(channel.state, State::Requested(_)))
    }

    pub fn accept(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) {
        if !self.awaits_answer(id) {
            return;
        }
        if self.answer_handshake(now, id).is_none() {
            // It stays unanswered, and times out.
            return;
        }
        let channel = &mut self.channels[id];
        channel.state = State::Replied(self.resources.lateness.new_retry(now));
        let surveyed = self.paths.paths(now, channel.node, routes);
        for offer in &mut channel.offers {
            match (surveyed.iter()).find(|path| path.way == offer.way && path.route.is_some()) {
                Some(path) => offer.local_mtu = usable_mtu(path.mtu()),
                None => offer.look_up_mtu(routes),
            }
        }
        let channel = &self.channels[id];
        let reply = Reply {
            guid: channel.local.guid,
            qpn: channel.local.qpn,
            starting_psn: channel.local.starting_psn,
            ack_delay: TimeCode::at_least(ACK_DELAY),
            rnr_retry_count: RETRY_COUNT,
            // The MTU is filled in for each way.
            private_data: self.greeting_with_ports(0),
        };
        self.send_and_keep(id, CmBody::Reply(reply));
        self.channels.arm(now, id);
    }

    /// `None` if the channel needs keys, and its caller's message gives none.
    fn answer_handshake(&mut self, now: Time, id: ChannelId) -> Option<()> {
        let channel = &mut self.channels[id];
        if let Some(secrets) = &mut channel.secrets {
            let key = self.keys.as_ref()?.get(secrets.key?)?;
            let ends = (channel.node, self.paths.identity());
            let (message, keys) = crypto::answer(
                now,
                &mut self.entropy,
                key,
                Carrier::Udp,
                ends,
                &secrets.handshake,
            )?;
            secrets.handshake = message;
            secrets.install(key.id(), keys);
        }
        Some(())
    }

    pub fn defer(&mut self, id: ChannelId, wait: Duration) {
        let state = self.channels.get_mut(id).map(|channel| &mut channel.state);
        if let Some(State::Requested(retry)) = state {
            let timeout = TimeCode::at_least(wait.min(MAX_DEFERRAL));
            retry.extend(timeout.duration());
            let subject = Subject::Request;
            self.send_and_keep(id, CmBody::Wait { subject, timeout });
        }
    }

    pub fn reject(&mut self, now: Time, id: ChannelId, private_data: &PrivateData) {
        if self.awaits_answer(id) {
            let mut rejection = Rejection::new(Subject::Request, RejectReason::CONSUMER, &[]);
            rejection.private_data[..private_data.len()].copy_from_slice(private_data);
            self.close(now, id);
            self.send_and_keep(id, CmBody::Reject(rejection));
        }
        self.disconnect(now, id);
    }

    pub fn disconnect(&mut self, now: Time, id: ChannelId) {
        if let Some(channel) = self.channels.get_mut(id) {
            channel.abandoned = true;
            self.hang_up(now, id);
        }
    }

    /// Ends a channel that is not closed, and tells both the peer and the consumer.
    pub fn fail(&mut self, now: Time, id: ChannelId, reason: CloseReason) {
        self.hang_up(now, id);
        self.report_closed(id, reason);
    }

    fn report_closed(&mut self, id: ChannelId, reason: CloseReason) {
        tracing::debug!(peer = %self.channels[id].node, %reason, "channel closed");
        self.complete(id, Completion::Closed(reason));
    }

    /// Closes the channel, with the message that its state calls for.
    fn hang_up(&mut self, now: Time, id: ChannelId) {
        let channel = &self.channels[id];
        let qpn = channel.remote.qpn;
        match channel.state {
            State::Requesting(_) | State::Requested(_) => {
                let subject = if channel.passive {
                    Subject::Request
                } else {
                    Subject::Other
                };
                let mut rejection =
                    Rejection::new(subject, RejectReason::TIMEOUT, &self.guid.to_be_bytes());
                self.paths.local_ports().emit(&mut rejection.private_data);
                self.close(now, id);
                self.send_and_keep(id, CmBody::Reject(rejection));
            }
            State::Replied(_) | State::Established(_) => {
                let alternate = channel
                    .migration
                    .as_ref()
                    .and_then(|migration| migration.alternate());
                self.close(now, id);
                let channel = &mut self.channels[id];
                // An idle channel's path may have failed unnoticed.
                channel.offers.extend(
                    alternate
                        .map(|alternate| Offer::new(alternate.way, alternate.mtu, alternate.mtu)),
                );
                channel.state = State::Disconnecting(self.resources.lateness.new_retry(now));
                channel.transaction = self.random.u64(..);
                self.send_and_keep(id, CmBody::DisconnectRequest { qpn });
                self.channels.arm(now, id);
            }
            State::Disconnecting(_) | State::TimeWait => {}
        }
    }

    /// Moves a channel in any state to timewait, in silence. Returns false if it was closed already.
    fn close(&mut self, now: Time, id: ChannelId) -> bool {
        let channel = &mut self.channels[id];
        let was_open = !channel.is_closed();
        if was_open {
            channel.last_message = None;
        }
        if let Some(secrets) = &mut channel.secrets {
            secrets.forget_traffic_keys();
        }
        if let State::Established(queue_pair) =
            std::mem::replace(&mut channel.state, State::TimeWait)
        {
            queue_pair.close(&mut self.resources);
        }
        self.channels.disarm(id);
        if was_open {
            self.channels.mark_closed(now, id);
        }
        was_open
    }

    /// The peer ended the channel.
    pub fn on_peer_closed(&mut self, now: Time, id: ChannelId, reason: CloseReason) {
        if self.close(now, id) {
            self.report_closed(id, reason);
        }
    }

    /// Starts the queue pair of a channel whose two ends are known.
    pub fn establish(&mut self, now: Time, id: ChannelId) {
        if self.channels[id].passive && self.channels.open_count() >= MAX_CHANNELS {
            return self.fail(now, id, CloseReason::Refused(RejectReason::NO_RESOURCES.0));
        }
        let channel = &mut self.channels[id];
        let (local, remote) = (channel.local, channel.remote);
        let max_mtu = channel.max_mtu();
        let (trailer, random) = match channel.secrets.as_mut().map(|it| it.sealer.take()) {
            None => {
                let key = CrcKey::for_channel(local.communication_id, remote.communication_id);
                (Trailer::Crc(key), self.random.u64(..))
            }
            Some(sealer) => {
                let sealer = sealer.expect("a channel with a REP has its keys");
                let random = sealer.random_start();
                (Trailer::Tag(Box::new(sealer)), random)
            }
        };
        let parameters = Parameters {
            channel: id,
            way: channel.way,
            peer_qpn: remote.qpn,
            send_psn: remote.starting_psn,
            receive_psn: local.starting_psn,
            // Random, so that no reset can be made for it beforehand. The low half starts far from 0,
            // which is what a peer reports before it has had a packet.
            first_packet: random & 0x003f_ffff_3fff_ffff | 0x0040_0000_4000_0000,
            mtu: self.reduced_paths.starting_mtu(channel.way, max_mtu),
            max_mtu,
            handshake_time: channel
                .retry()
                .map_or(Duration::ZERO, |retry| now - retry.started_at),
        };
        channel.state = State::Established(Box::new(QueuePair::new(now, &parameters, trailer)));
        channel.last_message = None;
        channel.offers = Vec::new();
        tracing::debug!(peer = %parameters.way.remote, mtu = parameters.mtu, "channel established");
        self.channels.disarm(id);
        self.channels.mark_established(id);
        self.resources.counters.channels_established += 1;
        self.complete(id, Completion::Established);
    }

    pub fn on_cm_timer(&mut self, now: Time, id: ChannelId) {
        let channel = &mut self.channels[id];
        let Some(retry) = channel.retry().filter(|retry| retry.due_at <= now) else {
            return;
        };
        if retry.advance(now) {
            // Keeps apart the retries of hosts that started together.
            let jitter = Duration::from_micros(self.random.u64(..4_000));
            *retry = retry.with_slack(jitter + self.resources.lateness.slack(now));
            // An MRA is repeated only in answer to a REQ.
            if !matches!(channel.state, State::Requested(_)) {
                self.resources.counters.cm_retries += 1;
                self.send_to_all(id);
            }
        } else if matches!(channel.state, State::Requesting(_)) {
            let hint = channel.secrets.as_ref().and_then(|secrets| secrets.hint);
            self.fail(
                now,
                id,
                hint.map_or(CloseReason::NoAnswer, CloseReason::Key),
            );
        } else {
            // Should the peer think the channel open, its first SEND draws a reset.
            self.on_peer_closed(now, id, CloseReason::NoAnswer);
        }
    }

    fn keep(&mut self, id: ChannelId, body: CmBody) {
        let channel = &mut self.channels[id];
        channel.last_message = Some(Box::new(channel.message(body)));
    }

    fn send_and_keep(&mut self, id: ChannelId, body: CmBody) {
        self.keep(id, body);
        self.send_to_all(id);
    }
}
