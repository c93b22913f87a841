//! The responder's half of a queue pair: puts messages in order, and says what has arrived.

use std::collections::VecDeque;

use rds_proto::roce::{AckRange, Extension, Psn};

use crate::Time;
use crate::common::pool::{Lease, Pool, Span};
use crate::limits::{
    ACK_DELAY, ACK_EVERY_PACKETS, MAX_ACK_RANGES, MAX_GAP_SILENCE, MAX_WINDOW_PACKETS,
};
use crate::soft::counters::DropReason;

#[derive(Debug)]
pub struct Receiver {
    expected: Psn,
    /// Messages delivered, wrapping.
    message_count: u32,
    /// Copies of early messages, by their distance from `expected`.
    early: VecDeque<Option<Span>>,
    lease: Lease,
    /// The highest-numbered packet that asked to be acknowledged, and when it came.
    newest: (u64, Time),
    congestion_marks: u16,
    probed_bytes: u16,
    unacknowledged: u32,
    ack_at: Option<Time>,
}

impl Receiver {
    pub fn new(expected: Psn) -> Self {
        Self {
            expected,
            message_count: 0,
            early: VecDeque::new(),
            lease: Lease::default(),
            newest: (0, Time::ZERO),
            congestion_marks: 0,
            probed_bytes: 0,
            unacknowledged: 0,
            ack_at: None,
        }
    }

    /// Notes a packet that is owed an acknowledgement.
    #[inline]
    pub fn on_packet(&mut self, now: Time, packet_number: u64, urgent: bool) {
        if packet_number > self.newest.0 {
            self.newest = (packet_number, now);
        }
        self.unacknowledged = self.unacknowledged.saturating_add(1);
        if urgent || self.unacknowledged >= ACK_EVERY_PACKETS {
            self.ack_at = Some(now);
        } else if self.ack_at.is_none() {
            self.ack_at = Some(now + ACK_DELAY);
        }
    }

    pub fn on_congestion_mark(&mut self, now: Time) {
        self.congestion_marks = self.congestion_marks.wrapping_add(1);
        self.ack_at = Some(now);
    }

    pub fn on_mtu_probe(&mut self, packet_bytes: usize) {
        self.probed_bytes = packet_bytes.try_into().unwrap_or(0);
    }

    /// Returns true if the message is the next in order. Otherwise it is kept for later.
    #[inline]
    pub fn on_message(
        &mut self,
        now: Time,
        psn: Psn,
        message: &[u8],
        pool: &mut Pool,
    ) -> Result<bool, DropReason> {
        if psn == self.expected && self.early.is_empty() {
            self.advance();
            return Ok(true);
        }
        self.ack_at = Some(now);
        let distance = psn.offset_from(self.expected);
        let distance = usize::try_from(distance).map_err(|_| DropReason::Duplicate)?;
        if distance >= MAX_WINDOW_PACKETS {
            return Err(DropReason::BeyondWindow);
        }
        if let Some(Some(_)) = self.early.get(distance) {
            return Err(DropReason::Duplicate);
        }
        if distance == 0 {
            self.early.pop_front();
            self.advance();
            return Ok(true);
        }
        if !self.lease.has_room(pool, message.len()) {
            return Err(DropReason::ReorderPoolFull);
        }
        if self.early.len() <= distance {
            self.early.resize(distance + 1, None);
        }
        self.early[distance] = self.lease.write(pool, message.len(), |copy| {
            copy.copy_from_slice(message);
            message.len()
        });
        Ok(false)
    }

    #[inline]
    fn advance(&mut self) {
        self.expected = self.expected.advance(1);
        self.message_count = self.message_count.wrapping_add(1);
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        matches!(self.early.front(), Some(Some(_)))
    }

    /// A kept message whose turn has come. The caller must release it to the pool.
    pub fn take_ready(&mut self, pool: &mut Pool) -> Option<Span> {
        let span = (*self.early.front()?)?;
        self.early.pop_front();
        if self.early.is_empty() {
            self.early.shrink_to(64);
        }
        self.advance();
        self.lease.hand_over(pool, span);
        Some(span)
    }

    pub fn has_gap(&self) -> bool {
        !self.early.is_empty()
    }

    pub fn ack_at(&self) -> Option<Time> {
        self.ack_at
    }

    /// Makes the acknowledgement due, if one is owed.
    pub fn hurry_ack(&mut self, now: Time) {
        self.ack_at = self.ack_at.map(|due| due.min(now));
    }

    /// When a gap has waited so long that its sender must be gone.
    pub fn abandon_at(&self) -> Option<Time> {
        self.has_gap().then(|| self.newest.1 + MAX_GAP_SILENCE)
    }

    pub fn message_count(&self) -> u32 {
        self.message_count
    }

    /// The acknowledgement as far as it fits a SEND.
    pub fn extension(&self, now: Time) -> Extension {
        let (newest, arrived_at) = self.newest;
        Extension {
            expected_psn: self.expected,
            newest_packet: newest as u32,
            ack_delay_micros: (now - arrived_at)
                .as_micros()
                .try_into()
                .unwrap_or(u16::MAX),
            congestion_marks: self.congestion_marks,
            probed_bytes: self.probed_bytes,
            incomplete: self.has_gap(),
            ..Extension::default()
        }
    }

    /// Lists the early messages, oldest first. Returns how many ranges, and whether that is all.
    pub fn list_ranges(&self, ranges: &mut [AckRange; MAX_ACK_RANGES]) -> (usize, bool) {
        let mut slots = self.early.iter().peekable();
        let mut count = 0;
        while slots.peek().is_some() && count < MAX_ACK_RANGES {
            let range = &mut ranges[count];
            while slots.next_if(|slot| slot.is_none()).is_some() {
                range.missing += 1;
            }
            while slots.next_if(|slot| slot.is_some()).is_some() {
                range.received += 1;
            }
            count += 1;
        }
        (count, slots.peek().is_none())
    }

    pub fn on_ack_sent(&mut self) {
        self.unacknowledged = 0;
        self.ack_at = None;
    }

    pub fn release(&mut self, pool: &mut Pool) {
        for span in self.early.drain(..).flatten() {
            self.lease.release(pool, span);
        }
    }
}
