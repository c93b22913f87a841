//! Messages from the moment they are written until they are acknowledged.

use std::collections::VecDeque;
use std::ops::Range;

use rds_proto::roce::{SEND_HEADER_BYTES, SEND_OVERHEAD_BYTES, send_packet_bytes};

use crate::common::pool::{Lease, Pool, Span};
use crate::limits::MAX_WINDOW_PACKETS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Unsent,
    InFlight,
    Lost,
    Acknowledged,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The whole packet, headers included.
    pub span: Span,
    pub bytes: u16,
    pub fate: Fate,
    /// Whether loss detection, rather than a probe, last had it sent again.
    pub declared_lost: bool,
    /// Of its latest transmission.
    pub packet_number: u64,
}

/// Messages are known by their index since the channel opened, which never wraps.
#[derive(Debug, Default)]
pub struct SendQueue {
    messages: VecDeque<Message>,
    oldest: u64,
    first_unsent: u64,
    /// Waiting to be sent again. Some may have been acknowledged since.
    lost: VecDeque<u64>,
    in_flight_bytes: usize,
    unacknowledged_bytes: usize,
    lease: Lease,
    /// What each packet's trailer needs beyond a CRC's room.
    surplus_bytes: usize,
}

impl SendQueue {
    pub fn new(surplus_bytes: usize) -> Self {
        Self {
            surplus_bytes,
            ..Self::default()
        }
    }

    /// The messages that were transmitted and are still kept.
    #[inline]
    pub fn transmitted(&self) -> Range<u64> {
        self.oldest..self.first_unsent
    }

    #[inline]
    pub fn unsent_count(&self) -> u64 {
        self.oldest + self.messages.len() as u64 - self.first_unsent
    }

    pub fn has_lost(&self) -> bool {
        !self.lost.is_empty()
    }

    pub fn in_flight_bytes(&self) -> usize {
        self.in_flight_bytes
    }

    /// In flight, or waiting to be.
    #[inline]
    pub fn unacknowledged_bytes(&self) -> usize {
        self.unacknowledged_bytes
    }

    #[inline]
    pub fn get(&self, index: u64) -> Option<&Message> {
        self.messages.get(index.checked_sub(self.oldest)? as usize)
    }

    #[inline]
    fn at(&mut self, index: u64) -> &mut Message {
        &mut self.messages[(index - self.oldest) as usize]
    }

    #[inline]
    pub fn has_room(&self, pool: &Pool, packet_bytes: usize) -> bool {
        self.messages.len() < MAX_WINDOW_PACKETS && self.lease.has_room(pool, packet_bytes)
    }

    /// Has `fill` write a message in place, and returns its packet's length.
    #[inline]
    pub fn push(
        &mut self,
        pool: &mut Pool,
        packet_bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let mut bytes = 0;
        let span = self.lease.write(pool, packet_bytes, |packet| {
            let room = &mut packet[SEND_HEADER_BYTES..]
                [..packet_bytes - SEND_OVERHEAD_BYTES - self.surplus_bytes];
            bytes = fill(room);
            assert!(bytes <= room.len(), "a message exceeds its buffer");
            if bytes == 0 {
                0
            } else {
                send_packet_bytes(bytes) + self.surplus_bytes
            }
        })?;
        self.messages.push_back(Message {
            span,
            bytes: bytes as u16,
            fate: Fate::Unsent,
            declared_lost: false,
            packet_number: 0,
        });
        self.unacknowledged_bytes += span.len();
        Some(span.len())
    }

    #[inline]
    pub fn next_unsent(&mut self) -> Option<u64> {
        (self.unsent_count() > 0).then(|| {
            self.first_unsent += 1;
            self.first_unsent - 1
        })
    }

    pub fn next_lost(&mut self) -> Option<u64> {
        loop {
            let index = self.lost.pop_front()?;
            if self
                .get(index)
                .is_some_and(|message| message.fate == Fate::Lost)
            {
                return Some(index);
            }
        }
    }

    #[inline]
    pub fn mark_sent(&mut self, index: u64, packet_number: u64) -> Message {
        let message = self.at(index);
        let before = message.fate;
        message.declared_lost = before == Fate::Lost;
        message.fate = Fate::InFlight;
        message.packet_number = packet_number;
        let message = *message;
        if before != Fate::InFlight {
            self.in_flight_bytes += message.span.len();
        }
        message
    }

    /// The message is in flight.
    pub fn mark_lost(&mut self, index: u64) {
        let message = self.at(index);
        message.fate = Fate::Lost;
        message.declared_lost = true;
        self.in_flight_bytes -= message.span.len();
        self.lost.push_back(index);
    }

    /// Has all that is unacknowledged sent again, oldest first. Returns the largest packet's length.
    pub fn rewind(&mut self) -> usize {
        self.lost.clear();
        self.in_flight_bytes = 0;
        let mut largest = 0;
        for (index, message) in (self.oldest..).zip(&mut self.messages) {
            if matches!(message.fate, Fate::InFlight | Fate::Lost) {
                message.fate = Fate::Lost;
                self.lost.push_back(index);
            }
            if message.fate != Fate::Acknowledged {
                largest = largest.max(message.span.len());
            }
        }
        largest
    }

    /// Frees a transmitted message's buffer. Returns what it was, unless this is old news.
    #[inline]
    pub fn acknowledge(&mut self, index: u64, pool: &mut Pool) -> Option<Message> {
        let message = self.at(index);
        if message.fate == Fate::Acknowledged {
            return None;
        }
        let before = *message;
        message.fate = Fate::Acknowledged;
        if before.fate == Fate::InFlight {
            self.in_flight_bytes -= before.span.len();
        }
        self.unacknowledged_bytes -= before.span.len();
        self.lease.release(pool, before.span);
        Some(before)
    }

    /// Forgets the acknowledged messages at the front, so that the oldest is unacknowledged.
    pub fn trim(&mut self) {
        let acknowledged = |message: &&Message| message.fate == Fate::Acknowledged;
        let count = self.messages.iter().take_while(acknowledged).count();
        self.messages.drain(..count);
        self.oldest += count as u64;
        if self.messages.is_empty() {
            self.lost.clear();
        }
    }

    pub fn shrink(&mut self) {
        self.messages.shrink_to_fit();
        self.lost.shrink_to_fit();
    }

    pub fn release(&mut self, pool: &mut Pool) {
        for message in self.messages.drain(..) {
            if message.fate != Fate::Acknowledged {
                self.lease.release(pool, message.span);
            }
        }
    }
}
