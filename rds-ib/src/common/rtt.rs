//! The round-trip estimate of RFC 6298, less the time that the peer held its acknowledgement.

use std::time::Duration;

/// A handshake can include retries and the consumer's deliberation, so it is believed only so far.
const MAX_GUESS: Duration = Duration::from_millis(100);
/// Keeps rates finite where the clock does not move within a turn.
const MIN_SAMPLE: Duration = Duration::from_micros(1);
/// Scheduling delays an answer by this much on any host.
const MIN_MARGIN: Duration = Duration::from_micros(300);

#[derive(Debug)]
pub struct RoundTrip {
    pub latest: Duration,
    pub smoothed: Duration,
    pub min: Duration,
    variation: Duration,
    measured: bool,
}

impl RoundTrip {
    /// Starts from the time that the handshake took, until there is a sample.
    pub fn new(handshake: Duration) -> Self {
        let guess = handshake.clamp(MIN_SAMPLE, MAX_GUESS);
        Self {
            latest: guess,
            smoothed: guess,
            min: guess,
            variation: guess / 2,
            measured: false,
        }
    }

    pub fn sample(&mut self, elapsed: Duration, ack_delay: Duration) {
        let elapsed = elapsed.max(MIN_SAMPLE);
        self.min = self.min.min(elapsed);
        self.latest = elapsed.saturating_sub(ack_delay).max(self.min);
        if self.measured {
            self.variation = (self.variation * 3 + self.smoothed.abs_diff(self.latest)) / 4;
            self.smoothed = (self.smoothed * 7 + self.latest) / 8;
        } else {
            self.measured = true;
            self.min = self.latest;
            self.smoothed = self.latest;
            self.variation = self.latest / 2;
        }
    }

    /// An overdue answer may come from a peer that was stopped, and that must not put off probes for long.
    pub fn sample_overdue(&mut self, elapsed: Duration, ack_delay: Duration) {
        let most = MAX_GUESS.max(2 * self.smoothed);
        if elapsed > most && !self.measured {
            // Still a guess, or it would stand as the path's minimum.
            (self.latest, self.smoothed, self.variation) = (most, most, most / 2);
        } else {
            self.sample(elapsed.min(most), ack_delay);
        }
    }

    /// When an immediate acknowledgement is overdue.
    pub fn timeout(&self) -> Duration {
        self.smoothed + (self.variation * 4).max(MIN_MARGIN)
    }

    /// How long packets wait in queues on the way.
    pub fn queueing(&self) -> Duration {
        self.smoothed.saturating_sub(self.min)
    }
}
