//! One channel: what the two connection managers agreed on, and how far they have come.

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::mad::{CmBody, CmMessage};
use rds_proto::roce::{PathMtu, Psn, Qpn};

use super::rc::{Destination, QueuePair};
use crate::common::retry::Retry;
use crate::{ChannelId, ServiceId, Time};

/// What one side says of itself in its REQ or REP.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub communication_id: u32,
    pub guid: u64,
    pub qpn: Qpn,
    /// The first that it expects to receive.
    pub starting_psn: Psn,
}

#[derive(Debug)]
pub enum State {
    /// Our REQ is out.
    Requesting(Retry),
    /// The consumer has yet to answer a REQ.
    Requested(Retry),
    /// Our REP is out.
    Accepted(Retry),
    Established(Box<QueuePair>),
    /// Our DREQ is out.
    Disconnecting(Retry),
    /// Remembered until then, so that a late REQ does not look new.
    TimeWait(Time),
}

#[derive(Debug)]
pub struct Channel {
    pub id: ChannelId,
    pub peer: IpAddr,
    pub service: ServiceId,
    pub mtu: PathMtu,
    /// The peer's, as far as the REQ tells.
    pub ack_timeout: Duration,
    pub local: End,
    pub remote: Option<End>,
    pub state: State,
    pub transaction: u64,
    /// Our last CM message, which is repeated for as long as the peer may lack it.
    pub kept: Option<CmBody>,
    /// Until a peer's call is established: whether its latest REQ has yet to be answered.
    pub is_owed_answer: Option<bool>,
    /// When an established channel may next repeat it unasked.
    pub remind_at: Time,
    /// Its place among the table's timers, which may be earlier than it needs.
    pub timer: Option<Time>,
    /// It is in the table's list for the next flush.
    pub is_listed: bool,
}

impl Channel {
    pub fn queue_pair(&mut self) -> Option<&mut QueuePair> {
        match &mut self.state {
            State::Established(queue_pair) => Some(queue_pair),
            _ => None,
        }
    }

    pub fn establish(&mut self, remote: End, handshake: Duration) {
        let to = Destination {
            channel: self.id,
            peer: self.peer,
            qpn: remote.qpn,
            mtu: self.mtu,
            ack_timeout: self.ack_timeout,
        };
        let queue_pair =
            QueuePair::new(to, remote.starting_psn, self.local.starting_psn, handshake);
        self.state = State::Established(Box::new(queue_pair));
        self.is_owed_answer = None;
    }

    /// Whether the consumer has had its last event.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Disconnecting(_) | State::TimeWait(_))
    }

    pub fn message(&self, body: CmBody) -> CmMessage {
        CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: self.transaction,
            local_id: self.local.communication_id,
            remote_id: self.remote.map_or(0, |remote| remote.communication_id),
            body,
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        match &self.state {
            State::Requesting(retry)
            | State::Requested(retry)
            | State::Accepted(retry)
            | State::Disconnecting(retry) => Some(retry.due_at),
            State::Established(queue_pair) => queue_pair.next_deadline(),
            State::TimeWait(until) => Some(*until),
        }
    }
}
