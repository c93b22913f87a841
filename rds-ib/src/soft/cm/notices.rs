//! Telling both operators why keys keep two hosts apart.
//!
//! The two share no key, so a notice is a plain REJ that anyone could forge. A caller with a key
//! goes on trying, and only remembers it.

use rds_proto::mad::{CmBody, CmMessage, RejectReason, Rejection, Subject};
use rds_proto::roce::mad_packet;

use crate::limits::REFUSAL_LOG_INTERVAL;
use crate::soft::engine::Engine;
use crate::soft::paths::Way;
use crate::{KeyFault, KeyId, LogLimit, Time};

const NOTICES: [(KeyFault, RejectReason); 4] = [
    (KeyFault::Required, RejectReason::KEY_REQUIRED),
    (KeyFault::Unknown, RejectReason::KEY_UNKNOWN),
    (KeyFault::Absent, RejectReason::KEY_ABSENT),
    (KeyFault::OtherHost, RejectReason::OTHER_HOST),
];

/// One for each kind, so that no kind hides another.
pub type NoticeLimits = [LogLimit; NOTICES.len()];

pub const NOTICE_LIMITS: NoticeLimits = [LogLimit::new(1, REFUSAL_LOG_INTERVAL); NOTICES.len()];

pub(super) fn fault_of(reason: RejectReason) -> Option<KeyFault> {
    let notice = NOTICES.iter().find(|(_, known)| *known == reason);
    notice.map(|&(fault, _)| fault)
}

impl Engine {
    /// Answers the REQ with the communication ID `reference`, if not 0. `fault` is as its caller sees it.
    pub fn turn_away(
        &mut self,
        now: Time,
        way: Way,
        reference: u32,
        fault: KeyFault,
        their_key: Option<KeyId>,
    ) {
        let kind = NOTICES.iter().position(|(known, _)| *known == fault);
        let Some(kind) = kind.filter(|_| reference != 0) else {
            return;
        };
        if self.notice_limits[kind].admits(now, "refusals like the next") {
            let peer = way.remote.ip();
            match (fault, their_key.zip(self.keys.as_ref())) {
                (KeyFault::Unknown, Some((theirs, ours))) => {
                    tracing::warn!(%peer, "refused a peer with the wrong key: it has {theirs}, and this host {ours}")
                }
                (KeyFault::Required, _) => {
                    tracing::warn!(%peer, "refused a peer that has no cluster key")
                }
                (KeyFault::Absent, _) => {
                    tracing::warn!(%peer, "refused a peer that requires a cluster key: this host has none, so give it --key-file")
                }
                _ => {
                    tracing::warn!(%peer, "refused a call that is for another address than this host's")
                }
            }
        }
        if self.may_answer_stray(now) {
            let notice = CmMessage {
                class_version: CmMessage::CLASS_VERSION,
                transaction: 0,
                local_id: 0,
                remote_id: reference,
                body: CmBody::Reject(Rejection::new(Subject::Request, NOTICES[kind].1, &[])),
            };
            self.resources.counters.rejects_sent += 1;
            (self.resources).push_readable(way, &mad_packet(&notice.to_bytes()));
        }
    }

    pub fn take_hint(&mut self, way: Way, communication_id: u32, reason: RejectReason) {
        if let Some(id) = self.channels.by_communication_id(communication_id)
            && way.remote.ip() == self.channels[id].node
            && let Some(secrets) = &mut self.channels[id].secrets
            && secrets.key.is_none()
        {
            secrets.hint = fault_of(reason).or(secrets.hint);
        }
    }
}
