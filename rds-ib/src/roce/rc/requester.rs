//! The sending half: messages cut into packets, a window, and go-back-N.

use std::collections::VecDeque;
use std::time::Duration;

use rds_proto::roce::{Bth, Position, Psn, Syndrome};

use super::window::Window;
use super::{Destination, Refusal, backed_off};
use crate::common::pool::{Lease, Pool, Span};
use crate::common::rtt::RoundTrip;
use crate::limits::{MAX_SILENCE, MIN_PROBES, ROCE_MIN_ACK_TIMEOUT};
use crate::roce::Resources;
use crate::roce::counters::DropReason;
use crate::{ChannelStats, CloseReason, RDMA_MESSAGE_BYTES, SendStatus, Time};

/// So many in a window, so that one lost acknowledgement stalls nothing.
const ACK_REQUESTS_PER_WINDOW: usize = 4;

#[derive(Debug)]
struct Unacknowledged {
    payload: Span,
    position: Position,
    /// Only if it was sent once, and asked for an acknowledgement.
    timed_from: Option<Time>,
}

/// What the responder has said of the oldest packet. Its further sequence NAKs say nothing new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Setback {
    Missed,
    /// Nothing is sent until then.
    NotReady(Time),
    /// The wait is over, and the oldest packet alone tries the responder.
    Trying,
}

#[derive(Debug)]
pub struct Requester {
    to: Destination,
    queue: VecDeque<Unacknowledged>,
    lease: Lease,
    oldest_psn: Psn,
    /// The place in the queue of the next packet to send, and of the first that never was.
    next: usize,
    unsent: usize,
    window: Window,
    setback: Option<Setback>,
    pub round_trip: RoundTrip,
    /// When the responder last accepted a packet, or said that it could not.
    answered_at: Time,
    timer_from: Time,
    timeouts: u32,
    owes_probe: bool,
    owes_writable: bool,
    retransmissions: u64,
}

impl Requester {
    pub fn new(to: Destination, first_psn: Psn, handshake: Duration) -> Self {
        Self {
            to,
            queue: VecDeque::new(),
            lease: Lease::default(),
            oldest_psn: first_psn,
            next: 0,
            unsent: 0,
            window: Window::new(to.max_window_packets()),
            setback: None,
            round_trip: RoundTrip::new(handshake),
            answered_at: Time::ZERO,
            timer_from: Time::ZERO,
            timeouts: 0,
            owes_probe: false,
            owes_writable: false,
            retransmissions: 0,
        }
    }

    fn has_room(&self, pool: &Pool) -> bool {
        self.queue.len() < self.window.packets() && self.lease.has_room(pool, RDMA_MESSAGE_BYTES)
    }

    /// Queues what `fill` writes into `draft`, message by message.
    pub fn enqueue(
        &mut self,
        pool: &mut Pool,
        draft: &mut [u8],
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        while self.has_room(pool) {
            let length = fill(draft);
            if length == 0 {
                return SendStatus::Drained;
            }
            let pieces = draft[..length].chunks(self.to.mtu.bytes());
            let count = pieces.len();
            for (place, piece) in pieces.enumerate() {
                let payload = self.lease.copy(pool, piece);
                self.queue.extend(payload.map(|payload| Unacknowledged {
                    payload,
                    position: Position {
                        first: place == 0,
                        last: place + 1 == count,
                    },
                    timed_from: None,
                }));
            }
        }
        self.owes_writable = true;
        SendStatus::Blocked
    }

    /// Whether a consumer that was blocked must now be told to go on.
    pub fn take_writable(&mut self, pool: &Pool) -> bool {
        let is_due = self.owes_writable && self.has_room(pool);
        self.owes_writable &= !is_due;
        is_due
    }

    /// Whether the oldest packet has met silence, or a responder that was not ready.
    pub fn is_stuck(&self) -> bool {
        self.timeouts > 1 || self.setback == Some(Setback::Trying)
    }

    pub fn on_acknowledge(
        &mut self,
        now: Time,
        psn: Psn,
        syndrome: Syndrome,
        resources: &mut Resources,
    ) -> Result<(), Refusal> {
        let is_ack = syndrome == Syndrome::Ack;
        let accepted = psn.offset_from(self.oldest_psn) + i32::from(is_ack);
        let accepted = usize::try_from(accepted).map_err(|_| DropReason::StaleAck)?;
        if accepted > self.unsent {
            return Err(DropReason::InvalidAck.into());
        }
        if accepted > 0 {
            if let Some(sent_at) = self.queue[accepted - 1].timed_from.filter(|_| is_ack) {
                self.round_trip.sample(now - sent_at, Duration::ZERO);
            }
            self.retire(now, accepted, &mut resources.send_pool);
        }
        let counters = &mut resources.counters;
        match syndrome {
            Syndrome::NotReady(timer) if self.unsent > 0 => {
                counters.rnr_naks_received += 1;
                self.go_back(Setback::NotReady(now + timer.duration()));
                (self.answered_at, self.timeouts) = (now, 0);
            }
            Syndrome::SequenceError if self.unsent > 0 && self.setback.is_none() => {
                counters.sequence_naks_received += 1;
                self.go_back(Setback::Missed);
                self.window.shrink();
            }
            Syndrome::InvalidRequest
            | Syndrome::RemoteAccessError
            | Syndrome::RemoteOperationError
                if self.unsent > 0 =>
            {
                counters.fatal_naks_received += 1;
                let reason = CloseReason::Violation("it refused a valid SEND");
                return Err(Refusal::Fatal(reason));
            }
            _ if accepted == 0 => return Err(DropReason::StaleAck.into()),
            _ => {}
        }
        Ok(())
    }

    fn retire(&mut self, now: Time, packets: usize, pool: &mut Pool) {
        if self.queue.len() >= self.window.packets() {
            // What the responder had kept beyond a gap says nothing of the path.
            self.window.grow(packets.min(self.next));
        }
        for packet in self.queue.drain(..packets) {
            self.lease.release(pool, packet.payload);
        }
        self.oldest_psn = self.oldest_psn.advance(packets as u32);
        self.next = self.next.saturating_sub(packets);
        self.unsent -= packets;
        (self.setback, self.timeouts, self.owes_probe) = (None, 0, false);
        (self.answered_at, self.timer_from) = (now, now);
    }

    fn go_back(&mut self, setback: Setback) {
        (self.setback, self.next, self.owes_probe) = (Some(setback), 0, false);
        // An acknowledgement of any of these may have waited for the gap to be filled.
        (self.queue.iter_mut().take(self.unsent)).for_each(|packet| packet.timed_from = None);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        if let Some(Setback::NotReady(until)) = self.setback {
            return Some(until);
        }
        let timeout = self.round_trip.timeout().max(ROCE_MIN_ACK_TIMEOUT);
        (self.next > 0).then(|| self.timer_from + backed_off(timeout, self.timeouts))
    }

    pub fn run_timer(&mut self, now: Time, resources: &mut Resources) -> Result<(), CloseReason> {
        if self.next_deadline().is_none_or(|at| at > now) {
            return Ok(());
        }
        if let Some(Setback::NotReady(_)) = self.setback {
            self.setback = Some(Setback::Trying);
            return Ok(());
        }
        // The retry count of the handshake is for a timer that does not adapt, and may be as low as 1.
        if self.timeouts >= MIN_PROBES && now - self.answered_at >= MAX_SILENCE {
            return Err(CloseReason::RetriesExceeded);
        }
        resources.counters.ack_timeouts += 1;
        (self.timeouts, self.timer_from, self.owes_probe) = (self.timeouts + 1, now, true);
        Ok(())
    }

    pub fn transmit(&mut self, now: Time, resources: &mut Resources) {
        // A timeout may be only a slow peer, so it repeats two packets and not all. The oldest fills a
        // gap that the responder is silent about, and the newest draws an ACK or a NAK.
        if std::mem::take(&mut self.owes_probe) {
            self.emit(now, 0, true, resources);
            if self.next > 1 {
                self.emit(now, self.next - 1, true, resources);
            }
        }
        let allowed = match self.setback {
            Some(Setback::NotReady(_)) => 0,
            Some(Setback::Trying) => 1,
            Some(Setback::Missed) | None => self.window.packets(),
        };
        let end = allowed.min(self.queue.len());
        if self.next == 0 && end > 0 {
            self.timer_from = now;
            if self.unsent == 0 {
                self.answered_at = now;
            }
        }
        let stride = self.window.packets() / ACK_REQUESTS_PER_WINDOW;
        for place in self.next..end {
            // A responder acknowledges only when asked, so the last packet always asks.
            self.emit(
                now,
                place,
                (end - 1 - place).is_multiple_of(stride),
                resources,
            );
        }
        self.next = self.next.max(end);
        self.unsent = self.unsent.max(end);
    }

    fn emit(&mut self, now: Time, place: usize, ack_request: bool, resources: &mut Resources) {
        let is_repeat = place < self.unsent;
        self.retransmissions += u64::from(is_repeat);
        resources.counters.retransmissions += u64::from(is_repeat);
        let packet = &mut self.queue[place];
        packet.timed_from = (ack_request && !is_repeat).then_some(now);
        let psn = self.oldest_psn.advance(place as u32);
        let bth = Bth {
            // Linux's RDS is woken by nothing else.
            solicited: packet.position.last,
            // The state of a queue pair that has no alternate path.
            migrated: true,
            ack_request,
            ..Bth::new(packet.position.opcode(), self.to.qpn, psn)
        };
        let payload = resources.send_pool.bytes(packet.payload);
        (resources.outbox).push_request(self.to.peer, self.to.channel, bth, payload);
    }

    pub fn stats(&self) -> ChannelStats {
        ChannelStats {
            mtu: self.to.mtu.bytes() as u32,
            is_mtu_reduced: false,
            round_trip: self.round_trip.smoothed,
            window_bytes: (self.window.packets() * self.to.mtu.bytes()) as u64,
            retransmissions: self.retransmissions,
            ..ChannelStats::default()
        }
    }

    pub fn release(&mut self, pool: &mut Pool) {
        for packet in self.queue.drain(..) {
            self.lease.release(pool, packet.payload);
        }
    }
}
