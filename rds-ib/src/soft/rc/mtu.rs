//! The search for a larger packet size (RFC 8899): padded acknowledgements that carry no data.
//!
//! It has no timer. It moves only when the channel sends, so an idle channel stays silent.

use std::time::Duration;

use crate::Time;
use crate::limits::MTU_SEARCH_INTERVAL;

const TRIES_PER_SIZE: u32 = 3;
/// The search ends when it could gain no more than this.
const PRECISION_BYTES: usize = 16;

/// Sizes are of UDP payloads, and multiples of 4.
#[derive(Debug)]
pub struct MtuSearch {
    confirmed: usize,
    ceiling: usize,
    /// The smallest size that this search has seen fail.
    too_big: Option<usize>,
    tries: u32,
    next_at: Time,
}

impl MtuSearch {
    pub fn new(now: Time, confirmed: usize, ceiling: usize) -> Self {
        Self {
            confirmed,
            ceiling,
            too_big: None,
            tries: 0,
            next_at: now,
        }
    }

    #[inline]
    pub fn packet_bytes(&self) -> usize {
        self.confirmed
    }

    pub fn ceiling(&self) -> usize {
        self.ceiling
    }

    /// The ceiling first, since most paths that shrink recover whole; then by halves.
    fn candidate(&self) -> Option<usize> {
        match self.too_big {
            None => (self.confirmed < self.ceiling).then_some(self.ceiling),
            Some(too_big) => (too_big > self.confirmed + PRECISION_BYTES)
                .then_some(usize::midpoint(self.confirmed, too_big) & !3),
        }
    }

    /// The size of the probe to send now, if one is due. It is taken for lost after `patience`.
    pub fn next_probe(&mut self, now: Time, patience: impl FnOnce() -> Duration) -> Option<usize> {
        if now < self.next_at {
            return None;
        }
        if self.tries == TRIES_PER_SIZE {
            self.too_big = self.candidate();
            self.tries = 0;
        }
        let candidate = self.candidate();
        if candidate.is_some() {
            self.tries += 1;
            self.next_at = now + patience();
        } else {
            self.too_big = None;
            self.next_at = now + MTU_SEARCH_INTERVAL;
        }
        candidate
    }

    /// The peer reports the last probe that it got. Returns whether the size has grown.
    #[inline]
    pub fn on_echo(&mut self, now: Time, bytes: usize) -> bool {
        let grown = self.tries > 0 && self.candidate() == Some(bytes);
        if grown {
            self.confirmed = bytes;
            self.tries = 0;
            self.next_at = now;
        }
        grown
    }
}
