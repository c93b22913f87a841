//! The connection manager: what the consumer and the timers make it do.

mod incoming;
mod lookup;

use std::net::SocketAddr;
use std::time::Duration;

use rds_proto::mad::{
    CmBody, CmMessage, CmPath, Greeting, RejectReason, Rejection, Reply, Request, Subject, TimeCode,
};
use rds_proto::roce::{CrcKey, TRANSPORT_VERSION, mad_packet};

pub use self::lookup::Lookups;
use super::channel::{Retry, State};
use super::engine::{Completion, Engine};
use super::rc::{Parameters, QueuePair};
use crate::limits::{ACK_DELAY, MAX_CHANNELS, MAX_DEFERRAL, MAX_MTU, MAX_RETRY_INTERVAL, MIN_MTU};
use crate::{ChannelId, CloseReason, Endpoint, OpenError, PathInfo, PrivateData, Time};

/// The largest retry count that a REQ or REP can state.
const RETRY_COUNT: u8 = 7;

fn usable_mtu(mtu: u32) -> usize {
    (mtu as usize).clamp(MIN_MTU, MAX_MTU)
}

fn greeting(mtu: usize) -> Greeting {
    Greeting {
        version: TRANSPORT_VERSION,
        mtu: mtu as u16,
    }
}

impl Engine {
    pub fn connect(
        &mut self,
        now: Time,
        peer: SocketAddr,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        if self.channels.open_count() >= MAX_CHANNELS {
            return Err(OpenError::TooManyChannels {
                limit: MAX_CHANNELS,
            });
        }
        let state = State::Requesting(Retry::new(now));
        let id = self
            .channels
            .insert(peer, self.guid, state, &mut self.random);
        let local = &mut self.channels[id].local;
        local.mtu = usable_mtu(path.mtu);
        let mut private_data = greeting(local.mtu).to_private_data();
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
            path: CmPath {
                local: path.local,
                remote: path.remote,
                traffic_class: 0,
                hop_limit: path.hop_limit,
                ack_timeout: timeout,
            },
            private_data,
        };
        self.send_and_keep(id, CmBody::Request(request));
        self.channels.arm(now, id);
        Ok(id)
    }

    /// Who made the request `id`, if it awaits an answer.
    pub fn requester(&self, id: ChannelId) -> Option<SocketAddr> {
        let channel = self.channels.get(id)?;
        matches!(channel.state, State::Requested(_)).then_some(channel.peer)
    }

    /// `id` has a [`requester`](Self::requester).
    pub fn accept(&mut self, now: Time, id: ChannelId, route_mtu: u32) {
        let channel = &mut self.channels[id];
        channel.state = State::Replied(Retry::new(now));
        channel.local.mtu = usable_mtu(route_mtu);
        let reply = Reply {
            guid: channel.local.guid,
            qpn: channel.local.qpn,
            starting_psn: channel.local.starting_psn,
            ack_delay: TimeCode::at_least(ACK_DELAY),
            rnr_retry_count: RETRY_COUNT,
            private_data: greeting(channel.local.mtu).to_private_data(),
        };
        self.send_and_keep(id, CmBody::Reply(reply));
        self.channels.arm(now, id);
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
        if self.requester(id).is_some() {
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
        tracing::debug!(peer = %self.channels[id].peer, %reason, "channel closed");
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
                let rejection =
                    Rejection::new(subject, RejectReason::TIMEOUT, &self.guid.to_be_bytes());
                self.close(now, id);
                self.send_and_keep(id, CmBody::Reject(rejection));
            }
            State::Replied(_) | State::Established(_) => {
                self.close(now, id);
                let channel = &mut self.channels[id];
                channel.state = State::Disconnecting(Retry::new(now));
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
        let max_mtu = local.mtu.min(remote.mtu);
        let parameters = Parameters {
            channel: id,
            peer: channel.peer,
            peer_qpn: remote.qpn,
            send_key: CrcKey::for_channel(local.communication_id, remote.communication_id),
            send_psn: remote.starting_psn,
            receive_psn: local.starting_psn,
            // Random, so that a reset cannot quote it by accident. The low half starts far from 0,
            // which is what a peer reports before it has had a packet.
            first_packet: self.random.u64(2..1 << 30) << 32 | self.random.u64(1 << 30..1 << 31),
            mtu: self.reduced_paths.starting_mtu(channel.peer.ip(), max_mtu),
            max_mtu,
            handshake_time: channel
                .retry()
                .map_or(Duration::ZERO, |retry| now - retry.started_at),
        };
        channel.state = State::Established(Box::new(QueuePair::new(now, &parameters)));
        channel.last_message = None;
        tracing::debug!(peer = %parameters.peer, mtu = parameters.mtu, "channel established");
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
            retry.due_at = retry.due_at + Duration::from_micros(self.random.u64(..4_000));
            // An MRA is repeated only in answer to a REQ.
            if !matches!(channel.state, State::Requested(_)) {
                self.repeat(id);
            }
        } else if matches!(channel.state, State::Requesting(_)) {
            self.fail(now, id, CloseReason::NoAnswer);
        } else {
            // Should the peer think the channel open, its first SEND draws a reset.
            self.on_peer_closed(now, id, CloseReason::NoAnswer);
        }
    }

    fn send_and_keep(&mut self, id: ChannelId, body: CmBody) {
        let channel = &mut self.channels[id];
        let (peer, message) = (channel.peer, channel.message(body));
        channel.last_message = Some(Box::new(message));
        self.send_mad(&peer, &message);
    }

    fn repeat(&mut self, id: ChannelId) {
        let channel = &self.channels[id];
        if let Some(&message) = channel.last_message.as_deref() {
            let peer = channel.peer;
            self.resources.counters.cm_retries += 1;
            self.send_mad(&peer, &message);
        }
    }

    fn send_mad(&mut self, to: &SocketAddr, message: &CmMessage) {
        let counters = &mut self.resources.counters;
        counters.rejects_sent += u64::from(matches!(message.body, CmBody::Reject(_)));
        self.resources
            .outbox
            .push_copy(to, &mad_packet(&message.to_bytes()), counters);
    }
}
