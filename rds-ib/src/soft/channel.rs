//! One channel: its two ends, and how far its handshake has come.

use std::net::SocketAddr;
use std::time::Duration;

use rds_proto::mad::{CmBody, CmMessage};
use rds_proto::roce::{CrcKey, Psn, Qpn};

use super::rc::QueuePair;
use crate::limits::{CM_PATIENCE, FIRST_CM_RETRY, MAX_DEFERRAL, MAX_RETRY_INTERVAL};
use crate::{ChannelId, Time};

/// What one side announces in its REQ or REP.
#[derive(Clone, Copy, Debug, Default)]
pub struct End {
    /// 0 while not known.
    pub communication_id: u32,
    pub guid: u64,
    pub qpn: Qpn,
    /// The first PSN that this side expects.
    pub starting_psn: Psn,
    pub mtu: usize,
}

#[derive(Debug)]
pub enum State {
    /// Our REQ awaits a REP.
    Requesting(Retry),
    /// The peer's REQ awaits the consumer.
    Requested(Retry),
    /// Our REP awaits an RTU, or data.
    Replied(Retry),
    Established(Box<QueuePair>),
    /// Our DREQ awaits a DREP.
    Disconnecting(Retry),
    TimeWait,
}

/// The schedule of a message that is repeated until it is answered.
///
/// Patience is spent by the interval and not by the clock, so a paused process loses none.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub started_at: Time,
    pub due_at: Time,
    interval: Duration,
    waited: Duration,
    patience: Duration,
}

impl Retry {
    pub fn new(now: Time) -> Self {
        Self::with_patience(now, CM_PATIENCE)
    }

    pub fn with_patience(now: Time, patience: Duration) -> Self {
        Self {
            started_at: now,
            due_at: now + FIRST_CM_RETRY,
            interval: FIRST_CM_RETRY,
            waited: Duration::ZERO,
            patience,
        }
    }

    /// Moves on to the next try. Returns false if there is none.
    pub fn advance(&mut self, now: Time) -> bool {
        self.waited += self.interval;
        self.interval = (self.interval * 2).min(MAX_RETRY_INTERVAL);
        self.due_at = now + self.interval;
        self.waited < self.patience
    }

    /// Waits for `wait` from now, and then as long as usual.
    pub fn extend(&mut self, wait: Duration) {
        self.patience = self.waited.saturating_add(wait).min(MAX_DEFERRAL) + CM_PATIENCE;
    }
}

#[derive(Debug)]
pub struct Channel {
    pub id: ChannelId,
    pub peer: SocketAddr,
    pub local: End,
    pub remote: End,
    /// Whether the peer asked for the channel.
    pub passive: bool,
    pub transaction: u64,
    pub state: State,
    /// The last CM message sent, for as long as it may have to be repeated.
    pub last_message: Option<Box<CmMessage>>,
    pub receive_key: CrcKey,
    /// The consumer ended the channel, and hears no more of it.
    pub abandoned: bool,
    /// Its entry among the timers, which may be earlier than it needs.
    pub timer: Option<Time>,
    /// Whether it is on the list of those that the next flush visits.
    pub touched: bool,
}

impl Channel {
    /// Compares what routes a packet: not an IPv6 flow label or scope.
    #[inline]
    pub fn is_peer(&self, address: &SocketAddr) -> bool {
        self.peer.ip() == address.ip() && self.peer.port() == address.port()
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Disconnecting(_) | State::TimeWait)
    }

    #[inline]
    pub fn queue_pair(&mut self) -> Option<&mut QueuePair> {
        match &mut self.state {
            State::Established(queue_pair) => Some(queue_pair),
            _ => None,
        }
    }

    pub fn retry(&mut self) -> Option<&mut Retry> {
        match &mut self.state {
            State::Requesting(retry)
            | State::Requested(retry)
            | State::Replied(retry)
            | State::Disconnecting(retry) => Some(retry),
            State::Established(_) | State::TimeWait => None,
        }
    }

    pub fn deadline(&mut self, now: Time) -> Option<Time> {
        match &self.state {
            State::Established(queue_pair) => queue_pair.deadline(now),
            _ => self.retry().map(|retry| retry.due_at),
        }
    }

    pub fn message(&self, body: CmBody) -> CmMessage {
        CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: self.transaction,
            local_id: self.local.communication_id,
            remote_id: self.remote.communication_id,
            body,
        }
    }
}
