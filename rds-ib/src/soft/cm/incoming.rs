//! The connection manager: what it does with each message from a peer.

use std::array;

use rds_proto::mad::{CmBody, CmMessage, MAD_BYTES, PortList, RejectReason, Rejection, Subject};
use rds_proto::roce::TRANSPORT_VERSION;

use crate::soft::channel::State;
use crate::soft::counters::DropReason;
use crate::soft::engine::Engine;
use crate::soft::paths::{Way, usable_ports};
use crate::{ChannelId, CloseReason, Routes, Time};

/// A message, with where and when it came.
pub(super) struct Received<'a> {
    pub now: Time,
    pub way: Way,
    pub routes: &'a dyn Routes,
    pub message: &'a CmMessage,
}

impl Engine {
    pub fn on_mad(
        &mut self,
        now: Time,
        way: Way,
        mad: &[u8; MAD_BYTES],
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        let message = &CmMessage::parse(mad).map_err(|_| DropReason::UnsupportedMad)?;
        let received = &Received {
            now,
            way,
            routes,
            message,
        };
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
            CmBody::LoadPath(load) => self.on_load_path(received, load),
            CmBody::PathResponse(response) => self.on_path_response(received, response),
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
                self.confirm(now, id, way)
                    .then_some(())
                    .ok_or(DropReason::UnexpectedMad)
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
    pub(super) fn addressee(&self, received: &Received<'_>) -> Result<ChannelId, DropReason> {
        let id = self
            .channels
            .by_communication_id(received.message.remote_id);
        let channel = &self.channels[id.ok_or(DropReason::UnknownCommunicationId)?];
        // A peer that gives up a failed path may hang up from a port that it never got to tell of.
        let hangs_up = matches!(received.message.body, CmBody::DisconnectRequest { .. })
            && channel.remote.communication_id != 0;
        if !channel.is_peer(&received.way.remote) && !hangs_up {
            return Err(DropReason::WrongSource);
        }
        match channel.remote.communication_id {
            0 => Ok(channel.id),
            known if known == received.message.local_id => Ok(channel.id),
            _ => Err(DropReason::UnknownCommunicationId),
        }
    }

    fn on_rejection(
        &mut self,
        received: &Received<'_>,
        rejection: &Rejection,
    ) -> Result<(), DropReason> {
        let &Received {
            now, way, message, ..
        } = received;
        let ports = PortList::parse(&rejection.private_data);
        let information = rejection.information();
        let id = match information.first_chunk() {
            // A requester that gives up may never have learned our ID.
            Some(&guid) if message.remote_id == 0 && rejection.reason == RejectReason::TIMEOUT => {
                let node = ports.first().copied().unwrap_or(way.remote.ip());
                self.channels
                    .by_request(node, u64::from_be_bytes(guid), message.local_id)
                    .filter(|&id| self.channels[id].is_peer(&way.remote))
                    .ok_or(DropReason::UnknownCommunicationId)?
            }
            _ => self.addressee(received)?,
        };
        let reason = match (&self.channels[id].state, rejection.reason, information) {
            (State::TimeWait, ..) => return Err(DropReason::UnexpectedMad),
            (State::Established(_), ..) => CloseReason::Disconnected,
            (State::Requesting(_), RejectReason::INVALID_GID, _) => {
                let dialled = self.channels[id].node;
                match ports.first() {
                    Some(&node)
                        if ports.contains(&dialled)
                            && usable_ports(dialled, &[node]).len() == 2 =>
                    {
                        self.paths.learn(node, &ports);
                        CloseReason::OtherAddress(node)
                    }
                    // An alternate address has gone to another node. The other ways may still work.
                    _ if way.remote.ip() != dialled => return Err(DropReason::WrongNode),
                    _ => CloseReason::Refused(RejectReason::INVALID_GID.0),
                }
            }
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
    pub(super) fn refuse(
        &mut self,
        received: &Received<'_>,
        reason: RejectReason,
        information: &[u8],
    ) {
        let subject = match received.message.body {
            CmBody::Reply(_) => Subject::Reply,
            _ => Subject::Request,
        };
        self.answer_stray(
            received,
            CmBody::Reject(Rejection::new(subject, reason, information)),
        );
    }

    pub(super) fn answer_stray(&mut self, received: &Received<'_>, body: CmBody) {
        if self.may_answer_stray(received.now) {
            self.answer(received, body);
        }
    }

    /// Replies to where the message came from, with its own transaction and IDs.
    pub(super) fn answer(&mut self, received: &Received<'_>, body: CmBody) {
        let answer = CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: received.message.transaction,
            local_id: received.message.remote_id,
            remote_id: received.message.local_id,
            body,
        };
        self.send_mad(received.way, &answer);
    }
}
