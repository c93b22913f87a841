//! The connection manager, as Linux's RDMA CM speaks it. This file sends its messages and ends channels.

mod incoming;
mod lookup;
mod opening;
mod proved;

use std::mem;
use std::net::{IpAddr, SocketAddr};

use rds_proto::mad::{CmBody, CmMessage, IpHeader, PortSpace, RejectReason, Rejection, Subject};
use rds_proto::roce::mad_packet;

pub use self::lookup::Lookups;
pub use self::proved::Proved;
use super::channel::State;
use super::counters::DropReason;
use super::engine::Engine;
use crate::common::retry::Retry;
use crate::limits::{MAX_TIME_WAIT, ROCE_REMINDER_INTERVAL, TIME_WAIT};
use crate::{Carrier, ChannelId, CloseReason, Event, ServiceId, Time};

/// A CM message that has just arrived.
#[derive(Clone, Copy, Debug)]
struct Received<'a> {
    now: Time,
    peer: IpAddr,
    message: &'a CmMessage,
}

/// The consumer's bytes at an offset of a message's private data.
fn consumer_data<const N: usize>(private_data: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|place| private_data[offset + place])
}

/// Private data that starts with the consumer's bytes.
fn padded<const N: usize>(consumer: &[u8]) -> [u8; N] {
    let mut private_data = [0; N];
    private_data[..consumer.len()].copy_from_slice(consumer);
    private_data
}

impl Engine {
    fn ip_header(&mut self, destination: IpAddr) -> IpHeader {
        IpHeader {
            // No port is bound, and nothing answers to it.
            source: SocketAddr::new(self.local, self.random.u16(0xc000..)),
            destination,
        }
    }

    /// The service that listens for `peer` under this ID of the wire's.
    fn listener(&mut self, peer: IpAddr, space: PortSpace, wanted: u64) -> Option<ServiceId> {
        let mut at_port = (self.services.iter().copied())
            .filter(|service| space.service(service.rdma_port(peer)) == wanted)
            .peekable();
        let is_known = at_port.peek().is_some();
        let admitted = at_port.find(|&service| self.rules.admits(peer, Carrier::Roce, service));
        if is_known && admitted.is_none() {
            (self.resources.counters).count_drop(DropReason::OtherTransport);
        }
        admitted
    }

    fn send_mad(&mut self, to: IpAddr, message: &CmMessage) {
        self.resources.counters.rejects_sent +=
            u64::from(matches!(message.body, CmBody::Reject(_)));
        (self.resources.outbox).push(to, &mad_packet(&message.to_bytes()));
    }

    fn send_and_keep(&mut self, id: ChannelId, body: CmBody) {
        self.table[id].kept = Some(body);
        self.send_kept(id);
    }

    fn send_kept(&mut self, id: ChannelId) {
        let channel = &mut self.table[id];
        let Some(body) = channel.kept else { return };
        if !self.proved.contains(channel.peer)
            && let Some(is_owed) = &mut channel.is_owed_answer
            && !mem::take(is_owed)
        {
            self.resources.counters.answers_withheld += 1;
            return;
        }
        let (peer, message) = (channel.peer, channel.message(body));
        self.send_mad(peer, &message);
    }

    fn may_answer_stray(&mut self, now: Time) -> bool {
        let allowed = self.strays.take(now);
        self.resources.counters.stray_answers_suppressed += u64::from(!allowed);
        allowed
    }

    /// Answers a message without keeping anything of it.
    fn answer_stray(&mut self, received: Received<'_>, body: CmBody) {
        if self.may_answer_stray(received.now) {
            let answer = CmMessage {
                class_version: CmMessage::CLASS_VERSION,
                transaction: received.message.transaction,
                local_id: received.message.remote_id,
                remote_id: received.message.local_id,
                body,
            };
            self.send_mad(received.peer, &answer);
        }
    }

    fn refuse(&mut self, received: Received<'_>, reason: RejectReason, information: &[u8]) {
        let subject = match received.message.body {
            CmBody::Request(_) => Subject::Request,
            CmBody::Reply(_) => Subject::Reply,
            _ => Subject::Other,
        };
        let rejection = Rejection::new(subject, reason, information);
        self.answer_stray(received, CmBody::Reject(rejection));
    }

    /// Repeats the last word of the handshake on a channel that is stuck. Linux posts no receive
    /// buffer until it has our RTU, and a daemon that has restarted answers with a REJ.
    pub fn remind(&mut self, now: Time, id: ChannelId) {
        if self.table[id].remind_at <= now {
            self.table[id].remind_at = now + ROCE_REMINDER_INTERVAL;
            self.resources.counters.cm_retries += 1;
            self.send_kept(id);
        }
    }

    /// Ends a channel that is not yet over, and tells the peer.
    pub fn disconnect(&mut self, now: Time, id: ChannelId) {
        let Some(channel) = self.table.get_mut(id).filter(|it| !it.is_over()) else {
            return;
        };
        if let (State::Established(queue_pair), Some(remote)) = (&mut channel.state, channel.remote)
        {
            queue_pair.transmit(now, &mut self.resources);
            channel.transaction = self.random.u64(..);
            self.send_and_keep(id, CmBody::DisconnectRequest { qpn: remote.qpn });
            self.retire(id, State::Disconnecting(Retry::new(now)));
        } else {
            // The GUID names the channel to a peer that never learned our ID.
            let guid = self.guid.to_be_bytes();
            let rejection = Rejection::new(Subject::Other, RejectReason::TIMEOUT, &guid);
            self.send_and_keep(id, CmBody::Reject(rejection));
            self.retire(id, State::TimeWait(now + TIME_WAIT));
        }
    }

    /// The same, and tells the consumer.
    pub fn abort(&mut self, now: Time, id: ChannelId, reason: CloseReason) {
        if self.table.get(id).is_some_and(|channel| !channel.is_over()) {
            self.tell(id, Event::Closed(id, reason));
            self.disconnect(now, id);
        }
    }

    /// Ends a channel with no word to the peer.
    fn close(&mut self, now: Time, id: ChannelId, reason: CloseReason) {
        if !self.table[id].is_over() {
            self.tell(id, Event::Closed(id, reason));
        }
        self.table[id].kept = None;
        self.retire(id, State::TimeWait(now + TIME_WAIT));
    }

    /// Puts a channel into a state in which it is over. It may be forgotten at once.
    fn retire(&mut self, id: ChannelId, state: State) {
        if let State::Established(mut queue_pair) = mem::replace(&mut self.table[id].state, state) {
            queue_pair.release(&mut self.resources);
        }
        self.table.mark_over(id);
        self.table.arm(id);
        if self.table.over.len() > MAX_TIME_WAIT
            && let Some(&oldest) = self.table.over.first()
        {
            self.table.remove(oldest);
        }
    }

    /// The deadline of a channel that is not established has come.
    pub fn on_cm_timer(&mut self, now: Time, id: ChannelId) {
        let state = &mut self.table[id].state;
        let is_requested = matches!(state, State::Requested(_));
        let (State::Requesting(retry)
        | State::Requested(retry)
        | State::Accepted(retry)
        | State::Disconnecting(retry)) = state
        else {
            return self.table.remove(id);
        };
        match (retry.advance(now), is_requested) {
            (true, true) => {}
            (true, false) => {
                self.resources.counters.cm_retries += 1;
                self.send_kept(id);
            }
            (false, false) if !self.table[id].is_over() => {
                self.abort(now, id, CloseReason::NoAnswer);
            }
            (false, _) => self.close(now, id, CloseReason::NoAnswer),
        }
    }
}
