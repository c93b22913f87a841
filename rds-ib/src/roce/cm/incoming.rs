//! Finds the channel that a CM message is for, and does what its state calls for.

use std::net::IpAddr;

use rds_proto::mad::{CmBody, CmMessage, MAD_BYTES, RejectReason, Rejection, Subject};

use super::{Received, consumer_data};
use crate::link::Routes;
use crate::roce::channel::State;
use crate::roce::counters::DropReason;
use crate::roce::engine::Engine;
use crate::{ChannelId, CloseReason, Time};

impl Engine {
    pub fn on_mad(
        &mut self,
        now: Time,
        peer: IpAddr,
        mad: &[u8; MAD_BYTES],
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        let message = &CmMessage::parse(mad).map_err(|_| DropReason::UnsupportedMad)?;
        let received = Received { now, peer, message };
        if message.class_version != CmMessage::CLASS_VERSION {
            if let CmBody::Request(_) = message.body {
                self.refuse(
                    received,
                    RejectReason::CLASS_VERSION,
                    &[CmMessage::CLASS_VERSION],
                );
            }
            return Err(DropReason::WrongVersion);
        }
        match &message.body {
            CmBody::Request(request) => self.on_request(received, request, routes),
            CmBody::Lookup(request) => self.on_lookup(received, request),
            CmBody::LookupReply(reply) => self.on_lookup_reply(received, reply),
            CmBody::LoadPath(_) | CmBody::PathResponse(_) => Err(DropReason::UnsupportedMad),
            body => {
                if let Some(id) = self.subject_of(received) {
                    return self.on_channel_message(received, id);
                }
                match body {
                    CmBody::DisconnectRequest { .. } => {
                        self.answer_stray(received, CmBody::DisconnectReply);
                    }
                    CmBody::Reply(_) | CmBody::ReadyToUse => {
                        self.refuse(received, RejectReason::INVALID_COMMUNICATION_ID, &[]);
                    }
                    _ => {}
                }
                Err(DropReason::UnknownCommunicationId)
            }
        }
    }

    fn subject_of(&self, Received { peer, message, .. }: Received<'_>) -> Option<ChannelId> {
        let by_ids = (self.table.with_local_id(peer, message.remote_id))
            .filter(|it| (it.remote).is_none_or(|end| end.communication_id == message.local_id));
        by_ids
            .map(|channel| channel.id)
            .or_else(|| match &message.body {
                // A caller that gives up may not have learned our ID.
                CmBody::Reject(rejection) if rejection.reason == RejectReason::TIMEOUT => {
                    let guid = u64::from_be_bytes(*rejection.information().first_chunk()?);
                    self.table.with_remote_id(peer, guid, message.local_id)
                }
                _ => None,
            })
    }

    fn on_channel_message(
        &mut self,
        received: Received<'_>,
        id: ChannelId,
    ) -> Result<(), DropReason> {
        let now = received.now;
        let channel = &mut self.table[id];
        match (&received.message.body, &mut channel.state) {
            (CmBody::Reply(reply), State::Requesting(retry)) => {
                let asked_at = retry.started_at;
                self.on_reply(received, id, reply, asked_at);
            }
            (CmBody::Reply(_), State::Established(_))
                if channel.kept == Some(CmBody::ReadyToUse) =>
            {
                self.send_kept(id);
            }
            (CmBody::Reply(_) | CmBody::ReadyToUse, State::TimeWait(_)) => {
                self.refuse(received, RejectReason::INVALID_COMMUNICATION_ID, &[]);
            }
            (CmBody::ReadyToUse, State::Accepted(_)) => self.confirm(now, id),
            (
                CmBody::Wait {
                    subject: Subject::Request,
                    timeout,
                },
                State::Requesting(retry),
            )
            | (
                CmBody::Wait {
                    subject: Subject::Reply,
                    timeout,
                },
                State::Accepted(retry),
            ) => {
                retry.extend(timeout.duration());
            }
            (CmBody::Reject(rejection), State::Requesting(_)) => {
                self.on_refusal(now, id, rejection)
            }
            (CmBody::DisconnectRequest { qpn }, _) if *qpn == channel.local.qpn => {
                self.answer_stray(received, CmBody::DisconnectReply);
                self.close(now, id, CloseReason::Disconnected);
            }
            (CmBody::Reject(_), State::TimeWait(_)) => return Err(DropReason::UnexpectedMad),
            (CmBody::Reject(_), _) | (CmBody::DisconnectReply, State::Disconnecting(_)) => {
                self.close(now, id, CloseReason::Disconnected);
            }
            _ => return Err(DropReason::UnexpectedMad),
        }
        Ok(())
    }

    fn on_refusal(&mut self, now: Time, id: ChannelId, rejection: &Rejection) {
        let reason = match rejection.reason {
            RejectReason::INVALID_MTU if self.request_smaller(id) => return,
            RejectReason::CONSUMER => {
                CloseReason::Rejected(consumer_data(&rejection.private_data, 0))
            }
            RejectReason(other) => CloseReason::Refused(other),
        };
        self.close(now, id, reason);
    }
}
