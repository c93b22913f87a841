//! The receiving half: packets put together into messages, and the ACKs and NAKs that they are owed.
//!
//! Linux's RDS waits 2 s for an acknowledgement and then has one retry, so no loss is left to its
//! timer if that can be helped: packets beyond a gap are kept, and a silent requester is prompted.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use rds_proto::roce::{Bth, Opcode, Position, Psn, RnrTimer, Syndrome, acknowledge_packet};

use super::{Destination, Refusal, backed_off};
use crate::common::pool::{Lease, Pool, Span};
use crate::common::rtt::RoundTrip;
use crate::limits::{
    MAX_GAP_SILENCE, ROCE_LOSS_MEMORY, ROCE_MIN_PROMPT_DELAY, ROCE_RNR_WAIT, ROCE_SLOW_ACK_TIMEOUT,
};
use crate::roce::Resources;
use crate::roce::counters::DropReason;
use crate::{CloseReason, RDMA_MESSAGE_BYTES, Time};

/// A packet that came before its turn.
#[derive(Clone, Copy, Debug)]
struct Early {
    opcode: Opcode,
    /// `None` if it is empty.
    payload: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Nak {
    Sequence,
    NotReady,
    /// An RNR NAK with the shortest wait. It has the requester go back, as a second sequence NAK
    /// would not: Soft-RoCE ignores that, and it costs other adapters a retry.
    Prompt,
    InvalidRequest,
}

#[derive(Debug)]
pub struct Responder {
    to: Destination,
    expected_psn: Psn,
    message_count: u32,
    partial: Option<Vec<u8>>,
    /// By their distance from the expected PSN.
    early: VecDeque<Option<Early>>,
    lease: Lease,
    owes_ack: bool,
    owed_nak: Option<Nak>,
    /// How the expected packet has been asked for. It gets one sequence NAK at most.
    asked: Option<Nak>,
    /// When a request last arrived, or the requester was last prompted.
    timer_from: Time,
    prompts: u32,
    /// When the expected packet last arrived, or the wait for it began.
    served_at: Time,
    /// Until then, silence may mean that the requester's last packet or our last ACK was lost.
    wary_until: Time,
}

impl Responder {
    pub fn new(to: Destination, first_psn: Psn) -> Self {
        Self {
            to,
            expected_psn: first_psn,
            message_count: 0,
            partial: None,
            early: VecDeque::new(),
            lease: Lease::default(),
            owes_ack: false,
            owed_nak: None,
            asked: None,
            timer_from: Time::ZERO,
            prompts: 0,
            served_at: Time::ZERO,
            wary_until: Time::ZERO,
        }
    }

    /// Returns the message that this packet completes. Its buffer must be given back.
    pub fn on_request(
        &mut self,
        now: Time,
        bth: &Bth,
        payload: &[u8],
        resources: &mut Resources,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        if !self.awaits_more() {
            self.served_at = now;
        }
        self.timer_from = now;
        match usize::try_from(bth.psn.offset_from(self.expected_psn)) {
            Err(_) => {
                self.note_loss(now);
                self.owes_ack = true;
                Err(DropReason::Duplicate.into())
            }
            Ok(0) => {
                let (position, buffer) = self.admit(now, bth.opcode, payload.len(), resources)?;
                buffer.extend_from_slice(payload);
                self.owes_ack |= bth.ack_request;
                Ok(self.advance(position, &mut resources.reorder_pool))
            }
            Ok(distance) => {
                self.note_loss(now);
                if self.asked.is_none() {
                    self.ask(Nak::Sequence);
                }
                self.keep(distance, bth.opcode, payload, &mut resources.reorder_pool)?;
                resources.counters.kept_out_of_order += 1;
                Ok(None)
            }
        }
    }

    /// The path has lost a packet, in either direction.
    pub fn note_loss(&mut self, now: Time) {
        if self.to.ack_timeout >= ROCE_SLOW_ACK_TIMEOUT {
            self.wary_until = now + ROCE_LOSS_MEMORY;
        }
    }

    /// Whether the expected packet is among those that were kept.
    pub fn has_next(&self) -> bool {
        matches!(self.early.front(), Some(Some(_)))
    }

    /// Takes that packet as if it had just arrived.
    pub fn take_next(
        &mut self,
        now: Time,
        resources: &mut Resources,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let Some(&Some(Early { opcode, payload })) = self.early.front() else {
            return Ok(None);
        };
        let (position, buffer) =
            self.admit(now, opcode, payload.map_or(0, Span::len), resources)?;
        if let Some(span) = payload {
            buffer.extend_from_slice(resources.reorder_pool.bytes(span));
        }
        self.owes_ack = true;
        Ok(self.advance(position, &mut resources.reorder_pool))
    }

    /// Checks the expected packet, and finds the buffer for it.
    fn admit(
        &mut self,
        now: Time,
        opcode: Opcode,
        bytes: usize,
        resources: &mut Resources,
    ) -> Result<(Position, &mut Vec<u8>), Refusal> {
        self.served_at = now;
        let counters = &mut resources.counters;
        let position = (self.position(opcode, bytes))
            .map_err(|flaw| self.fail(flaw, &mut counters.invalid_requests))?;
        if self.partial.as_ref().map_or(0, Vec::len) + bytes > RDMA_MESSAGE_BYTES {
            return Err(self.fail("a message is too long", &mut counters.oversized_messages));
        }
        if position.first {
            self.partial = resources.receive_buffers.take(position.last);
        }
        if self.partial.is_none() {
            self.ask(Nak::NotReady);
            self.forget_early(&mut resources.reorder_pool);
        }
        Ok((position, self.partial.as_mut().ok_or(DropReason::NotReady)?))
    }

    fn position(&self, opcode: Opcode, bytes: usize) -> Result<Position, &'static str> {
        let position = Position::of(opcode).ok_or("a request is not a plain SEND")?;
        if position.first == self.partial.is_some() {
            return Err("a SEND's packets are in a wrong order");
        }
        let mtu = self.to.mtu.bytes();
        let least = if position.last {
            usize::from(!position.first)
        } else {
            mtu
        };
        if !(least..=mtu).contains(&bytes) {
            return Err("a packet's length does not suit the MTU");
        }
        Ok(position)
    }

    fn fail(&mut self, flaw: &'static str, counter: &mut u64) -> Refusal {
        *counter += 1;
        self.ask(Nak::InvalidRequest);
        Refusal::Fatal(CloseReason::Violation(flaw))
    }

    fn ask(&mut self, nak: Nak) {
        (self.owed_nak, self.asked) = (Some(nak), Some(nak));
    }

    fn advance(&mut self, position: Position, pool: &mut Pool) -> Option<Vec<u8>> {
        self.expected_psn = self.expected_psn.advance(1);
        // Progress gives the requester its retries back, so it hears of it at once.
        self.owes_ack |= self.asked.is_some();
        (self.owed_nak, self.asked, self.prompts) = (None, None, 0);
        if let Some(span) = self
            .early
            .pop_front()
            .flatten()
            .and_then(|kept| kept.payload)
        {
            self.lease.release(pool, span);
        }
        self.message_count = self.message_count.wrapping_add(position.last.into());
        self.partial.take_if(|_| position.last)
    }

    fn keep(
        &mut self,
        distance: usize,
        opcode: Opcode,
        payload: &[u8],
        pool: &mut Pool,
    ) -> Result<(), DropReason> {
        if self.asked == Some(Nak::NotReady) {
            return Err(DropReason::NotReady);
        } else if distance >= self.to.max_window_packets() {
            return Err(DropReason::BeyondWindow);
        } else if payload.len() > self.to.mtu.bytes() {
            return Err(DropReason::Malformed);
        } else if matches!(self.early.get(distance), Some(Some(_))) {
            return Err(DropReason::Duplicate);
        } else if !self.lease.has_room(pool, payload.len()) {
            return Err(DropReason::ReorderPoolFull);
        }
        if self.early.len() <= distance {
            self.early.resize(distance + 1, None);
        }
        let payload = self.lease.copy(pool, payload);
        self.early[distance] = Some(Early { opcode, payload });
        Ok(())
    }

    fn forget_early(&mut self, pool: &mut Pool) {
        for span in self.early.drain(..).filter_map(|kept| kept?.payload) {
            self.lease.release(pool, span);
        }
    }

    /// Whether the requester is known to have the expected packet.
    fn awaits_more(&self) -> bool {
        self.asked.is_some() || self.partial.is_some() || !self.early.is_empty()
    }

    pub fn next_deadline(&self, round_trip: &RoundTrip) -> Option<Time> {
        (self.awaits_more() || self.timer_from < self.wary_until).then(|| {
            let delay = (round_trip.timeout() * 2).max(ROCE_MIN_PROMPT_DELAY);
            let told = if self.asked == Some(Nak::NotReady) {
                ROCE_RNR_WAIT * 2
            } else {
                Duration::ZERO
            };
            self.timer_from + backed_off(delay + told, self.prompts)
        })
    }

    pub fn run_timer(&mut self, now: Time, round_trip: &RoundTrip) -> Result<(), CloseReason> {
        if self.next_deadline(round_trip).is_none_or(|at| at > now) {
            return Ok(());
        }
        if self.awaits_more() {
            if now - self.served_at >= MAX_GAP_SILENCE {
                return Err(CloseReason::RetriesExceeded);
            }
            self.asked.get_or_insert(Nak::Prompt);
        }
        // A requester that has not sent the expected packet discards this.
        self.owed_nak = Some(Nak::Prompt);
        (self.timer_from, self.prompts) = (now, self.prompts + 1);
        Ok(())
    }

    pub fn transmit(&mut self, resources: &mut Resources) {
        let Resources {
            outbox, counters, ..
        } = resources;
        let mut answer = |psn, syndrome| {
            let packet = acknowledge_packet(self.to.qpn, psn, syndrome, self.message_count);
            outbox.push(self.to.peer, &packet);
        };
        // A NAK acknowledges as much, but only an ACK gives Soft-RoCE its retries back.
        if mem::take(&mut self.owes_ack) || self.owed_nak.is_some() {
            counters.acks_sent += 1;
            answer(self.expected_psn.previous(), Syndrome::Ack);
        }
        let not_ready = |wait| Syndrome::NotReady(RnrTimer::at_least(wait));
        let (syndrome, counter) = match self.owed_nak.take() {
            None => return,
            Some(Nak::InvalidRequest) => {
                return answer(self.expected_psn, Syndrome::InvalidRequest);
            }
            Some(Nak::Sequence) => (Syndrome::SequenceError, &mut counters.sequence_naks_sent),
            Some(Nak::NotReady) => (not_ready(ROCE_RNR_WAIT), &mut counters.rnr_naks_sent),
            Some(Nak::Prompt) => (not_ready(Duration::ZERO), &mut counters.prompts_sent),
        };
        *counter += 1;
        answer(self.expected_psn, syndrome);
    }

    pub fn release(&mut self, resources: &mut Resources) {
        self.forget_early(&mut resources.reorder_pool);
        resources.receive_buffers.give_back(self.partial.take());
    }
}
