//! How late this process gets to its timers.
//!
//! Where processors are scarce, answers are late as well. Repeating a packet then only adds to the
//! load, and with enough peers doing so no handshake ever ends.

use std::time::Duration;

use crate::Time;
use crate::common::retry::Retry;
use crate::limits::{LATENESS_HALF_LIFE, MAX_LATENESS, MAX_SLACK, PUNCTUAL_LATENESS, SLACK_FACTOR};

#[derive(Debug, Default)]
pub struct Lateness {
    mean: Duration,
    sampled_at: Time,
}

impl Lateness {
    /// Only a turn's first timer counts, so one pause weighs little however many it delays.
    pub fn on_timer(&mut self, now: Time, due_at: Time) {
        if self.sampled_at != now {
            self.mean = (self.mean_at(now) * 7 + (now - due_at).min(MAX_LATENESS)) / 8;
            self.sampled_at = now;
        }
    }

    /// A quiet daemon has no timers to show that it is punctual again, so time does.
    fn mean_at(&self, now: Time) -> Duration {
        let halvings = (now - self.sampled_at).as_secs() / LATENESS_HALF_LIFE.as_secs();
        self.mean / (1 << halvings.min(31))
    }

    /// The schedule of a management message that is sent now.
    pub fn new_retry(&self, now: Time) -> Retry {
        Retry::new(now).with_slack(self.slack(now))
    }

    /// How much longer than usual to wait for an answer.
    #[inline]
    pub fn slack(&self, now: Time) -> Duration {
        if self.mean <= PUNCTUAL_LATENESS {
            return Duration::ZERO;
        }
        (self.mean_at(now).saturating_sub(PUNCTUAL_LATENESS) * SLACK_FACTOR).min(MAX_SLACK)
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
            lateness.slack(now).as_millis()
        };
        assert_eq!(slack_after(1, 8), 0);
        assert_eq!(slack_after(100, 1), 0);
        assert!((300..=304).contains(&slack_after(100, 20)));
        assert_eq!(slack_after(100, 200), 500);
        assert_eq!(slack_after(40, 0), 0);
    }

    #[test]
    fn one_long_pause_gives_little_slack_and_is_soon_forgotten() {
        let mut lateness = Lateness::default();
        let woken_at = Time::ZERO + Duration::from_secs(60);
        lateness.on_timer(woken_at, Time::ZERO);
        let slack_after = |seconds| lateness.slack(woken_at + Duration::from_secs(seconds));
        assert_eq!(
            [0, 3, 9000].map(|it| slack_after(it).as_millis()),
            [112, 0, 0]
        );
    }
}
