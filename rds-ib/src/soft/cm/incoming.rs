//! The connection manager: what it does with each message from a peer.

use std::array;
use std::net::SocketAddr;

use rds_proto::mad::{
    CmBody, CmMessage, Greeting, MAD_BYTES, RejectReason, Rejection, Reply, Request, Subject,
};
use rds_proto::roce::TRANSPORT_VERSION;

use super::usable_mtu;
use crate::limits::MAX_CHANNELS;
use crate::soft::channel::{End, Retry, State};
use crate::soft::counters::DropReason;
use crate::soft::engine::{Completion, Engine};
use crate::{ChannelId, CloseReason, ServiceId, Time};

/// A message, with where and when it came.
pub(super) struct Received<'a> {
    pub now: Time,
    pub from: &'a SocketAddr,
    pub message: &'a CmMessage,
}

impl Engine {
    pub fn on_mad(
        &mut self,
        now: Time,
        from: &SocketAddr,
        mad: &[u8; MAD_BYTES],
    ) -> Result<(), DropReason> {
        let message = &CmMessage::parse(mad).map_err(|_| DropReason::UnsupportedMad)?;
        let received = &Received { now, from, message };
        if message.class_version != CmMessage::CLASS_VERSION {
            match message.body {
                CmBody::Reject(rejection) if rejection.reason == RejectReason::CLASS_VERSION => {}
                CmBody::Request(_) => {
                    self.refuse(
                        received,
                        RejectReason::CLASS_VERSION,
                        &[CmMessage::CLASS_VERSION],
                    );
                    return Err(DropReason::WrongVersion);
                }
                _ => return Err(DropReason::WrongVersion),
            }
        }
        match &message.body {
            CmBody::Request(request) => self.on_request(received, request),
            CmBody::Reply(reply) => self.on_reply(received, reply),
            CmBody::Reject(rejection) => self.on_rejection(received, rejection),
            CmBody::Lookup(request) => self.on_lookup(received, request),
            CmBody::LookupReply(reply) => self.on_lookup_reply(received, reply),
            CmBody::LoadPath(_) | CmBody::PathResponse(_) => Err(DropReason::UnsupportedMad),
            CmBody::Wait { subject, timeout } => {
                let id = self.addressee(received)?;
                match (&mut self.channels[id].state, subject) {
                    (State::Requesting(retry), Subject::Request)
                    | (State::Replied(retry), Subject::Reply) => retry.extend(timeout.duration()),
                    _ => return Err(DropReason::UnexpectedMad),
                }
                Ok(())
            }
            CmBody::ReadyToUse => {
                let id = self.addressee(received)?;
                match self.channels[id].state {
                    State::Replied(_) => self.establish(now, id),
                    _ => return Err(DropReason::UnexpectedMad),
                }
                Ok(())
            }
            CmBody::DisconnectRequest { qpn } => {
                let id = self.addressee(received).inspect_err(|_| {
                    self.answer_stray(received, CmBody::DisconnectReply);
                })?;
                if self.channels[id].local.qpn != *qpn {
                    return Err(DropReason::UnexpectedMad);
                }
                self.on_peer_closed(now, id, CloseReason::Disconnected);
                self.answer(received, CmBody::DisconnectReply);
                Ok(())
            }
            CmBody::DisconnectReply => {
                let id = self.addressee(received)?;
                match self.channels[id].state {
                    State::Disconnecting(_) => self.close(now, id),
                    _ => return Err(DropReason::UnexpectedMad),
                };
                Ok(())
            }
        }
    }

    /// The channel that a message names: by our ID, by the peer's once known, and by address.
    fn addressee(&self, received: &Received<'_>) -> Result<ChannelId, DropReason> {
        let id = self
            .channels
            .by_communication_id(received.message.remote_id);
        let channel = &self.channels[id.ok_or(DropReason::UnknownCommunicationId)?];
        if !channel.is_peer(received.from) {
            return Err(DropReason::WrongSource);
        }
        match channel.remote.communication_id {
            0 => Ok(channel.id),
            known if known == received.message.local_id => Ok(channel.id),
            _ => Err(DropReason::UnknownCommunicationId),
        }
    }

    fn on_request(&mut self, received: &Received<'_>, request: &Request) -> Result<(), DropReason> {
        let &Received { now, from, message } = received;
        if message.local_id == 0 {
            return Err(DropReason::Malformed);
        }
        if let Some(id) = self
            .channels
            .by_request(from.ip(), request.guid, message.local_id)
        {
            // Our MRA, REP or REJ may have been lost.
            self.repeat(id);
            return Err(DropReason::UnexpectedMad);
        }
        let greeting = Greeting::parse(&request.private_data);
        if greeting.version != TRANSPORT_VERSION {
            self.refuse(received, RejectReason::UNSUPPORTED, &[TRANSPORT_VERSION]);
            return Err(DropReason::WrongVersion);
        }
        let remote = End {
            communication_id: message.local_id,
            guid: request.guid,
            qpn: request.qpn,
            starting_psn: request.starting_psn,
            mtu: usable_mtu(greeting.mtu.into()),
        };
        let service = ServiceId(request.service);
        if self.end_stale(received, &remote) {
            self.refuse(received, RejectReason::STALE_CONNECTION, &[]);
        } else if !self.services.contains(&service) {
            self.refuse(received, RejectReason::INVALID_SERVICE_ID, &[]);
        } else if self.channels.open_count() >= MAX_CHANNELS {
            self.refuse(received, RejectReason::NO_RESOURCES, &[]);
        } else {
            if let Some(oldest) = self.channels.half_open_to_displace() {
                self.resources.counters.half_open_displaced += 1;
                self.on_peer_closed(now, oldest, CloseReason::NoAnswer);
            }
            let state = State::Requested(Retry::new(now));
            let id = self
                .channels
                .insert(*from, self.guid, state, &mut self.random);
            self.channels[id].transaction = message.transaction;
            self.channels.set_remote(id, remote);
            self.channels.arm(now, id);
            let private_data = array::from_fn(|i| request.private_data[Greeting::BYTES + i]);
            self.complete(id, Completion::Request(service, private_data));
        }
        Ok(())
    }

    /// A peer that offers a queue pair which we think is in use has lost that channel. Ends it.
    fn end_stale(&mut self, received: &Received<'_>, remote: &End) -> bool {
        let old = self.channels.by_peer_qpn(received.from.ip(), remote.qpn);
        let stale = old.filter(|&old| self.channels[old].remote.guid == remote.guid);
        if let Some(stale) = stale {
            self.fail(received.now, stale, CloseReason::Disconnected);
        }
        stale.is_some()
    }

    fn on_reply(&mut self, received: &Received<'_>, reply: &Reply) -> Result<(), DropReason> {
        let &Received { now, message, .. } = received;
        let id = self.addressee(received).inspect_err(|_| {
            self.refuse(received, RejectReason::INVALID_COMMUNICATION_ID, &[]);
        })?;
        let channel = &self.channels[id];
        match channel.state {
            State::Requesting(_) if message.local_id == 0 => return Err(DropReason::Malformed),
            State::Requesting(_) => {}
            State::Established(_) if !channel.passive => {
                self.answer(received, CmBody::ReadyToUse);
                return Err(DropReason::UnexpectedMad);
            }
            State::TimeWait => {
                self.refuse(received, RejectReason::INVALID_COMMUNICATION_ID, &[]);
                return Err(DropReason::UnexpectedMad);
            }
            _ => return Err(DropReason::UnexpectedMad),
        }
        let Greeting { version, mtu } = Greeting::parse(&reply.private_data);
        if version != TRANSPORT_VERSION {
            self.refuse(received, RejectReason::UNSUPPORTED, &[TRANSPORT_VERSION]);
            let (ours, theirs) = (TRANSPORT_VERSION, version);
            self.on_peer_closed(now, id, CloseReason::VersionMismatch { ours, theirs });
            return Err(DropReason::WrongVersion);
        }
        let remote = End {
            communication_id: message.local_id,
            guid: reply.guid,
            qpn: reply.qpn,
            starting_psn: reply.starting_psn,
            mtu: usable_mtu(mtu.into()),
        };
        if self.end_stale(received, &remote) {
            self.refuse(received, RejectReason::STALE_CONNECTION, &[]);
            self.on_peer_closed(
                now,
                id,
                CloseReason::Refused(RejectReason::STALE_CONNECTION.0),
            );
        } else {
            self.channels.set_remote(id, remote);
            self.answer(received, CmBody::ReadyToUse);
            self.establish(now, id);
        }
        Ok(())
    }

    fn on_rejection(
        &mut self,
        received: &Received<'_>,
        rejection: &Rejection,
    ) -> Result<(), DropReason> {
        let &Received { now, from, message } = received;
        let information = rejection.information();
        let id = match information.first_chunk() {
            // A requester that gives up may never have learned our ID.
            Some(&guid) if message.remote_id == 0 && rejection.reason == RejectReason::TIMEOUT => {
                self.channels
                    .by_request(from.ip(), u64::from_be_bytes(guid), message.local_id)
                    .ok_or(DropReason::UnknownCommunicationId)?
            }
            _ => self.addressee(received)?,
        };
        let reason = match (&self.channels[id].state, rejection.reason, information) {
            (State::TimeWait, ..) => return Err(DropReason::UnexpectedMad),
            (State::Established(_), ..) => CloseReason::Disconnected,
            (_, RejectReason::CONSUMER, _) => {
                CloseReason::Rejected(array::from_fn(|i| rejection.private_data[i]))
            }
            (_, RejectReason::CLASS_VERSION, &[theirs, ..]) => CloseReason::VersionMismatch {
                ours: CmMessage::CLASS_VERSION,
                theirs,
            },
            (_, RejectReason::UNSUPPORTED, &[theirs, ..]) => CloseReason::VersionMismatch {
                ours: TRANSPORT_VERSION,
                theirs,
            },
            (_, RejectReason(other), _) => CloseReason::Refused(other),
        };
        self.on_peer_closed(now, id, reason);
        Ok(())
    }

    /// Rejects a REQ or a REP, and keeps no state.
    fn refuse(&mut self, received: &Received<'_>, reason: RejectReason, information: &[u8]) {
        let subject = match received.message.body {
            CmBody::Reply(_) => Subject::Reply,
            _ => Subject::Request,
        };
        self.answer_stray(
            received,
            CmBody::Reject(Rejection::new(subject, reason, information)),
        );
    }

    fn answer_stray(&mut self, received: &Received<'_>, body: CmBody) {
        if self.may_answer_stray(received.now) {
            self.answer(received, body);
        }
    }

    /// Replies to where the message came from, with its own transaction and IDs.
    fn answer(&mut self, received: &Received<'_>, body: CmBody) {
        let answer = CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: received.message.transaction,
            local_id: received.message.remote_id,
            remote_id: received.message.local_id,
            body,
        };
        self.send_mad(received.from, &answer);
    }
}
