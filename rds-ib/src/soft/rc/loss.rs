//! Decides which transmissions were lost: those that a later one overtook (RACK, RFC 8985).

use std::collections::VecDeque;
use std::time::Duration;

use super::send_queue::{Fate, SendQueue};
use crate::Time;
use crate::common::rtt::RoundTrip;
use crate::limits::MAX_WINDOW_PACKETS;

/// On a path that has not reordered, a packet overtaken by this many is lost at once.
const OVERTAKEN_PACKETS: u64 = 3;
/// The reordering allowance grows in quarters of the round trip, up to this many.
const MAX_ALLOWANCE_QUARTERS: u32 = 8;
/// It shrinks by one after this many losses with no sign of reordering.
const LOSSES_PER_SHRINK: u32 = 64;
const MIN_ALLOWANCE: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug)]
pub struct Transmission {
    pub packet_number: u64,
    pub index: u64,
    pub sent_at: Time,
}

#[derive(Debug, Default)]
pub struct LossDetector {
    /// In the order sent.
    transmissions: VecDeque<Transmission>,
    /// When this packet arrived, the peer listed all that it had of messages below `listed_until`.
    witness: u64,
    listed_until: u64,
    allowance_quarters: u32,
    losses_since_reordering: u32,
    check_at: Option<Time>,
}

impl LossDetector {
    #[inline]
    pub fn on_sent(&mut self, transmission: Transmission) {
        self.transmissions.push_back(transmission);
    }

    pub fn sent_at(&self, packet_number: u64) -> Option<Time> {
        let found = self
            .transmissions
            .binary_search_by_key(&packet_number, |sent| sent.packet_number);
        found
            .ok()
            .map(|position| self.transmissions[position].sent_at)
    }

    pub fn on_listing(&mut self, witness: u64, listed_until: u64) {
        if witness >= self.witness {
            (self.witness, self.listed_until) = (witness, listed_until);
        }
    }

    /// Whether the peer has said that it had a later packet and not this one.
    #[inline]
    pub fn was_overtaken(&self, index: u64, packet_number: u64) -> bool {
        packet_number <= self.witness && index < self.listed_until
    }

    pub fn on_reordering(&mut self) {
        self.allowance_quarters = (self.allowance_quarters + 1).min(MAX_ALLOWANCE_QUARTERS);
        self.losses_since_reordering = 0;
    }

    /// When a packet that has been overtaken runs out of time.
    pub fn check_at(&self) -> Option<Time> {
        self.check_at
    }

    pub fn next_lost(
        &mut self,
        now: Time,
        queue: &SendQueue,
        rtt: &RoundTrip,
    ) -> Option<Transmission> {
        self.check_at = None;
        loop {
            let oldest = *self.transmissions.front()?;
            let pending = queue.get(oldest.index).is_some_and(|message| {
                message.fate == Fate::InFlight && message.packet_number == oldest.packet_number
            });
            if pending && !self.is_lost(now, oldest, rtt) {
                return None;
            }
            self.transmissions.pop_front();
            if pending {
                self.losses_since_reordering =
                    (self.losses_since_reordering + 1) % LOSSES_PER_SHRINK;
                if self.losses_since_reordering == 0 {
                    self.allowance_quarters = self.allowance_quarters.saturating_sub(1);
                }
                return Some(oldest);
            }
        }
    }

    fn is_lost(&mut self, now: Time, sent: Transmission, rtt: &RoundTrip) -> bool {
        // A peer that never lists what it has cannot make the record grow for ever.
        if self.transmissions.len() > 2 * MAX_WINDOW_PACKETS {
            return true;
        }
        if !self.was_overtaken(sent.index, sent.packet_number) {
            return false;
        }
        if self.allowance_quarters == 0 && sent.packet_number + OVERTAKEN_PACKETS <= self.witness {
            return true;
        }
        let round_trip = rtt.smoothed.max(rtt.latest);
        let allowance = (round_trip / 4).max(MIN_ALLOWANCE) * self.allowance_quarters.max(1);
        let lost_at = sent.sent_at + round_trip + allowance;
        self.check_at = (lost_at > now).then_some(lost_at);
        lost_at <= now
    }

    pub fn shrink(&mut self) {
        self.transmissions.shrink_to_fit();
    }
}
