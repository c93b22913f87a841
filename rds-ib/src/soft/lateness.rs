//! How late this process gets to its timers.
//!
//! Where processors are scarce, answers are late as well. Repeating a packet then only adds to the
//! load, and with enough peers doing so no handshake ever ends.

use std::time::Duration;

use crate::Time;
use crate::limits::{MAX_SLACK, PUNCTUAL_LATENESS, SLACK_FACTOR};

#[derive(Debug, Default)]
pub struct Lateness {
    mean: Duration,
    sampled_at: Time,
}

impl Lateness {
    /// Only a turn's first timer counts, so one pause weighs little however many it delays.
    pub fn on_timer(&mut self, now: Time, due_at: Time) {
        if std::mem::replace(&mut self.sampled_at, now) != now {
            self.mean = (self.mean * 7 + (now - due_at).min(MAX_SLACK)) / 8;
        }
    }

    /// How much longer than usual to wait for an answer.
    pub fn slack(&self) -> Duration {
        (self.mean.saturating_sub(PUNCTUAL_LATENESS) * SLACK_FACTOR).min(MAX_SLACK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slack_comes_with_late_timers_and_goes_with_punctual_ones() {
        let (mut lateness, mut now) = (Lateness::default(), Time::ZERO);
        let mut slack_after = |turns, late_ms| {
            for _ in 0..turns {
                let due_at = now + Duration::from_millis(1);
                now = due_at + Duration::from_millis(late_ms);
                (0..100).for_each(|_| lateness.on_timer(now, due_at));
            }
            lateness.slack().as_millis()
        };
        assert_eq!(slack_after(1, 8), 0);
        assert_eq!(slack_after(100, 1), 0);
        assert!((300..=304).contains(&slack_after(100, 20)));
        assert_eq!(slack_after(1, 60_000), 500);
        assert_eq!(slack_after(40, 0), 0);
    }
}
