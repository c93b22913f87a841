//! The connection manager: what it does with each message from a peer.

use std::array;
use std::net::IpAddr;

use rds_proto::mad::{CmBody, CmMessage, MAD_BYTES, PortList, RejectReason, Rejection, Subject};
use rds_proto::roce::{Letter, TRANSPORT_VERSION};

use super::notices::fault_of;
use crate::soft::channel::State;
use crate::soft::counters::DropReason;
use crate::soft::engine::Engine;
use crate::soft::paths::{Way, usable_ports};
use crate::soft::secrets::Addressing;
use crate::{ChannelId, CloseReason, Routes, Time};

/// An envelope that was genuine: its addressing, its letter and its salt.
pub type Opened<'a> = (Addressing, &'a Letter, [u8; 16]);

/// A message, with where and when it came.
pub(super) struct Received<'a> {
    pub now: Time,
    pub way: Way,
    pub routes: &'a dyn Routes,
    pub message: &'a CmMessage,
    /// With a key, every message has this.
    pub sealed: Option<Opened<'a>>,
}

impl Received<'_> {
    /// Who sent it, if a key vouches for that.
    pub fn sender(&self) -> Option<IpAddr> {
        self.sealed.map(|(addressing, ..)| addressing.from)
    }

    pub fn answers_addressing(&self) -> Option<Addressing> {
        self.sealed.map(|(addressing, ..)| addressing.reversed())
    }
}

impl Engine {
    pub fn on_mad(
        &mut self,
        now: Time,
        way: Way,
        mad: &[u8; MAD_BYTES],
        sealed: Option<Opened<'_>>,
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        let message = &CmMessage::parse(mad).map_err(|_| DropReason::UnsupportedMad)?;
        let received = &Received {
            now,
            way,
            routes,
            message,
            sealed,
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
            CmBody::Challenge { cookie } => self.on_challenge(received, *cookie),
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
                let id = self.addressee(received).inspect_err(|reason| {
                    if reason.finds_no_channel() {
                        self.answer_stray(received, CmBody::DisconnectReply);
                    }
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
    pub(super) fn addressee(&mut self, received: &Received<'_>) -> Result<ChannelId, DropReason> {
        let id = self
            .channels
            .by_communication_id(received.message.remote_id);
        let channel = &mut self.channels[id.ok_or(DropReason::UnknownCommunicationId)?];
        // A peer that gives up a failed path may hang up from a port that it never got to tell of.
        let hangs_up = matches!(received.message.body, CmBody::DisconnectRequest { .. })
            && channel.remote.communication_id != 0;
        if !channel.is_peer(&received.way.remote) && !hangs_up {
            return Err(DropReason::WrongSource);
        }
        if ![0, received.message.local_id].contains(&channel.remote.communication_id) {
            return Err(DropReason::UnknownCommunicationId);
        }
        if let Some((secrets, (addressing, letter, _))) =
            channel.secrets.as_mut().zip(received.sealed)
        {
            if addressing.from != channel.node {
                return Err(DropReason::WrongSource);
            }
            // Both of these establish a channel that has replied.
            let must_confirm = matches!(channel.state, State::Established(_))
                || matches!(
                    received.message.body,
                    CmBody::ReadyToUse | CmBody::LoadPath(_)
                );
            secrets.check(letter, must_confirm)?;
        }
        Ok(channel.id)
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
                let claimed = ports.first().copied().unwrap_or(way.remote.ip());
                let node = received.sender().unwrap_or(claimed);
                self.channels
                    .by_request(node, u64::from_be_bytes(guid), message.local_id)
                    .filter(|&id| self.channels[id].is_peer(&way.remote))
                    .filter(|&id| {
                        received.sealed.is_none()
                            || !matches!(self.channels[id].state, State::Established(_))
                    })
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
            (_, other, _) => {
                fault_of(other).map_or(CloseReason::Refused(other.0), CloseReason::Key)
            }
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
        self.send_mad(received.way, received.answers_addressing(), &answer);
    }
}
