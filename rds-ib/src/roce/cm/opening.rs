//! The handshake: REQ, REP and RTU, from either side.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_proto::mad::{
    CmBody, CmPath, IpHeader, PortSpace, RejectReason, Rejection, Reply, Request, Subject, TimeCode,
};
use rds_proto::roce::{PathMtu, Psn, UDP_PORT, request_bytes};

use super::{Received, consumer_data, padded};
use crate::common::retry::Retry;
use crate::limits::{
    MAX_CHANNELS, MAX_DEFERRAL, MAX_HALF_OPEN, MAX_RETRY_INTERVAL, ROCE_CM_PATIENCE,
    ROCE_PEER_ACK_TIMEOUT, TIME_WAIT,
};
use crate::link::{Routes, header_bytes};
use crate::roce::channel::{Channel, End, State};
use crate::roce::counters::DropReason;
use crate::roce::engine::Engine;
use crate::{
    Carrier, ChannelId, CloseReason, Endpoint, Event, OpenError, PathInfo, PrivateData, ServiceId,
    Time,
};

/// What the RDMA CM leaves for headers when it chooses an MTU.
const HEADER_ALLOWANCE_BYTES: usize = 96;
/// The most that the fields hold. For RNR retries it means without end.
const RETRY_COUNT: u8 = 7;
/// Soft-RoCE takes 7 for no end here too, and a kernel has no other way to learn that we are gone.
const KERNEL_RETRY_COUNT: u8 = 6;
const CM_RETRIES: u8 = 15;
/// Added to a communication ID, it makes another for the same queue pair.
const NEXT_COMMUNICATION_ID: u32 = 1 << 24;

fn handshake(now: Time) -> Retry {
    Retry::with_patience(now, ROCE_CM_PATIENCE)
}

impl Engine {
    fn add_channel(
        &mut self,
        peer: IpAddr,
        service: ServiceId,
        mtu: PathMtu,
        state: State,
    ) -> ChannelId {
        let (id, qpn) = self.table.next_id(&mut self.random);
        self.table.insert(Channel {
            id,
            peer,
            service,
            mtu,
            ack_timeout: ROCE_PEER_ACK_TIMEOUT,
            local: End {
                communication_id: self.random.u32(..) << 24 | qpn.get(),
                guid: self.guid,
                qpn,
                starting_psn: Psn::new(self.random.u32(..)),
            },
            remote: None,
            state,
            transaction: self.random.u64(..),
            kept: None,
            is_owed_answer: None,
            remind_at: Time::ZERO,
            timer: None,
            is_listed: false,
        });
        id
    }

    pub fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        let (remote, limit) = (path.remote, MAX_CHANNELS);
        self.check_peer(remote, endpoint.service)?;
        if self.table.open_count() >= limit {
            return Err(OpenError::TooManyChannels { limit });
        }
        let mtu = PathMtu::within((path.mtu as usize).saturating_sub(HEADER_ALLOWANCE_BYTES));
        let mtu = mtu.ok_or_else(|| unreachable_peer(remote, "its MTU is too small for RoCE"))?;
        let id = self.add_channel(
            remote,
            endpoint.service,
            mtu,
            State::Requesting(handshake(now)),
        );
        let local = self.table[id].local;
        // Linux repeats a lost REP after this long, and not for a repeated REQ.
        let response_timeout = TimeCode::at_least(MAX_RETRY_INTERVAL);
        let request = Request {
            service: PortSpace::Tcp.service(endpoint.service.rdma_port(remote)),
            guid: local.guid,
            qpn: local.qpn,
            starting_psn: local.starting_psn,
            remote_response_timeout: response_timeout,
            local_response_timeout: response_timeout,
            retry_count: match endpoint.service {
                ServiceId::LINUX => KERNEL_RETRY_COUNT,
                _ => RETRY_COUNT,
            },
            rnr_retry_count: RETRY_COUNT,
            max_cm_retries: CM_RETRIES,
            mtu_code: mtu.code(),
            path: CmPath {
                local: self.local,
                remote,
                traffic_class: 0,
                hop_limit: path.hop_limit,
                ack_timeout: TimeCode::at_least(ROCE_PEER_ACK_TIMEOUT),
            },
            private_data: self
                .ip_header(remote)
                .to_private_data(&endpoint.private_data),
        };
        self.send_and_keep(id, CmBody::Request(request));
        Ok(id)
    }

    pub(super) fn check_peer(&self, remote: IpAddr, service: ServiceId) -> Result<(), OpenError> {
        if remote.is_ipv4() != self.local.is_ipv4() {
            return Err(unreachable_peer(remote, "it is of another IP version"));
        }
        self.rules.check(remote, Carrier::Roce, service)
    }

    /// Asks again after a REJ for the MTU. Returns false if there is no smaller one.
    pub(super) fn request_smaller(&mut self, id: ChannelId) -> bool {
        let channel = &mut self.table[id];
        let (Some(CmBody::Request(request)), Some(mtu)) =
            (&mut channel.kept, channel.mtu.smaller())
        else {
            return false;
        };
        (channel.mtu, request.mtu_code) = (mtu, mtu.code());
        // The peer may remember the old one, and its REJs may still be on their way.
        let communication_id = &mut channel.local.communication_id;
        *communication_id = communication_id.wrapping_add(NEXT_COMMUNICATION_ID);
        channel.transaction = self.random.u64(..);
        self.resources.counters.mtu_reductions += 1;
        self.send_kept(id);
        true
    }

    pub(super) fn on_request(
        &mut self,
        received: Received<'_>,
        request: &Request,
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        let Received { now, peer, message } = received;
        if let Some(id) = self
            .table
            .with_remote_id(peer, request.guid, message.local_id)
        {
            use CmBody::{Reject, Reply, Wait};
            if let Some(is_owed) = &mut self.table[id].is_owed_answer {
                *is_owed = true;
            }
            let has_answer = matches!(
                self.table[id].kept,
                Some(Wait { .. } | Reply(_) | Reject(_))
            );
            if has_answer && self.may_answer_stray(now) {
                self.send_kept(id);
            }
            return Err(DropReason::UnexpectedMad);
        }
        let remote = End {
            communication_id: message.local_id,
            guid: request.guid,
            qpn: request.qpn,
            starting_psn: request.starting_psn,
        };
        let (service, mtu) = match self.examine(received, request, &remote, routes) {
            Ok(terms) => terms,
            Err(reason) => {
                self.refuse(received, reason, &[]);
                return Ok(());
            }
        };
        if self.table.half_open.len() >= MAX_HALF_OPEN
            && let Some(&oldest) = self.table.half_open.first()
        {
            self.resources.counters.half_open_displaced += 1;
            self.close(now, oldest, CloseReason::NoAnswer);
        }
        let id = self.add_channel(peer, service, mtu, State::Requested(handshake(now)));
        self.table[id].transaction = message.transaction;
        self.table[id].is_owed_answer = Some(true);
        self.table[id].ack_timeout = request.path.ack_timeout.duration();
        self.table.set_remote(id, remote);
        self.table.half_open.insert(id);
        let event = Event::Request {
            channel: id,
            remote: peer,
            service,
            private_data: consumer_data(&request.private_data, IpHeader::BYTES),
        };
        self.tell(id, event);
        Ok(())
    }

    /// The terms of a new request, or why it is refused.
    fn examine(
        &mut self,
        Received { now, peer, .. }: Received<'_>,
        request: &Request,
        remote: &End,
        routes: &dyn Routes,
    ) -> Result<(ServiceId, PathMtu), RejectReason> {
        if self.end_stale(now, peer, remote) {
            return Err(RejectReason::STALE_CONNECTION);
        }
        let service = self.listener(peer, PortSpace::Tcp, request.service);
        let service = service.ok_or(RejectReason::INVALID_SERVICE_ID)?;
        if (request.path.local, request.path.remote) != (peer, self.local) {
            return Err(RejectReason::INVALID_GID);
        }
        IpHeader::parse(&request.private_data).ok_or(RejectReason::UNSUPPORTED)?;
        let route = routes.route(0, SocketAddr::new(peer, UDP_PORT)).ok();
        let route = route.filter(|_| self.table.open_count() < MAX_CHANNELS);
        let room = route.ok_or(RejectReason::NO_RESOURCES)?.mtu as usize;
        let fits = |mtu: &PathMtu| header_bytes(peer) + request_bytes(mtu.bytes()) <= room;
        let mtu = PathMtu::from_code(request.mtu_code).filter(fits);
        Ok((service, mtu.ok_or(RejectReason::INVALID_MTU)?))
    }

    /// A peer that offers a queue pair again has forgotten the channel that had it.
    fn end_stale(&mut self, now: Time, peer: IpAddr, remote: &End) -> bool {
        let stale = self.table.with_remote_qpn(peer, remote);
        if let Some(id) = stale {
            self.resources.counters.stale_channels += 1;
            self.abort(now, id, CloseReason::Disconnected);
        }
        stale.is_some()
    }

    fn unanswered(&mut self, id: ChannelId) -> Option<&mut Retry> {
        match &mut self.table.get_mut(id)?.state {
            State::Requested(retry) => Some(retry),
            _ => None,
        }
    }

    pub fn accept(&mut self, now: Time, id: ChannelId, private_data: &PrivateData) {
        if self.unanswered(id).is_some() {
            let channel = &mut self.table[id];
            channel.state = State::Accepted(handshake(now));
            let reply = Reply {
                guid: channel.local.guid,
                qpn: channel.local.qpn,
                starting_psn: channel.local.starting_psn,
                ack_delay: TimeCode::at_least(ROCE_PEER_ACK_TIMEOUT / 2),
                rnr_retry_count: RETRY_COUNT,
                private_data: padded(private_data),
            };
            self.send_and_keep(id, CmBody::Reply(reply));
            self.table.arm(id);
        }
    }

    pub fn defer(&mut self, id: ChannelId, wait: Duration) {
        if let Some(retry) = self.unanswered(id) {
            retry.extend(wait);
            let timeout = TimeCode::at_least(wait.min(MAX_DEFERRAL));
            let subject = Subject::Request;
            self.send_and_keep(id, CmBody::Wait { subject, timeout });
        }
    }

    pub fn reject(&mut self, now: Time, id: ChannelId, private_data: &PrivateData) {
        if self.table.get(id).is_none_or(Channel::is_over) {
            self.retract(id);
        } else if self.unanswered(id).is_some() {
            let mut rejection = Rejection::new(Subject::Request, RejectReason::CONSUMER, &[]);
            rejection.private_data = padded(private_data);
            self.send_and_keep(id, CmBody::Reject(rejection));
            self.retire(id, State::TimeWait(now + TIME_WAIT));
        }
    }

    /// The first REP for our REQ, which was sent at `asked_at`.
    pub(super) fn on_reply(
        &mut self,
        received: Received<'_>,
        id: ChannelId,
        reply: &Reply,
        asked_at: Time,
    ) {
        let Received { now, peer, message } = received;
        let remote = End {
            communication_id: message.local_id,
            guid: reply.guid,
            qpn: reply.qpn,
            starting_psn: reply.starting_psn,
        };
        let is_known = (self
            .table
            .with_remote_id(peer, remote.guid, message.local_id))
        .is_some();
        if self.end_stale(now, peer, &remote) || is_known {
            let reason = RejectReason::STALE_CONNECTION;
            self.refuse(received, reason, &[]);
            return self.close(now, id, CloseReason::Refused(reason.0));
        }
        self.table.set_remote(id, remote);
        self.send_and_keep(id, CmBody::ReadyToUse);
        if self.table[id].service == ServiceId::LINUX {
            self.tell(
                id,
                Event::Replied(id, consumer_data(&reply.private_data, 0)),
            );
        }
        self.establish(id, remote, now - asked_at);
    }

    /// The peer has shown that it got our REP.
    pub fn confirm(&mut self, now: Time, id: ChannelId) {
        let channel = &self.table[id];
        if let (State::Accepted(retry), Some(remote)) = (&channel.state, channel.remote) {
            self.establish(id, remote, now - retry.started_at);
            self.table.half_open.remove(&id);
        }
    }

    fn establish(&mut self, id: ChannelId, remote: End, handshake: Duration) {
        self.table[id].establish(remote, handshake);
        self.proved.note(self.table[id].peer);
        self.resources.counters.channels_established += 1;
        self.tell(id, Event::Established(id));
    }
}

fn unreachable_peer(remote: IpAddr, flaw: &'static str) -> OpenError {
    let cause = io::Error::new(io::ErrorKind::InvalidInput, flaw);
    OpenError::NoRoute { remote, cause }
}
