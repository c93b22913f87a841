//! Spreads a window over the round trip, in bursts of a millisecond's worth.
//!
//! Where the round trip is shorter than that, a burst is a whole window and nothing is held back.

use std::time::Duration;

use crate::Time;

const BURST_SECONDS: f64 = 0.001;

/// A token bucket.
#[derive(Debug)]
pub struct Pacer {
    tokens: f64,
    burst_bytes: f64,
    bytes_per_second: f64,
    refilled_at: Time,
}

impl Pacer {
    pub fn new(now: Time) -> Self {
        Self {
            tokens: f64::INFINITY,
            burst_bytes: 0.0,
            bytes_per_second: 1.0,
            refilled_at: now,
        }
    }

    /// The bytes that may be sent now. A pause earns at least `batch_bytes`.
    pub fn allowance(&mut self, now: Time, bytes_per_second: f64, batch_bytes: usize) -> usize {
        let earned = (now - self.refilled_at).as_secs_f64() * bytes_per_second;
        self.burst_bytes = (bytes_per_second * BURST_SECONDS).max(2.0 * batch_bytes as f64);
        self.tokens = (self.tokens + earned).min(self.burst_bytes);
        self.bytes_per_second = bytes_per_second;
        self.refilled_at = now;
        self.tokens as usize
    }

    pub fn spend(&mut self, bytes: usize) {
        self.tokens -= bytes as f64;
    }

    /// When half a burst is ready. The other half absorbs a late timer.
    pub fn ready_at(&self) -> Time {
        let seconds = (self.burst_bytes / 2.0 - self.tokens) / self.bytes_per_second;
        self.refilled_at + Duration::from_nanos((seconds * 1e9).ceil() as u64)
    }
}
